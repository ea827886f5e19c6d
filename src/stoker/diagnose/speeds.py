"""Whether a model has become slower than it was on like work.

Tokens a second depend on drafts, on other requests and on the depth of the context. So what is
compared is the time of one pass through the model, given the tokens in it and those before it.
"""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from stoker.facts.reports import Note

Phase = Literal["reads", "writes"]

SLOWER = "slower-than-before"
_KEPT_SAMPLES = 200
_LEAST_PEERS, _MOST_PEERS = 3, 15
# Even in the smallest models, attending to this many tokens costs less than the weights do.
_SHALLOW_TOKENS = 1024
_LIKE_WORK = 1.5
_SLOW = 1.5
# A new setup joins the norm only if it is about as quick, or it would drag the norm down with it.
_ABOUT_AS_QUICK = 1.2
_REPLIES_AFTER_A_CHANGE = 3
# With nothing to blame, a busy moment is the likelier cause, so more is asked.
_UNEXPLAINED_REPLIES, _UNEXPLAINED_SLOWDOWN, _UNEXPLAINED_SECONDS = 6, 2, 60
_ENGINE_FIX = "`stoker engine rollback` goes back to the engine before."
_SETUP_FIX = "Undo that, or run `stoker doctor --model MODEL`."


@dataclass(frozen=True)
class Sample:
    phase: Phase
    ended: float
    rate: float
    """Tokens a second, as the caller saw them."""
    pass_seconds: float
    width: float
    """The tokens in one pass: its own, its drafts, and those of other requests."""
    depth: int
    """The tokens that a pass attends to."""
    is_constrained: bool
    """A grammar or token probabilities add to each pass."""
    setup: Mapping[str, str]
    slowdown: float = 1
    """Against the slower quarter of its peers."""
    is_usual: bool = True
    """Only such samples are peers."""


def with_sample(history: Sequence[Sample], sample: Sample) -> list[Sample]:
    """A lower speed becomes the norm only by pushing out the usual samples."""
    kept = [old for old in history if old.phase == sample.phase]
    others = [old for old in history if old.phase != sample.phase]
    if peers := _peers(kept, sample):
        limit = statistics.quantiles([_longest_pass(sample, peer) for peer in peers])[-1]
        slowdown = sample.pass_seconds / limit
        is_like = statistics.median(_unlikeness(sample, peer) for peer in peers) <= _LIKE_WORK
        is_usual = slowdown < (_ABOUT_AS_QUICK if _changes(peers, sample.setup) else _SLOW)
        if is_usual and not is_like and _streak(kept, sample.setup):
            return list(history)  # It cannot show that the slowness has ended.
        sample = replace(sample, slowdown=round(slowdown, 2), is_usual=is_usual)
    return [*others, *kept[1 - _KEPT_SAMPLES :], sample]


def slowness(history: Sequence[Sample], setup: Mapping[str, str]) -> Note | None:
    """Of the latest replies under `setup`."""
    for phase in ("writes", "reads"):
        samples = [sample for sample in history if sample.phase == phase]
        if streak := _streak(samples, setup):
            changes = _changes(_peers(samples, streak[0]), setup)
            typical = _typical(streak[:_MOST_PEERS])
            if changes:
                is_slow = len(streak) >= _REPLIES_AFTER_A_CHANGE and typical.slowdown >= _SLOW
            else:
                is_slow = _has_lasted(streak) and typical.slowdown >= _UNEXPLAINED_SLOWDOWN
            if is_slow:
                return _describe(typical, changes)
    return None


def _peers(samples: Sequence[Sample], sample: Sample) -> list[Sample]:
    """Those with the most like work, and among equals the latest."""
    usual = [
        old
        for old in reversed(samples)
        if old.is_usual and old.is_constrained == sample.is_constrained
    ]
    usual.sort(key=lambda old: max(_unlikeness(sample, old), _LIKE_WORK))
    like = sum(_unlikeness(sample, old) <= _LIKE_WORK for old in usual[:_MOST_PEERS])
    return usual[: max(like, _LEAST_PEERS)] if len(usual) >= _LEAST_PEERS else []


def _growth(sample: Sample, peer: Sample) -> tuple[float, float]:
    depth = (sample.depth + _SHALLOW_TOKENS) / (peer.depth + _SHALLOW_TOKENS)
    return sample.width / peer.width, depth


def _unlikeness(sample: Sample, peer: Sample) -> float:
    return math.prod(max(ratio, 1 / ratio) for ratio in _growth(sample, peer))


def _longest_pass(sample: Sample, peer: Sample) -> float:
    """Less work takes no longer, and twice the work at most twice as long."""
    return peer.pass_seconds * math.prod(max(ratio, 1) for ratio in _growth(sample, peer))


def _streak(samples: Sequence[Sample], setup: Mapping[str, str]) -> list[Sample]:
    """The latest first."""
    own = (sample for sample in reversed(samples) if sample.setup == setup)
    return list(takewhile(lambda sample: not sample.is_usual, own))


def _has_lasted(streak: Sequence[Sample]) -> bool:
    seconds = streak[0].ended - streak[-1].ended
    return len(streak) >= _UNEXPLAINED_REPLIES and seconds >= _UNEXPLAINED_SECONDS


def _typical(samples: Sequence[Sample]) -> Sample:
    return sorted(samples, key=lambda sample: sample.slowdown)[(len(samples) - 1) // 2]


def _changes(peers: Sequence[Sample], setup: Mapping[str, str]) -> dict[str, str]:
    """Nothing has changed if this setup has had the usual speed."""
    if not peers or sum(peer.setup == setup for peer in peers) >= _LEAST_PEERS:
        return {}
    before = dict(Counter(tuple(peer.setup.items()) for peer in peers).most_common(1)[0][0])
    return {
        name: f"{name} from {before.get(name, 'unset')} to {setup.get(name, 'unset')}"
        for name in {**before, **setup}
        if before.get(name) != setup.get(name)
    }


def _describe(typical: Sample, changes: Mapping[str, str]) -> Note:
    text = (
        f"The model {typical.phase} {typical.slowdown:.1f} times slower than it did on like work: "
        f"{typical.rate:.1f} tokens a second, against {typical.rate * typical.slowdown:.1f}."
    )
    if not changes:
        advice = "Its engine, driver and settings are the same. `stoker doctor` checks the machine."
    else:
        fix = _ENGINE_FIX if "engine" in changes else _SETUP_FIX
        advice = f"What changed: {'; '.join(changes.values())}. {fix}"
    return Note(SLOWER, f"{text} {advice}", "warning")
