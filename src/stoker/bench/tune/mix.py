"""A typical request, whose duration is what tuning shortens."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from stoker.bench.trials import Phase
from stoker.telemetry.timings import Reply

Rates = Mapping[Phase, float]

FEWEST_REPLIES = 10
_MOST_CLIENTS = 8


@dataclass(frozen=True)
class TrafficMix:
    """The defaults are for a model without enough traffic."""

    read_tokens: float = 500
    """Of the prompt, those that no cache held."""
    written_tokens: float = 300
    depth: float = 2000
    """Tokens in the context when writing begins."""
    repeated_share: float = 0.15
    concurrent_share: float = 0.1
    clients: int = 4
    """How many write at once, when several do."""
    replies: int = 0
    """The recorded replies that it is drawn from."""

    def seconds_by_phase(self, rates: Rates) -> dict[Phase, float]:
        """A phase that was not measured takes no time."""
        together = self.written_tokens * self.concurrent_share * ("concurrency" in rates)
        alone = self.written_tokens - together
        tokens: dict[Phase, float] = {
            "prefill": self.read_tokens,
            "decode": alone * (1 - self.repeated_share),
            "repetition": alone * self.repeated_share,
            "concurrency": together,
        }
        return {phase: tokens[phase] / rate for phase, rate in rates.items()}

    def seconds(self, rates: Rates) -> float:
        return sum(self.seconds_by_phase(rates).values())


def mix_of(replies: Sequence[Reply]) -> TrafficMix:
    if len(replies) < FEWEST_REPLIES:
        return TrafficMix()
    written = max(sum(reply.written_tokens for reply in replies), 1)
    crowds = [(reply, count) for reply in replies if (count := _writers_beside(reply, replies)) > 1]
    mix = TrafficMix(
        read_tokens=max(fmean(reply.read_tokens for reply in replies), 1),
        written_tokens=written / len(replies),
        depth=fmean(reply.cached_tokens + reply.read_tokens for reply in replies),
        concurrent_share=sum(reply.written_tokens for reply, _ in crowds) / written,
        clients=min(math.ceil(fmean(count for _, count in crowds)), _MOST_CLIENTS) if crowds else 1,
        replies=len(replies),
    )
    if watched := sum(r.written_tokens for r in replies if r.repeated_tokens is not None):
        repeated = sum(reply.repeated_tokens or 0 for reply in replies)
        return replace(mix, repeated_share=min(repeated / watched, 1))
    return mix


def _writers_beside(reply: Reply, replies: Sequence[Reply]) -> int:
    """Halfway through it, itself included."""
    middle = reply.ended - reply.written_seconds / 2
    return sum(other.ended - other.written_seconds < middle < other.ended for other in replies)
