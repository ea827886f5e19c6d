"""Decides which slot a request gets, and what is saved, erased and restored first.

`SlotTable` is what stoker believes the engine's slots hold. It has no I/O and no clock. Its driver
calls `admit`, carries out the admission's steps and reports each as `done` or `failed`, sends the
request, and calls `finish`. It does one admission's steps before it asks for the next.

A *scope* is who may reuse a slot's tokens: an owner, with the scales of any adapters. Where the
table isolates scopes, a request never gets a prefix from another's. An *unpinned* request is one
for which the engine picks the slots (several choices or prompts, embeddings, audio), so after it
the table knows no slot's content.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stoker.kvcache.callers import Caller
from stoker.kvcache.prompts import PromptDigest, Trace
from stoker.kvcache.snapshots import Snapshot
from stoker.units import GIB, MIB

UNKNOWN = "?"
"""The scope of a slot that may hold anybody's tokens."""
SHORT = 256
"""Fewer tokens are never saved, and a prompt of fewer makes no others leave."""
_WORTH_KEEPING = 128
_WORTH_RESTORING = 64
# Most prompts never get a second turn, so a request waits for their save only if it is cheap.
_ODDS_OF_NO_RETURN = 10
_REPLY_ROOM = 256
_SIDE_REQUEST_SHARE = 1 / 4
# Below these, fixed costs hide the rate.
_TELLING_TOKENS = 32
_TELLING_BYTES = 32 * MIB


@dataclass(frozen=True)
class SlotRequest:
    prompt: PromptDigest
    scope: str
    caller: Caller
    is_cached: bool = True
    """False for `cache_prompt: false`."""
    is_unpinned: bool = False


@dataclass(frozen=True)
class Content:
    """The conversation that a slot holds."""

    trace: Trace
    tokens: int
    caller: Caller
    prompt: PromptDigest | None = None
    """None if it was restored, and no request has run on it."""
    is_returning: bool = False
    """Its caller has come back to it before, and so is likely to again."""


@dataclass(eq=False)
class Slot:
    number: int
    scope: str | None = None
    """None while it is certainly empty."""
    content: Content | None = None
    is_unsaved: bool = False
    can_be_saved: bool = True
    """False if its caller forbade that, an attempt failed, or `content` is only a guess."""
    is_contested: bool = False
    """An abandoned request that must not be saved here may still reach it, at any time."""
    is_busy: bool = False
    used: int = 0
    """When it was last used, counted in finished requests."""

    @property
    def tokens(self) -> int:
        return self.content.tokens if self.content else 0

    def hold(self, scope: str | None, content: Content | None, is_unsaved: bool = False) -> None:
        self.scope, self.content, self.is_unsaved = scope, content, is_unsaved
        self.can_be_saved = True


@dataclass(frozen=True)
class Save:
    slot: Slot
    scope: str
    content: Content

    def is_confirmed_by(self, saved_tokens: int) -> bool:
        """Whether what the engine saved may be taken for `content`.

        Only the count tells a contested slot's own conversation from one that overwrote it. The
        engine's count may lack the last token generated.
        """
        return not self.slot.is_contested or 0 <= self.content.tokens - saved_tokens <= 1


@dataclass(frozen=True)
class Erase:
    slot: Slot


@dataclass(frozen=True)
class Restore:
    slot: Slot
    snapshot: Snapshot


Step = Save | Erase | Restore


@dataclass(frozen=True, eq=False)
class Admission:
    request: SlotRequest
    slot: Slot
    steps: tuple[Step, ...]
    """To be done in order, before the request is sent."""
    is_returning: bool


@dataclass
class Costs:
    """What the prefill and the copying of a conversation cost, as measured on this launch."""

    token_bytes: float
    fixed_bytes: int = 0
    """Recurrent state, windows and their checkpoints, which do not grow with the tokens."""
    has_checkpoints: bool = False
    token_seconds: float = 0.001
    byte_seconds: float = 1 / GIB

    def size(self, tokens: int) -> int:
        return int(tokens * self.token_bytes) + self.fixed_bytes

    def saving_pays(self, tokens: int, times: float = 1) -> bool:
        return tokens * self.token_seconds > times * self.size(tokens) * self.byte_seconds

    def computed(self, tokens: int, seconds: float) -> None:
        if tokens >= _TELLING_TOKENS:
            self.token_seconds = seconds / tokens

    def stored(self, snapshot: Snapshot) -> None:
        self.fixed_bytes = max(snapshot.size - int(snapshot.tokens * self.token_bytes), 0)

    def copied(self, size: int, seconds: float) -> None:
        """One stall may only double the estimate: too high a one would end all measuring."""
        if size >= _TELLING_BYTES:
            self.byte_seconds = min((self.byte_seconds + seconds / size) / 2, 2 * self.byte_seconds)


class SlotTable:
    def __init__(self, slots: int, context: int, pool: int, costs: Costs, isolates: bool) -> None:
        """`context` is one request's, and `pool` the cells that the slots share, or 0."""
        self.slots = [Slot(number) for number in range(slots)]
        self.costs = costs
        self.persists = True
        self.running: list[Admission] = []
        self._context = context
        self._pool = pool
        self._isolates = isolates
        self._clock = itertools.count(1)

    def admit(self, request: SlotRequest, snapshots: Sequence[Snapshot]) -> Admission | None:
        """Takes a slot for the request. Returns None if it must wait for another to finish.

        The best slot is the one that holds most of the prompt. If none holds any, or a snapshot
        holds more, the one that is cheapest to lose is taken. The steps then save what that slot
        would lose, make room in a shared cache, and restore the snapshot.
        """
        free = self._free()
        any_unpinned = request.is_unpinned or self._has_unpinned()
        # An unpinned request may land in a slot that was just given to somebody else.
        is_mixed = any(other.request.scope != request.scope for other in self.running)
        if not free or (any_unpinned and is_mixed and self._isolates):
            return None
        reuses = ((self._reuse(request, slot), slot) for slot in free)
        reuse, slot = max(reuses, key=lambda pair: (pair[0], pair[1].used))
        snapshot = self._best_snapshot(request, snapshots, reuse)
        is_continued = _continues(request, slot)
        if not reuse or (snapshot and not is_continued):
            slot, reuse = min(free, key=lambda slot: self._cost_of_taking(request, slot)), 0
        is_returning = is_continued or bool(snapshot and request.prompt.continues(snapshot.trace))
        steps = (
            *self._vacate(request, slot, reuse, is_restoring=snapshot is not None),
            *self._make_room(request, slot, snapshot.tokens if snapshot else 0, is_returning),
            *([Restore(slot, snapshot)] if snapshot else []),
        )
        slot.is_busy = True
        self.running.append(Admission(request, slot, steps, is_returning))
        return self.running[-1]

    def may_reuse(self, admission: Admission) -> bool:
        """Whether all that the engine could take a prefix from is the caller's own."""
        return not self.foreign(admission)

    def foreign(self, admission: Admission) -> list[Slot]:
        """Returns the slots that the engine could give it, and that may hold another's tokens."""
        slots = self.slots if self._has_unpinned() else [admission.slot]
        own = (None, admission.request.scope)
        return [slot for slot in slots if self._isolates and slot.scope not in own]

    def is_sure_of_room(self, step: Restore) -> bool:
        """Whether the snapshot fits even if running requests hold more than was estimated."""
        others = (slot for slot in self.slots if slot is not step.slot)
        cells = (
            self._pool if s.is_busy or (s.scope and not s.content) else s.tokens for s in others
        )
        return not self._pool or sum(cells) + step.snapshot.tokens <= self._pool

    def done(self, step: Step) -> None:
        match step:
            case Save(slot):
                slot.is_unsaved = False
            case Erase(slot):
                slot.hold(None, None)
            case Restore(slot, snapshot):
                author = Caller(snapshot.author or snapshot.owner, True, snapshot.conversation)
                slot.hold(snapshot.scope, Content(snapshot.trace, snapshot.tokens, author))

    def failed(self, step: Step) -> None:
        """The step is not tried again, and nothing more is assumed of the slot than its scope."""
        match step:
            case Save(slot):
                slot.can_be_saved = slot.is_contested = False
            case Erase(slot) | Restore(slot):
                slot.hold(slot.scope, None)

    def finish(self, admission: Admission, reply: str | None, tokens: int) -> None:
        """Frees the slot and notes what it now holds.

        `reply` is None if the engine may not have begun, and `tokens` is 0 if it refused.
        """
        request, slot = admission.request, admission.slot
        self.running.remove(admission)
        slot.is_busy, slot.used = False, next(self._clock)
        if request.is_unpinned:
            for each in self.slots:
                each.hold(request.scope if each.scope in (None, request.scope) else UNKNOWN, None)
        elif reply is None and slot.scope not in (None, request.scope):
            slot.hold(UNKNOWN, None)
        elif tokens:
            trace = request.prompt.answered(reply or "")
            content = Content(trace, tokens, request.caller, request.prompt, admission.is_returning)
            # Past the context, the engine has shifted it.
            slot.hold(request.scope, content, request.is_cached and tokens <= self._context)
            slot.can_be_saved = request.caller.allows_saving
            self._note_purges(slot)
        else:
            slot.scope = request.scope
        # Until it replies, the engine may have left the slot as it was, filled it from its RAM
        # cache, or begun on the prompt. So the content still guides requests, but is not saved.
        if reply is None:
            slot.can_be_saved = False
            # The engine may still be tokenizing it, and run it after the slot's next request.
            if tokens and (self._isolates or not request.caller.allows_saving):
                for each in self.slots if request.is_unpinned else [slot]:
                    each.is_contested = True

    def saves(self) -> list[Save]:
        """Returns what is worth saving while nobody waits, the most recent first."""
        unsaved = sorted(filter(self._is_worth_saving, self._free()), key=lambda slot: -slot.used)
        return [_save(slot) for slot in unsaved]

    def _free(self) -> list[Slot]:
        return [slot for slot in self.slots if not slot.is_busy]

    def _has_unpinned(self) -> bool:
        return any(admission.request.is_unpinned for admission in self.running)

    def _reuse(self, request: SlotRequest, slot: Slot) -> int:
        """Returns the tokens that the slot would spare, or 0 if it would lose too many others."""
        if not (slot.content and slot.scope == request.scope and request.is_cached):
            return 0
        shared = int(slot.tokens * request.prompt.share_of(slot.content.trace))
        if _continues(request, slot):
            return max(shared, 1)
        return shared if shared >= min(_WORTH_KEEPING, slot.tokens / 2) else 0

    def _best_snapshot(
        self, request: SlotRequest, snapshots: Sequence[Snapshot], reuse: int
    ) -> Snapshot | None:
        def seconds_won(snapshot: Snapshot) -> float:
            gain = snapshot.tokens * request.prompt.share_of(snapshot.trace) - reuse
            least = _WORTH_RESTORING if request.prompt.continues(snapshot.trace) else _WORTH_KEEPING
            spared = gain * snapshot.token_seconds if gain >= least else 0
            return spared - snapshot.size * self.costs.byte_seconds

        def fits(snapshot: Snapshot) -> bool:
            taken = sum(_cells(other.request) for other in self.running) if self._pool else 0
            return snapshot.tokens <= min(self._context, (self._pool or self._context) - taken)

        if not (snapshots and self.persists and request.is_cached):
            return None
        usable = (each for each in snapshots if each.scope == request.scope and fits(each))
        best = max(usable, key=seconds_won, default=None)
        return best if best and seconds_won(best) > 0 else None

    def _cost_of_taking(
        self, request: SlotRequest, slot: Slot
    ) -> tuple[bool, bool, bool, bool, int]:
        """Returns a sort key, by which the slot that is best overwritten comes first."""
        must_save, is_long = self._is_worth_waiting(slot), slot.tokens >= SHORT
        # Overwritten, it moves to the engine's RAM cache; left, it would crowd the pool.
        is_cheap = is_long and slot.is_unsaved and slot.can_be_saved and not must_save
        crowds = is_cheap and self._clears(request, slot) and not self._isolates
        return not crowds, must_save, is_long, slot.scope is not None, slot.used

    def _vacate(
        self, request: SlotRequest, slot: Slot, reuse: int, is_restoring: bool
    ) -> Iterator[Step]:
        """Saves the conversation that the request would overwrite, if that is worth the wait."""
        is_lost = not _continues(request, slot) and slot.tokens - reuse >= _WORTH_KEEPING
        is_last_chance = request.is_unpinned or not request.caller.allows_saving
        saves = (is_lost or is_last_chance) and self._is_worth_waiting(slot)
        if saves:
            yield _save(slot)
        is_on_disk = self.persists and slot.tokens >= SHORT and not slot.is_unsaved
        # Or else the engine would copy it to its RAM cache as well.
        if not (reuse or is_restoring) and (saves or (is_on_disk and _is_long(request))):
            yield Erase(slot)

    def _make_room(
        self, request: SlotRequest, taken: Slot, restored: int, is_returning: bool
    ) -> Iterator[Step]:
        """Moves other idle conversations out of a shared cache, the least recently used first.

        Attention runs over every cell of that cache, and a full one loses idle slots unsaved.
        """
        others = [slot for slot in self._free() if slot is not taken and slot.scope is not None]
        needed = max(_cells(request), restored) + sum(_cells(a.request) for a in self.running)
        room, clutter = self._pool - needed, 0
        for slot in sorted(others, key=lambda slot: -slot.used):
            cells = slot.tokens if slot.content else SHORT
            lacks_room = bool(self._pool) and cells > room
            is_clutter = self._clears(request, slot, is_returning) and clutter + cells >= SHORT
            if lacks_room:
                saves = self._is_worth_saving(slot)
            else:
                saves = (is_clutter or request.is_unpinned) and self._is_worth_waiting(slot)
            if saves:
                yield _save(slot)
            is_expendable = saves or slot.tokens < SHORT or not slot.is_unsaved
            # The engine makes room for a prompt by itself, but not for a restore.
            if (is_clutter and is_expendable) or (lacks_room and restored):
                yield Erase(slot)
            else:
                room, clutter = room - cells, clutter + cells

    def _clears(self, request: SlotRequest, idle: Slot, is_returning: bool = False) -> bool:
        """Whether the idle slot is emptied for it. A save would stall any running request.

        A much shorter first turn, such as an agent's request for a title, is not worth writing the
        long conversation out and reading it back.
        """
        is_aside = not is_returning and request.prompt.tokens < idle.tokens * _SIDE_REQUEST_SHARE
        may_clear = bool(self._pool) and self.persists and not self.running
        return may_clear and _is_long(request) and not is_aside

    def _is_worth_saving(self, slot: Slot, times: float = 1) -> bool:
        is_known = slot.can_be_saved and not self._has_unpinned()
        is_candidate = is_known and slot.is_unsaved and slot.tokens >= SHORT
        return self.persists and is_candidate and self.costs.saving_pays(slot.tokens, times)

    def _is_worth_waiting(self, slot: Slot) -> bool:
        """Whether a request should wait for the slot to be saved."""
        is_returning = slot.content and slot.content.is_returning
        return self._is_worth_saving(slot, 1 if is_returning else _ODDS_OF_NO_RETURN)

    def _note_purges(self, finished: Slot) -> None:
        """When the pool fills, the engine silently empties idle slots, the lowest first."""
        for slot in self._free() if self._pool else ():
            if slot is not finished and sum(each.tokens for each in self.slots) > self._pool:
                slot.hold(slot.scope, None)


def _continues(request: SlotRequest, slot: Slot) -> bool:
    is_own = slot.scope == request.scope and request.is_cached
    return is_own and slot.content is not None and request.prompt.continues(slot.content.trace)


def _is_long(request: SlotRequest) -> bool:
    return request.prompt.tokens >= SHORT


def _cells(request: SlotRequest) -> int:
    return request.prompt.tokens + _REPLY_ROOM


def _save(slot: Slot) -> Save:
    assert slot.content is not None and slot.scope is not None
    return Save(slot, slot.scope, slot.content)
