"""The context: as large as is useful and fits. The engine zeroes all of its cache as it loads."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stoker.facts.launch import Option, Wishes
from stoker.plan.auto.reading import embeds
from stoker.plan.auto.trials import Trial, Trials
from stoker.plan.memory.caches import CELL_PADDING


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
_LEAST_ON_GPU = 4096
_LEAST_ON_GPU_WITH_EXPERTS = 16384


def ceiling(trials: Trials) -> int:
    """What llama-server takes by itself: the trained length for a pool, or for each slot."""
    trial = trials.at(SMALLEST)
    if limit := trial.choices.number("--kv-unified-per-slot"):
        return min(max(limit, 1) * trial.context.slots, _LARGEST)
    trained = trials.facts.header.context_length or _WHEN_UNKNOWN
    useful = min(trained, _LARGEST_EMBEDDING) if embeds(trial.choices) else trained
    return min(useful * trial.context.streams, _LARGEST)


def wished_context(trials: Trials, wishes: Wishes) -> Trial:
    if wishes.context:
        trained = trials.facts.header.context_length or _LARGEST
        return _for_each_request(trials, min(wishes.context, trained))
    automatic = choose_context(trials, ceiling(trials))
    if wishes.least_context <= automatic.context.cells:
        return automatic
    doubled = 1 << (wishes.least_context - 1).bit_length()  # Each step is a reload.
    grown = min(doubled, growth_limit(trials, wishes, automatic))
    return _for_each_request(trials, grown) if grown > automatic.context.cells else automatic


def growth_limit(trials: Trials, wishes: Wishes, trial: Trial) -> int:
    """The most tokens for one request that leave the weights where they are in `trial`."""
    now = trial.context.cells
    if wishes.context or not trial.choices.is_open("--ctx-size") or embeds(trial.choices):
        return now
    return max(largest_context(trials, placed_as=trial) // trial.context.streams, now)


def _for_each_request(trials: Trials, tokens: int) -> Trial:
    smallest = trials.at(SMALLEST).context
    padded = tokens + -tokens % CELL_PADDING
    return trials.at(min(padded * smallest.streams * SMALLEST // smallest.tokens, _LARGEST))


def choose_context(trials: Trials, most: int) -> Trial:
    """Up to `most` tokens in all; the smallest trial, which does not fit, if none does."""
    smallest = trials.at(SMALLEST)
    if not smallest.choices.is_open("--ctx-size"):
        return smallest
    most = max(most * SMALLEST // smallest.context.tokens, 1)  # A side slot doubles the size.
    sizes = [*range(SMALLEST, most, _STEP), most]
    least = min(most, _LEAST_ON_GPU_WITH_EXPERTS if trials.has_experts else _LEAST_ON_GPU)

    def stays_whole(size: int) -> bool:
        trial = trials.at(size)
        return _is_worthwhile(trial) and not trial.is_spilled

    size = _last(sizes, stays_whole)
    if size < least:
        size = _last(sizes, lambda size: _is_worthwhile(trials.at(size)))
    return trials.at(size or sizes[0])


def largest_context(trials: Trials, *flags: Option, placed_as: Trial | None = None) -> int:
    """The largest --ctx-size that fits and that the slots can use; 0 if none fits.

    With `placed_as`, it must also leave as much of the model on the GPUs as that trial does.
    """
    trained = min(trials.facts.header.context_length or _LARGEST, _LARGEST)
    most = min(trained * trials.at(SMALLEST, *flags).context.streams, 2**31 - 1)
    sizes = range(CELL_PADDING, most + CELL_PADDING, CELL_PADDING)

    def fits(size: int) -> bool:
        trial = trials.at(SMALLEST, *flags, Option("--ctx-size", (str(min(size, most)),)))
        return trial.fits and (placed_as is None or _on_gpus(trial) >= _on_gpus(placed_as))

    return min(_last(sizes, fits), most)


def _on_gpus(trial: Trial) -> int:
    return sum(trial.uses[card].weights for card in trial.placement.gpus)


def _last(sizes: Sequence[int], holds: Callable[[int], bool]) -> int:
    if holds(sizes[-1]):
        return sizes[-1]
    if not holds(sizes[0]):
        return 0
    return sizes[bisect_left(sizes, True, 1, len(sizes) - 1, key=lambda size: not holds(size)) - 1]


def _is_worthwhile(trial: Trial) -> bool:
    tier = next((t for t in _TIERS if trial.context.tokens <= t.tokens), _TIERS[-1])
    if not trial.fits or tier is _TIERS[0]:
        return trial.fits
    ram, *cards = trial.devices
    cards = [card for card in cards if card.use.total]
    cache, room = sum(c.use.kv for c in cards), sum(c.capacity for c in cards)
    if trial.is_spilled and cache + ram.use.kv > tier.crowded_gpu * (room or ram.capacity):
        return False
    spare = room - sum(card.use.total for card in cards)
    return (
        not trial.is_cramped
        and cache <= tier.gpu * (spare + cache)
        and ram.use.kv <= tier.ram * (ram.capacity - ram.use.total + ram.use.kv)
    )
