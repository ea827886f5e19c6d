"""From the timings of replies to samples of speed, with the work that each pass had to do."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from stoker.diagnose.speeds import Phase, Sample
from stoker.runtime.traffic import Timings
from stoker.runtime.watch.occupancy import Span, occupants

# In less, the fixed costs of a request hide the speed.
_LEAST_PASSES = 16
_LEAST_READ_TOKENS = 128
# On average. A request holds its model a little longer than the engine works on it.
_UNKNOWN_OCCUPANTS = 0.15
_CONSTRAINTS = (
    *("grammar", "json_schema", "response_format", "tools"),
    *("n_probs", "logprobs", "lora", "dry_multiplier", "mirostat"),
)


@dataclass
class Reply:
    ended: float
    reported: Mapping[str, Any]
    is_constrained: bool
    times_reading: bool
    is_sampled: bool = False

    @classmethod
    def of(
        cls, request: Mapping[str, Any], timings: Mapping[str, Any], times_reading: bool
    ) -> "Reply":
        return cls(time.monotonic(), timings, any(map(request.get, _CONSTRAINTS)), times_reading)

    @cached_property
    def timings(self) -> Timings:
        return msgspec.convert(self.reported, Timings)

    @cached_property
    def writing(self) -> Span:
        return Span(self.ended - self.timings.predicted_ms / 1000, self.ended)

    @cached_property
    def reading(self) -> Span:
        return Span(self.writing.began - self.timings.prompt_ms / 1000, self.writing.began)

    @property
    def passes(self) -> int:
        """The first token comes from reading the prompt, and an accepted draft takes no pass."""
        return max(self.timings.predicted_n - self.timings.draft_n_accepted - 1, 0)

    @property
    def depth(self) -> int:
        return self.timings.cache_n + self.timings.prompt_n + self.timings.predicted_n // 2

    def presence(self, during: Span) -> float:
        return during.share_in(self.reading) + during.share_in(self.writing)

    def tokens_in(self, during: Span) -> float:
        written = (self.passes + self.timings.draft_n) * self.writing.share_in(during)
        return written + self.timings.prompt_n * self.reading.share_in(during)


def samples_of(
    reply: Reply, replies: Sequence[Reply], spans: Sequence[Span], setup: Mapping[str, str]
) -> list[Sample] | None:
    """None while it shared the machine with work that `replies` do not account for.

    That is a request still running or cut off, an embedding, a load, or another model.
    """
    timings, writing, reading = reply.timings, reply.writing, reply.reading
    ended = round(time.time() - time.monotonic() + reply.ended, 1)

    def sample(phase: Phase, rate: float, seconds: float, width: float, depth: float) -> Sample:
        is_constrained = reply.is_constrained and phase == "writes"
        figures = round(rate, 2), round(seconds, 6), round(width, 2), round(depth)
        return Sample(phase, ended, *figures, is_constrained, setup)

    samples = []
    if reply.passes >= _LEAST_PASSES and writing.seconds > 0:
        present = [(other, share) for other in replies if (share := other.presence(writing))]
        if occupants(writing, spans) > sum(share for _, share in present) + _UNKNOWN_OCCUPANTS:
            return None
        width = sum(other.tokens_in(writing) for other, _ in present) / reply.passes
        depth = sum(other.depth * share for other, share in present)
        rate = (timings.predicted_n - 1) / writing.seconds
        samples.append(sample("writes", rate, writing.seconds / reply.passes, width, depth))
    is_long = timings.prompt_n >= _LEAST_READ_TOKENS and reading.seconds > 0
    if reply.times_reading and is_long and occupants(reading, spans) <= 1 + _UNKNOWN_OCCUPANTS:
        rate, depth = timings.prompt_n / reading.seconds, timings.cache_n + timings.prompt_n / 2
        samples.append(sample("reads", rate, reading.seconds, timings.prompt_n, depth))
    return samples
