"""What to drop from a prompt that is too long, given token counts."""

import bisect
from collections.abc import Awaitable, Callable, Sequence

SYSTEM_ROLES = ("system", "developer")
_MOST_UNASKED_ROOM = 8192
_MOST_LEAST_ROOM = 256


def reply_room(window: int, limit: int | None) -> int:
    """The tokens that a cut leaves free. A limit that the window cannot hold says nothing."""
    if limit is None or limit >= window:
        return max(min(window // 4, _MOST_UNASKED_ROOM), 1)
    return max(min(limit, window // 2), 1)


def least_room(window: int, limit: int | None) -> int:
    """With this much free, no message loses a part of its text."""
    return max(min(reply_room(window, limit), window // 16, _MOST_LEAST_ROOM), 1)


def step_for(free: int) -> int:
    """One to two thirds of `free`. A power of two, so that small changes in `free` keep it."""
    return 1 << max((free * 2 // 3).bit_length() - 1, 0)


def starts(roles: Sequence[str]) -> list[int]:
    """The messages at which a conversation may begin, in order. The first is 0, which cuts nothing.

    Those are the user's, and each round of a tool loop, but none between a call and its results.
    """
    found, awaits_results = [], False
    for index in range(len(roles) - 1, 0, -1):
        role = roles[index]
        if role in ("tool", "assistant"):
            awaits_results = role == "tool"
        is_round = role == "assistant" and roles[index - 1] != "user" and index < len(roles) - 1
        if is_round or (role == "user" and not awaits_results):
            found.append(index)
    return [0, *reversed(found)]


def kept(roles: Sequence[str], start: int) -> list[int]:
    """System messages stay, and so does the user's request that a tool loop works on."""
    pinned = {index for index in range(start) if roles[index] in SYSTEM_ROLES}
    if start < len(roles) and roles[start] != "user":
        pinned.update([index for index in range(start) if roles[index] == "user"][-1:])
    return [*sorted(pinned), *range(start, len(roles))]


async def choose_start(
    candidates: Sequence[int], count: Callable[[int], Awaitable[int]], budget: int, fixed: int
) -> int:
    """The first start that fits the budget, moved on to the end of its step; else the last.

    Steps are measured in dropped tokens, which later turns do not change. So a growing
    conversation keeps its start, and the engine its cache, until the step's room is used up.
    `fixed` is the size of what no cut removes.
    """

    async def first_within(tokens: int, low: int) -> int:
        high = len(candidates)
        while low < high:
            middle = (low + high) // 2
            if await count(candidates[middle]) <= tokens:
                high = middle
            else:
                low = middle + 1
        return low

    total = await count(candidates[0])
    if total <= budget:
        return candidates[0]
    first = await first_within(budget, 1)
    if first == len(candidates):
        return candidates[-1]
    dropped = round_up(total - await count(candidates[first]), step_for(budget - fixed))
    return candidates[await first_within(total - dropped - 1, first + 1) - 1]


def round_up(tokens: int, step: int) -> int:
    return -(-tokens // step) * step


def shorten(lengths: Sequence[int], ranks: Sequence[int], excess: int, floor: int) -> list[int]:
    """New lengths for texts that must lose `excess` tokens, or as many as they can.

    Texts of a lower rank give first and, within a rank, the longest do. None goes below `floor`.
    """
    result = list(lengths)
    for rank in sorted(set(ranks)):
        members = [index for index, own in enumerate(ranks) if own == rank]
        cap = _cap([lengths[index] for index in members], excess, floor)
        for index in members:
            result[index] = min(lengths[index], cap)
            excess -= lengths[index] - result[index]
    return result


def _cap(lengths: Sequence[int], excess: int, floor: int) -> int:
    """The highest that frees `excess`."""

    def frees_too_little(cap: int) -> bool:
        return sum(max(length - cap, 0) for length in lengths) < excess

    return max(bisect.bisect_left(range(max(lengths) + 1), True, key=frees_too_little) - 1, floor)


def head_length(length: int, num_keep: int) -> int:
    """How much of a text shortened to `length` comes from its beginning. Some is from its end."""
    most = length * 3 // 4
    return most if num_keep < 0 else min(num_keep, most)
