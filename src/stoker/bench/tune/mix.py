"""The model's typical request, from its recorded traffic. Tuning shortens this request."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from stoker.bench.trials import Phase, Rates
from stoker.telemetry.timings import Reply

FEWEST_REPLIES = 10
_MOST_CLIENTS = 8


@dataclass(frozen=True)
class TrafficMix:
    """The defaults are for a model with too little traffic. The fields are keys of `--json`."""

    read_tokens: float = 500
    """The tokens that are prefilled, since no cache held them."""
    written_tokens: float = 300
    depth: float = 2000
    """The tokens in the context when decoding begins."""
    repeated_share: float = 0.15
    concurrent_share: float = 0.1
    clients: int = 4
    """How many requests decode at once, when several do."""
    replies: int = 0
    """The number of recorded replies that it is drawn from."""

    def seconds_by_phase(self, rates: Rates) -> dict[Phase, float]:
        """Returns the request's time in each phase that was measured."""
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
    overlapping = [
        (reply, count) for reply in replies if (count := _decoding_at_once(reply, replies)) > 1
    ]
    mix = TrafficMix(
        read_tokens=max(fmean(reply.read_tokens for reply in replies), 1),
        written_tokens=written / len(replies),
        depth=fmean(reply.cached_tokens + reply.read_tokens for reply in replies),
        concurrent_share=sum(reply.written_tokens for reply, _ in overlapping) / written,
        clients=min(math.ceil(fmean(count for _, count in overlapping)), _MOST_CLIENTS)
        if overlapping
        else 1,
        replies=len(replies),
    )
    if watched := sum(r.written_tokens for r in replies if r.repeated_tokens is not None):
        repeated = sum(reply.repeated_tokens or 0 for reply in replies)
        return replace(mix, repeated_share=min(repeated / watched, 1))
    return mix


def _decoding_at_once(reply: Reply, replies: Sequence[Reply]) -> int:
    """Returns how many replies were being decoded halfway through this one, itself included."""
    middle = reply.ended - reply.written_seconds / 2
    return sum(other.ended - other.written_seconds < middle < other.ended for other in replies)
