"""All that the user has asked of a launch, and the same without their word on some knobs."""

import shlex
from collections.abc import Collection
from dataclasses import dataclass, replace

from stoker.facts.launch import Option, Wishes
from stoker.facts.model import Model
from stoker.facts.preset import Preset
from stoker.plan import knobs
from stoker.plan.arguments import parse_words, render
from stoker.plan.flags import Flags
from stoker.plan.knobs import KNOBS, Knob
from stoker.plan.preset import split_words
from stoker.settings import Settings


@dataclass(frozen=True)
class Asked:
    model: Model
    wishes: Wishes
    settings: Settings
    flags: Flags

    @property
    def preset(self) -> Preset:
        return {**self.model.settings, **self.wishes.preset}

    @property
    def stored_words(self) -> set[str]:
        """The model's own settings, each as `KEY=value` or as a flag with its values."""
        keys = {f"{key}={value}" for key, value in self.model.settings.items()}
        return keys | {" ".join(render([o])) for o in self._extra_options(self.model.settings)}

    def without_flags(self) -> "Asked":
        """Flags for a knob give a starting point. Any others, such as -c, hold throughout."""
        options = tuple(
            option
            for option in self.wishes.options
            if option.source != "user" or not self._covers(KNOBS, option)
        )
        return replace(self, wishes=replace(self.wishes, options=options))

    def without_stored(self) -> "Asked":
        keys = {**self.model.settings, **self.removals(KNOBS)}
        return replace(
            self, model=replace(self.model, settings={k: v for k, v in keys.items() if v})
        )

    def without(self, lifted: Collection[Knob]) -> "Asked":
        """Wherever they were set. An empty key hides the model's own, and its Modelfile's."""
        blanks = {key: "" for knob in lifted for key in knob.keys}
        wishes = replace(
            self.wishes,
            preset={**self.wishes.preset, **blanks, **self._removals(lifted, self.preset)},
            options=tuple(o for o in self.wishes.options if not self._covers(lifted, o)),
        )
        habits = self.settings.habits
        if knobs.FLASH_ATTENTION in lifted:
            habits = replace(habits, flash_attention=None)
        return replace(self, wishes=wishes, settings=replace(self.settings, habits=habits))

    def removals(self, lifted: Collection[Knob]) -> dict[str, str]:
        """The changes that take these knobs out of the model's own settings."""
        return self._removals(lifted, self.model.settings)

    def _removals(self, lifted: Collection[Knob], preset: Preset) -> dict[str, str]:
        changes = {key: "" for knob in lifted for key in knob.keys if key in preset}
        extra = self._extra_options(preset)
        kept = [option for option in extra if not self._covers(lifted, option)]
        return changes if kept == extra else {**changes, "EXTRA_ARGS": shlex.join(render(kept))}

    def _extra_options(self, preset: Preset) -> list[Option]:
        return parse_words(split_words(preset.get("EXTRA_ARGS", "")), self.flags)

    def _covers(self, lifted: Collection[Knob], option: Option) -> bool:
        return any(knob.covers(option, self.flags) for knob in lifted)
