"""Tries one change after another against the best so far, then all of them against the start."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace

from stoker.bench.probes import Work
from stoker.bench.tune.contest import (
    FEWEST_ROUNDS,
    LEAST_WORK,
    Move,
    Outcome,
    Rig,
    Rules,
    Setup,
    contest,
)
from stoker.bench.tune.mix import Mix

# Most steps end after one round. Where the start is known to be odd, an unlucky one must not do.
_STEP = Rules(most_rounds=8, least_rounds=1)
_RETURN = Rules(most_rounds=12, least_rounds=3)
_CONFIRMATION = Rules(most_rounds=12, least_rounds=4)
_ROUNDS_KEPT_FOR_CONFIRMATION = FEWEST_ROUNDS + 1


@dataclass(frozen=True)
class Step:
    move: Move
    outcome: Outcome

    @property
    def is_taken(self) -> bool:
        return self.outcome.verdict == "faster" and not self.move.against


@dataclass(frozen=True)
class Findings:
    steps: tuple[Step, ...]
    confirmation: Outcome | None
    """None if no step needed it."""

    @property
    def kept(self) -> tuple[Step, ...]:
        return tuple(s for s in self.steps if s.is_taken and (s.move.is_return or self._confirmed))

    @property
    def proofs(self) -> tuple[Outcome, ...]:
        """The comparisons that lead from the start to what is kept."""
        return (*(step.outcome for step in self.kept if step.move.is_return), *self._confirmed)

    @property
    def _confirmed(self) -> tuple[Outcome, ...]:
        outcome = self.confirmation
        return (outcome,) if outcome and outcome.verdict == "faster" else ()


async def search(rig: Rig, mix: Mix, deadline: float, on_step: Callable[[Step], None]) -> Findings:
    """Winners were picked from many for doing well, so only fresh rounds can tell their worth."""
    best: Setup = ()
    steps: dict[str, Step] = {}
    while rig.now() < deadline and (move := _next_move(rig, best, steps)):
        step = steps[move.label] = Step(move, await _try(rig, mix, best, move, deadline))
        on_step(step)
        if step.is_taken:
            best = (*best, move)
    confirmation = None
    if best != (start := _start_of(best)):
        work = _work_for(best)
        confirmation = await contest(rig, mix, best, start, work, _CONFIRMATION, deadline)
    return Findings(tuple(steps.values()), confirmation)


def _next_move(rig: Rig, best: Setup, tried: Container[str]) -> Move | None:
    return next((move for move in rig.moves(best) if move.label not in tried), None)


def _start_of(setup: Setup) -> Setup:
    """The return from a bad start was not picked, and its gain must not vouch for the others."""
    return tuple(move for move in setup if move.is_return)


async def _try(rig: Rig, mix: Mix, best: Setup, move: Move, deadline: float) -> Outcome:
    """A step is not begun unless there is time to win it, and then to confirm it."""
    challenger = (*best, move)
    final = best if move.against else challenger
    if final != (start := _start_of(final)):
        each = _round_seconds(rig, final, start, _work_for(final))
        deadline -= _ROUNDS_KEPT_FOR_CONFIRMATION * each
    if rig.now() + FEWEST_ROUNDS * _round_seconds(rig, challenger, best, move.work) > deadline:
        return Outcome("out-of-time")
    rules = _RETURN if move.is_return else _STEP
    return await contest(rig, mix, challenger, best, move.work, rules, deadline)


def _round_seconds(rig: Rig, ours: Setup, theirs: Setup, work: Work) -> float:
    return rig.expected_seconds(ours, work) + rig.expected_seconds(theirs, work)


def _work_for(setup: Setup) -> Work:
    return replace(
        LEAST_WORK,
        prompt_tokens=max(move.work.prompt_tokens for move in setup),
        reply_tokens=max(move.work.reply_tokens for move in setup),
    )
