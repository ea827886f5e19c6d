"""The launch for each setup, and the moves that lead on from it."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from stoker.bench.tune.asked import Asked
from stoker.bench.tune.candidates import Candidate, choice_in
from stoker.bench.tune.contest import Move, Setup
from stoker.errors import DoesNotFitError, StokerError
from stoker.facts.engine import Engine
from stoker.launch.config import Choice, Source
from stoker.launch.flags import words_of
from stoker.launch.plan import LaunchPlan
from stoker.launch.preset.inputs import is_key
from stoker.launch.render import as_option
from stoker.launch.tuning import KNOBS, Knob, by_knob
from stoker.runtime.launch import PLACEHOLDER_TEMPLATE
from stoker.runtime.planning import plan_model
from stoker.runtime.profiles import Profiles


class Setups:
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
