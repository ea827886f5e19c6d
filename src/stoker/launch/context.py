"""Chooses the context size: as large as is useful and fits.

The engine zeroes all of its KV cache as it loads, so an idle context costs memory and time.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stoker.launch.candidates import Candidate, Candidates
from stoker.launch.config import Choice, ModelConfig, Source
from stoker.launch.memory.buffers import CELL_PADDING


class _Tier(NamedTuple):
    """Up to so many tokens, the cache may take these shares of the memory that is left for it."""

    tokens: int
    ram: float
    gpu: float
    crowded_gpu: float
    """Of a whole card from which weights have had to move."""


_LARGEST = 2**24
_TIERS = (_Tier(8192, 1, 1, 1), _Tier(32768, 1 / 2, 1, 1 / 4), _Tier(_LARGEST, 1 / 8, 1 / 2, 0))
_STEP = 1024
SMALLEST = 2048
_LARGEST_EMBEDDING = 8192
_WHEN_UNKNOWN = 8192
# Below these, moving weights off the GPU is the lesser harm. Moving experts costs little.
LEAST_ON_GPU = 4096
_LEAST_ON_GPU_WITH_EXPERTS = 16384


def choose_context(candidates: Candidates) -> Candidate:
    """Returns the candidate with the context that the config asks for, or with an automatic one.

    A `context` from a flag or a key is in every candidate already, whatever size is tried.
    """
    config = candidates.config
    if config.request_context:
        trained = candidates.facts.header.context_length or _LARGEST
        return _for_each_request(candidates, min(config.request_context, trained))
    automatic = automatic_context(candidates, _ceiling(candidates))
    if config.min_context <= automatic.context.cells:
        return automatic
    doubled = 1 << (config.min_context - 1).bit_length()  # Each step is a reload.
    grown = min(doubled, growth_limit(candidates, automatic))
    return _for_each_request(candidates, grown) if grown > automatic.context.cells else automatic


def _for_each_request(candidates: Candidates, tokens: int) -> Candidate:
    padded = tokens + -tokens % CELL_PADDING
    return candidates.at(min(padded * candidates.at(SMALLEST).context.streams, _LARGEST))


def _ceiling(candidates: Candidates) -> int:
    """Returns what llama-server takes by itself: the trained length, for a pool or each slot."""
    smallest = candidates.at(SMALLEST)
    if limit := smallest.config.slot_context:
        return min(max(limit, 1) * smallest.context.slots, _LARGEST)
    trained = candidates.facts.header.context_length or _WHEN_UNKNOWN
    useful = min(trained, _LARGEST_EMBEDDING) if smallest.config.embeds else trained
    return min(useful * smallest.context.streams, _LARGEST)


def automatic_context(candidates: Candidates, most: int) -> Candidate:
    """Returns the best candidate of up to `most` tokens in all, or the smallest if none fits."""
    if not candidates.config.is_open(ModelConfig.context):
        return candidates.at(SMALLEST)
    sizes = [*range(SMALLEST, most, _STEP), most]
    least = min(most, _LEAST_ON_GPU_WITH_EXPERTS if candidates.has_experts else LEAST_ON_GPU)

    def stays_whole(size: int) -> bool:
        candidate = candidates.at(size)
        return _is_worthwhile(candidate) and not candidate.is_spilled

    def spills_little(size: int) -> bool:
        candidate = candidates.at(size)
        is_cheap = candidates.has_experts or candidate.spills_little_more_than(candidates.at(least))
        return _is_worthwhile(candidate) and is_cheap

    size = _last(sizes, stays_whole)
    if size < least:
        size = _last(sizes, spills_little)
    return candidates.at(size or sizes[0])


def growth_limit(candidates: Candidates, chosen: Candidate) -> int:
    """Returns the most tokens for one request that leave the weights where they are."""
    now, config = chosen.context.cells, chosen.config
    if config.request_context or not config.is_open(ModelConfig.context) or config.embeds:
        return now
    return max(largest_context(candidates, placed_as=chosen) // chosen.context.streams, now)


def largest_context(
    candidates: Candidates, *changes: Choice[Any], placed_as: Candidate | None = None
) -> int:
    """Returns the largest --ctx-size that fits and that the slots can use; 0 if none fits.

    With `placed_as`, it must also leave as much of the model on the GPUs as that one does.
    """
    trained = min(candidates.facts.header.context_length or _LARGEST, _LARGEST)
    most = min(trained * candidates.at(SMALLEST, *changes).context.streams, 2**31 - 1)
    sizes = range(CELL_PADDING, most + CELL_PADDING, CELL_PADDING)

    def fits(size: int) -> bool:
        forced = Choice(ModelConfig.context, min(size, most), Source.FLAG)
        found = candidates.at(SMALLEST, *changes, forced)
        return found.fits and (placed_as is None or _on_gpus(found) >= _on_gpus(placed_as))

    return min(_last(sizes, fits), most)


def _on_gpus(candidate: Candidate) -> int:
    return sum(candidate.uses[card].weights for card in candidate.placement.gpus)


def _last(sizes: Sequence[int], holds: Callable[[int], bool]) -> int:
    """Returns the largest size that holds, or 0, by binary search."""
    if holds(sizes[-1]):
        return sizes[-1]
    if not holds(sizes[0]):
        return 0
    return sizes[bisect_left(sizes, True, 1, len(sizes) - 1, key=lambda size: not holds(size)) - 1]


def _is_worthwhile(candidate: Candidate) -> bool:
    tier = next((t for t in _TIERS if candidate.context.tokens <= t.tokens), _TIERS[-1])
    if not candidate.fits or tier is _TIERS[0]:
        return candidate.fits
    ram, *cards = candidate.devices
    cards = [card for card in cards if card.use.total]
    cache, room = sum(c.use.kv for c in cards), sum(c.capacity for c in cards)
    if candidate.is_spilled and cache + ram.use.kv > tier.crowded_gpu * (room or ram.capacity):
        return False
    spare = room - sum(card.use.total for card in cards)
    return (
        not candidate.is_reduced
        and cache <= tier.gpu * (spare + cache)
        and ram.use.kv <= tier.ram * (ram.capacity - ram.use.total + ram.use.kv)
    )
