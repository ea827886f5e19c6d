"""The user's config for the model that is tuned, and that config with some knobs left open."""

import shlex
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from stoker.facts.model import Model
from stoker.launch.config import Choice, ModelConfig, Source
from stoker.launch.flags import NO_FLAGS, Flags, Option, words_of
from stoker.launch.preset.keys import KEYS
from stoker.launch.sources import parse_extra_args, read_option, resolve
from stoker.launch.tuning import KNOBS, Knob
from stoker.settings import Settings


@dataclass(frozen=True)
class Asked:
    model: Model
    config: ModelConfig
    """Resolved."""
    settings: Settings
    server: ModelConfig

    @classmethod
    def of(cls, model: Model, server: ModelConfig, settings: Settings) -> "Asked":
        return cls(model, resolve(server, model), settings, server)

    @property
    def stored_words(self) -> set[str]:
        """The model's own settings, each as `KEY=value` or as a flag with its values."""
        keys = {f"{key}={value}" for key, value in self.model.settings.items()}
        return keys | {" ".join(option.words) for option in self._stored_flags}

    def without_flags(self) -> "Asked":
        """Flags for a knob give a starting point. Any others, such as -c, hold throughout."""
        return self._without(KNOBS, lambda choice: choice.source is Source.FLAG)

    def without_stored(self) -> "Asked":
        keys = {**self.model.settings, **self.removals(KNOBS)}
        model = replace(self.model, settings={name: value for name, value in keys.items() if value})
        return Asked.of(model, self.server, self.settings)

    def without(self, lifted: Collection[Knob]) -> "Asked":
        """Returns the config with these knobs open, wherever they were set."""
        return self._without(lifted, lambda choice: True)

    def removals(self, lifted: Collection[Knob]) -> dict[str, str]:
        """Returns the changes that take these knobs out of the model's own settings."""
        settings = {setting for knob in lifted for setting in knob.settings}
        stored = (name for name in self.model.settings if name in KEYS)
        changes = {name: "" for name in stored if KEYS[name].setting in settings}
        flags = self._stored_flags
        kept = [
            o for o in flags if read_option(o, Source.MODEL, self._flags).setting not in settings
        ]
        return changes if kept == flags else {**changes, "EXTRA_ARGS": shlex.join(words_of(kept))}

    def _without(self, lifted: Collection[Knob], applies: Callable[[Choice[Any]], bool]) -> "Asked":
        settings = {setting for knob in lifted for setting in knob.settings}
        config = self.config.only(lambda c: not (c.setting in settings and applies(c)))
        return replace(self, config=config)

    @property
    def _flags(self) -> Flags:
        return self.server.engine_flags or NO_FLAGS

    @property
    def _stored_flags(self) -> list[Option]:
        return parse_extra_args(self.model.settings, self._flags)
