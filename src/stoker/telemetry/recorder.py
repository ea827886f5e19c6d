"""Each model's totals since the server started, and its activity in the last minutes."""

import bisect
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from stoker.models.model import Model
from stoker.telemetry.reports import Activity, ModelActivity

STEP_SECONDS = 2
STEPS = 300
MOST_MODELS = 100
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_TOKENS_PER_SECOND = (1, 2, 3, 5, 7.5, 10, 15, 20, 30, 50, 75, 100, 150, 250, 500)


@dataclass(slots=True)
class Work:
    """What the engine did, by its own counts and clock."""

    prefill_tokens: int = 0
    prefill_seconds: float = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    decode_seconds: float = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    timed_tokens: int = 0
    """Those generated in `decode_seconds`. A reply's first token comes from the prefill."""
    pooled_tokens: int = 0
    """The part of `prefill_tokens` that was embedded or ranked, which no cache can serve."""

    @property
    def prompt_tokens(self) -> int:
        return self.prefill_tokens + self.cached_tokens

    @property
    def decode_rate(self) -> float | None:
        return _rate(self.timed_tokens, self.decode_seconds)

    @property
    def prefill_rate(self) -> float | None:
        # A single token says nothing of the rate.
        return _rate(self.prefill_tokens, self.prefill_seconds) if self.prefill_tokens > 1 else None

    def add(self, other: "Work") -> None:
        self.prefill_tokens += other.prefill_tokens
        self.prefill_seconds += other.prefill_seconds
        self.cached_tokens += other.cached_tokens
        self.generated_tokens += other.generated_tokens
        self.decode_seconds += other.decode_seconds
        self.drafted_tokens += other.drafted_tokens
        self.accepted_tokens += other.accepted_tokens
        self.timed_tokens += other.timed_tokens
        self.pooled_tokens += other.pooled_tokens


@dataclass(slots=True)
class _Step:
    number: int
    running_before: int
    waiting_before: int
    """The counts that held, unchanged, from the previous step until this one."""
    running: int
    waiting: int
    work: Work = field(default_factory=Work)


class History:
    """One model's last minutes, in steps. Only events write to it, so it needs no timer."""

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
            generated_tokens=[step.work.generated_tokens for step in steps],
            prompt_tokens=[step.work.prompt_tokens - step.work.pooled_tokens for step in steps],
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


class Distribution:
    """A histogram."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        """The values in each bucket, not cumulated. The last bucket is above all bounds."""
        self.sum = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += 1
        self.sum += value


class Tally:
    """One model's totals since the server started."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.history = History()
        self.work = Work()
        self.requests = Counter[tuple[str, int]]()
        """By route and status."""
        self.request_seconds = Distribution(_SECONDS)
        self.queue_seconds = Distribution(_SECONDS)
        self.first_token_seconds = Distribution(_SECONDS)
        self.decode_rates = Distribution(_TOKENS_PER_SECOND)
        self.cache_hits = 0
        self.cache_misses = 0
        self.restores = 0
        self.restored_tokens = 0
        self.truncated_prompts = 0
        self.truncated_tokens = 0
        self.load_seconds = Distribution(_SECONDS)
        self.failed_loads = 0
        self.unloads = 0
        self.evictions = 0
        self.crashes = 0
        self.findings = Counter[str]()


class Recorder:
    """Keeps each model's tally. Only the event loop's thread may use it."""

    def __init__(self) -> None:
        self.unnamed = Tally("")
        """The tally of requests that named no model, or an unknown one."""
        self._tallies: dict[str, Tally] = {}
        """By listed name, the least recently used first."""

    @property
    def tallies(self) -> list[Tally]:
        return list(self._tallies.values())

    def of(self, model: Model) -> Tally:
        name = model.listed_name
        tally = self._tallies.pop(name, None) or Tally(name)
        if len(self._tallies) >= MOST_MODELS:
            self._forget_one()
        self._tallies[name] = tally
        return tally

    def count_finding(self, model: Model, code: str) -> None:
        self.of(model).findings[code] += 1

    def activity(self) -> Activity:
        now = time.monotonic()
        models = (self._tallies[name].history.activity(name, now) for name in sorted(self._tallies))
        return Activity(STEP_SECONDS, [model for model in models if model])

    def _forget_one(self) -> None:
        idle = (t for t in self.tallies if not (t.history.running or t.history.waiting))
        if oldest := next(idle, None):
            del self._tallies[oldest.name]
