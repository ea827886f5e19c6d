"""One model's last minutes, in steps. Only events write to it, so it needs no timer."""

from collections import deque
from dataclasses import dataclass, field

from stoker.facts.activity import ModelActivity

STEP_SECONDS = 2
STEPS = 300


@dataclass(slots=True)
class Work:
    """What the engine did, by its own counts and clock."""

    read_tokens: int = 0
    read_seconds: float = 0
    cached_tokens: int = 0
    written_tokens: int = 0
    written_seconds: float = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    timed_tokens: int = 0
    """Those written in `written_seconds`: a reply's first comes from reading the prompt."""

    @property
    def prompt_tokens(self) -> int:
        return self.read_tokens + self.cached_tokens

    @property
    def decode_rate(self) -> float | None:
        return _rate(self.timed_tokens, self.written_seconds)

    @property
    def prefill_rate(self) -> float | None:
        """A single token says nothing of it."""
        return _rate(self.read_tokens, self.read_seconds) if self.read_tokens > 1 else None

    def add(self, other: "Work") -> None:
        self.read_tokens += other.read_tokens
        self.read_seconds += other.read_seconds
        self.cached_tokens += other.cached_tokens
        self.written_tokens += other.written_tokens
        self.written_seconds += other.written_seconds
        self.drafted_tokens += other.drafted_tokens
        self.accepted_tokens += other.accepted_tokens
        self.timed_tokens += other.timed_tokens


@dataclass(slots=True)
class _Step:
    number: int
    running_before: int
    waiting_before: int
    """These held without a change since the step before it."""
    running: int
    waiting: int
    work: Work = field(default_factory=Work)


class History:
    def __init__(self) -> None:
        self.running = 0
        self.waiting = 0
        self._steps = deque[_Step](maxlen=STEPS)

    def add(self, work: Work, now: float) -> None:
        self._step(now).work.add(work)

    def change(self, now: float, *, running: int = 0, waiting: int = 0) -> None:
        step = self._step(now)
        self.running += running
        self.waiting += waiting
        step.running = max(step.running, self.running)
        step.waiting = max(step.waiting, self.waiting)

    def activity(self, name: str, now: float) -> ModelActivity | None:
        last = int(now // STEP_SECONDS)
        known = {step.number: step for step in self._steps if step.number > last - STEPS}
        if not (known or self.running or self.waiting):
            return None
        steps, running, waiting = deque[_Step](), self.running, self.waiting
        for number in range(last, last - STEPS, -1):
            steps.appendleft(known.get(number) or _Step(number, running, waiting, running, waiting))
            running, waiting = steps[0].running_before, steps[0].waiting_before
        return ModelActivity(
            name,
            decode_rate=[step.work.decode_rate for step in steps],
            prefill_rate=[step.work.prefill_rate for step in steps],
            generated_tokens=[step.work.written_tokens for step in steps],
            prompt_tokens=[step.work.prompt_tokens for step in steps],
            cached_tokens=[step.work.cached_tokens for step in steps],
            running=[step.running for step in steps],
            waiting=[step.waiting for step in steps],
        )

    def _step(self, now: float) -> _Step:
        number = int(now // STEP_SECONDS)
        if not self._steps or self._steps[-1].number != number:
            self._steps.append(
                _Step(number, self.running, self.waiting, self.running, self.waiting)
            )
        return self._steps[-1]


def _rate(tokens: int, seconds: float) -> float | None:
    return round(tokens / seconds, 2) if tokens and seconds > 0 else None
