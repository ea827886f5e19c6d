"""The launch for each setup, and the moves that lead on from it.

The user's config for the model that is tuned, and that config with some knobs left open.
"""

import contextlib
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stoker.bench.tune.candidates import Candidate, choice_in
from stoker.bench.tune.search import Move, Setup
from stoker.engine.info import Engine
from stoker.errors import DoesNotFitError, StokerError
from stoker.launch.config import Choice, ModelConfig, Source
from stoker.launch.flags import NO_FLAGS, Flags, Option, words_of
from stoker.launch.gather import plan_model
from stoker.launch.plan import LaunchPlan
from stoker.launch.preset.inputs import is_key
from stoker.launch.preset.keys import KEYS
from stoker.launch.profiles import Profiles
from stoker.launch.render import as_option
from stoker.launch.sources import parse_extra_args, read_option, resolve
from stoker.launch.tuning import KNOBS, Knob, by_knob
from stoker.models.model import Model
from stoker.scheduler.launch import PLACEHOLDER_TEMPLATE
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


class SetupPlanner:
    def __init__(
        self, asked: Asked, engine: Engine, engines: Mapping[str, Engine], *, overrules: bool
    ) -> None:
        """With `overrules`, the model's own settings are a starting point, as flags always are."""
        self._asked, self._engine, self._engines = asked, engine, engines
        self._profiles = Profiles(asked.model, asked.settings)
        self._launches: dict[Setup, LaunchPlan] = {(): self._plan(asked, engine, ())}
        self._binding = (asked.without_stored() if overrules else asked).without_flags()
        self.usual = self._plan(self._binding, engine, ())
        """The launch without what is only a starting point."""

    def launch(self, setup: Setup) -> LaunchPlan:
        if setup not in self._launches:
            choices = [choice for move in setup for choice in move.choices]
            name = next((move.engine for move in reversed(setup) if move.engine), "")
            asked = self._asked.without(by_knob(choices))
            launch = self._plan(asked, self._engines.get(name, self._engine), choices)
            least = min(self._launches[()].request_context, self.usual.request_context)
            if name and launch.request_context < least:
                raise DoesNotFitError(
                    f"Its context would be {launch.request_context} tokens instead of {least}."
                )
            self._launches[setup] = launch
        return self._launches[setup]

    def moves(self, setup: Setup, found: Iterable[Candidate]) -> Iterator[Move]:
        """What stoker would have chosen comes first, then engines, unless they look weaker."""
        yield from self._returns(setup)
        present = self.launch(setup).engine
        others = [e for e in self._engines.values() if e.identity != present.identity]
        others.sort(key=_promise, reverse=True)
        yield from (self._switch(e) for e in others if _promise(e) >= _promise(present))
        for candidate in found:
            move = self._move([candidate.choice], self._pinned(candidate.knob))
            if self._has_effect(setup, move := replace(move, work=candidate.work)):
                yield move
        yield from map(self._switch, others)

    def _returns(self, setup: Setup) -> Iterator[Move]:
        """The start's flags go in one move: of two bad ones, each would hide the other's harm."""
        given = [k for k in KNOBS if k.is_the_users(self.launch(()).config)]
        loose = [choice_in(self.usual, knob) for knob in given if not self._pinned(knob)]
        if not setup and (odd := [o for o in loose if self._has_effect((), self._move([o], ""))]):
            yield replace(self._move(odd, ""), is_return=True)
        for knob in filter(self._pinned, given):
            with contextlib.suppress(StokerError):
                automatic = self._plan(self._asked.without([knob]), self._engine, ())
                move = self._move([choice_in(automatic, knob)], self._pinned(knob))
                if self._has_effect(setup, move):
                    yield replace(move, is_return=True)

    def _move(self, choices: Sequence[Choice[Any]], against: str) -> Move:
        return Move(" ".join(words_of(map(as_option, choices))), tuple(choices), against=against)

    def _has_effect(self, setup: Setup, move: Move) -> bool:
        """A plan leaves out a value that does not fit, or that another setting rules out."""
        try:
            launch = self.launch((*setup, move))
        except StokerError:
            return False
        is_taken = all(choice in launch.config.choices for choice in move.choices)
        return is_taken and _effect(launch) != _effect(self.launch(setup))

    def _pinned(self, knob: Knob) -> str:
        """The user's lasting setting for it, as they would recognise it."""
        if not knob.is_the_users(self.usual.config):
            return ""
        given = [c for c in self._binding.config.settled().choices if c.setting in knob.settings]
        if key := next(filter(is_key, given), None):
            return key.reason
        return " ".join(words_of(as_option(c) for c in given if c.source > Source.TUNED))

    def _switch(self, engine: Engine) -> Move:
        named = self._asked.settings.engine
        against = f"STOKER_ENGINE={named}" if named else ""
        return Move(f"engine {engine.name}", engine=engine.name, against=against)

    def _plan(self, asked: Asked, engine: Engine, choices: Sequence[Choice[Any]]) -> LaunchPlan:
        config = asked.config.add(*self._profiles.load(engine).choices, *choices)
        launch = plan_model(asked.model, config, engine, asked.settings)
        # With a Go template, the GGUF's own may be unreadable.
        return launch.putting(PLACEHOLDER_TEMPLATE) if asked.model.instructions.template else launch


def _promise(engine: Engine) -> tuple[bool, bool, int]:
    return bool(engine.devices), not engine.kernels.are_stock, len(engine.simd)


def _effect(launch: LaunchPlan) -> list[object]:
    on_gpus = [device.use.weights for device in launch.devices[1:]]
    return [*(choice_in(launch, knob) for knob in KNOBS), *on_gpus]
