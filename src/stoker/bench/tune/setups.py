"""The launch for each setup, and the moves that lead on from it."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from stoker.bench.tune.asked import Asked
from stoker.bench.tune.candidates import Candidate, option_in
from stoker.bench.tune.contest import Move, Setup
from stoker.errors import DoesNotFitError, StokerError
from stoker.facts.engine import Engine
from stoker.facts.launch import LaunchPlan, Option
from stoker.plan.arguments import render
from stoker.plan.knobs import KNOBS, Knob, by_knob
from stoker.plan.speculating import choices_of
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
            options = [option for move in setup for option in move.options]
            name = next((move.engine for move in reversed(setup) if move.engine), "")
            asked = self._asked.without(by_knob(options, self._asked.flags))
            launch = self._plan(asked, self._engines.get(name, self._engine), options)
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
            move = self._move([candidate.option], self._pinned(candidate.knob))
            if self._has_effect(setup, move := replace(move, work=candidate.work)):
                yield move
        yield from map(self._switch, others)

    def _returns(self, setup: Setup) -> Iterator[Move]:
        """The start's flags go in one move: of two bad ones, each would hide the other's harm."""
        given = [
            k for k in KNOBS if k.is_the_users(choices_of(self.launch(())), self._asked.preset)
        ]
        loose = [option_in(self.usual, knob) for knob in given if not self._pinned(knob)]
        if not setup and (odd := [o for o in loose if self._has_effect((), self._move([o], ""))]):
            yield replace(self._move(odd, ""), is_return=True)
        for knob in filter(self._pinned, given):
            with contextlib.suppress(StokerError):
                automatic = self._plan(self._asked.without([knob]), self._engine, ())
                move = self._move([option_in(automatic, knob)], self._pinned(knob))
                if self._has_effect(setup, move):
                    yield replace(move, is_return=True)

    def _move(self, options: Sequence[Option], against: str) -> Move:
        return Move(" ".join(render(options)), tuple(options), against=against)

    def _has_effect(self, setup: Setup, move: Move) -> bool:
        """A plan leaves out a value that does not fit, or that another setting rules out."""
        try:
            launch = self.launch((*setup, move))
        except StokerError:
            return False
        is_taken = all(option in launch.plan.options for option in move.options)
        return is_taken and _effect(launch) != _effect(self.launch(setup))

    def _pinned(self, knob: Knob) -> str:
        """The user's lasting setting for it, as they would recognise it."""
        choices, preset = choices_of(self.usual), self._binding.preset
        if not knob.is_the_users(choices, preset):
            return ""
        if key := next((key for key in knob.keys if preset.get(key)), None):
            return f"{key}={preset[key]}"
        given = (o for o in choices.options if knob.covers(o, choices.flags))
        return " ".join(render(o for o in given if o.source not in ("auto", "default")))

    def _switch(self, engine: Engine) -> Move:
        named = self._asked.settings.engine
        against = f"STOKER_ENGINE={named}" if named else ""
        return Move(f"engine {engine.name}", engine=engine.name, against=against)

    def _plan(self, asked: Asked, engine: Engine, options: Sequence[Option]) -> LaunchPlan:
        wishes = replace(asked.wishes, tuned=(*self._profiles.load(engine).options, *options))
        launch = plan_model(asked.model, wishes, engine, asked.settings)
        if asked.model.instructions.template:  # The GGUF's own may then be unreadable.
            plan = replace(launch.plan, options=(*launch.plan.options, PLACEHOLDER_TEMPLATE))
            return replace(launch, plan=plan)
        return launch


def _promise(engine: Engine) -> tuple[bool, bool, int]:
    return bool(engine.devices), not engine.kernels.are_stock, len(engine.simd)


def _effect(launch: LaunchPlan) -> list[object]:
    on_gpus = [device.use.weights for device in launch.devices[1:]]
    return [*(option_in(launch, knob) for knob in KNOBS), *on_gpus]
