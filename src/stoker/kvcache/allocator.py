"""Gives each request a slot of one engine, by carrying out what its `SlotTable` decides."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

from stoker.engine.client import EngineLostError, EngineRefusalError
from stoker.engine.protocol import (
    ADAPTERS,
    GENERATING_ROUTES,
    TRANSCRIPTION,
    UNPINNED_ROUTES,
    Chunk,
    Json,
    slots_needed,
    split_prompts,
)
from stoker.errors import StokerError
from stoker.files import identity_of
from stoker.kvcache.callers import LOCAL, Caller
from stoker.kvcache.prompts import PromptDigest
from stoker.kvcache.slots import (
    Admission,
    Costs,
    Erase,
    Restore,
    Save,
    Slot,
    SlotRequest,
    SlotTable,
    Step,
)
from stoker.kvcache.snapshots import Snapshot
from stoker.kvcache.transfers import EngineCall, Transfers
from stoker.launch.plan import LaunchPlan
from stoker.telemetry.requests import RequestRecord
from stoker.units import MIB

Result = TypeVar("Result")

_IDLE_SECONDS = 2
_IDLE_BYTES_PER_SECOND = 16 * MIB
_LAST_SAVES_SECONDS = 5


@dataclass(frozen=True)
class SlotUse:
    """One call's use of a slot."""

    body: object
    """What to send: the request's body, with the slot chosen."""
    see: Callable[[list[Chunk]], None] = lambda chunks: None
    """Must be given the reply's chunks before the client is."""


class SlotAllocator:
    """Readies slots for requests in their order of arrival, and saves them when nothing runs."""

    def __init__(
        self,
        plan: LaunchPlan,
        call: EngineCall,
        costs: Costs,
        transfers: Transfers | None,
        separates: bool,
        isolates: bool,
    ) -> None:
        """`separates` gives each key its own scope; `isolates` says that several are in use."""
        pool = plan.padded_context if plan.is_unified and plan.slots > 1 else 0
        self.transfers = transfers
        self._table = SlotTable(plan.slots, plan.context_per_request, pool, costs, isolates)
        self._call = call
        self._separates = separates
        self._has_adapters = plan.config.has_adapters
        self._scales: object = None
        self._loop = asyncio.get_running_loop()
        self._admitting = asyncio.Lock()
        """Held from a decision until its steps are done, so requests enter in order."""
        self._vacancy = asyncio.Event()
        self._idle: asyncio.TimerHandle | None = None
        self._rested_at = 0.0
        self._forgotten: set[Admission] = set()
        """These requests still run, and their slots are emptied when they end."""
        self._tasks: set[asyncio.Task[Any]] = set()
        self._checking = self._loop.create_task(transfers.check_ahead()) if transfers else None

    def use(
        self, path: str, body: object, caller: Caller, record: RequestRecord
    ) -> AbstractAsyncContextManager[SlotUse]:
        """Holds a slot, made ready for the request, until the block ends."""
        if path == ADAPTERS and body is not None:
            return self._rescaling(body)
        if path in UNPINNED_ROUTES or (path in GENERATING_ROUTES and isinstance(body, dict)):
            return self._occupy(path, body, caller, record)
        return contextlib.nullcontext(SlotUse(body))

    def forget(self, owner: str, conversation: str) -> None:
        """Empties that conversation's slots, ahead of any request that arrives later."""

        def is_meant(caller: Caller) -> bool:
            return (caller.owner, caller.conversation) == (owner, conversation)

        async def erase() -> None:
            async with self._admitting:
                self._forgotten |= {a for a in self._table.running if is_meant(a.request.caller)}
                for slot in self._table.slots:
                    if slot.content and is_meant(slot.content.caller) and not slot.is_busy:
                        await self._do(Erase(slot))

        self._spawn(erase())

    async def save_all(self) -> None:
        """Saves what it can in a few seconds, before the engine is stopped."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_SAVES_SECONDS), self._admitting:
                for step in self._table.saves():
                    await self._do(step)

    def close(self) -> None:
        """Ends all saving. Requests that still hold a slot fail as the engine goes."""
        self._table.persists = False
        for work in (self._idle, self._checking):
            if work:
                work.cancel()

    def _request(self, body: Json, caller: Caller, generates: bool) -> SlotRequest:
        return SlotRequest(
            PromptDigest(split_prompts(body)[0]),
            self._scope(body, caller),
            caller,
            is_cached=generates and body.get("cache_prompt") is not False,
            is_unpinned=not generates or slots_needed(body) > 1,
        )

    def _scope(self, body: Json, caller: Caller) -> str:
        owner = caller.owner if self._separates else LOCAL
        scales = (body.get("lora"), self._scales)
        if not self._has_adapters or scales == (None, None):
            return owner
        return f"{owner} {identity_of(map(str, scales))[:16]}"

    @contextlib.asynccontextmanager
    async def _occupy(
        self, path: str, body: Any, caller: Caller, record: RequestRecord
    ) -> AsyncIterator[SlotUse]:
        """Takes a slot, pins the body to it, and tells the table what the reply left there.

        The slot is given back at the last chunk, or else on the way out. A refused request leaves
        no tokens; an abandoned one is assumed to have left its prompt.
        """
        generates = path in GENERATING_ROUTES
        table, sent, outcome = self._table, dict(body) if generates else {}, _Outcome()
        admission, restored = await self._enter(sent, caller, generates)
        request = admission.request
        if restored:
            record.restored(restored.tokens)
        sent["id_slot"] = admission.slot.number if len(split_prompts(sent)) == 1 else -1
        if not table.may_reuse(admission):
            sent["cache_prompt"] = False
        # A restore is judged only if the request was sure to get the slot and allowed to reuse it.
        could_reuse = sent.get("cache_prompt") is not False and not request.is_unpinned

        def leave(tokens: int) -> None:
            if admission in table.running:
                self._learn(outcome.timings, request, restored if could_reuse else None)
                self._leave(admission, outcome.reply, outcome.tokens or tokens)

        def see(chunks: list[Chunk]) -> None:
            outcome.add(chunks)
            # Before the client has the chunk, or its next turn could find the slot busy.
            if outcome.is_final and not request.is_unpinned:
                leave(0)

        try:
            # A form cannot say `cache_prompt: false`, and its reply has `cached_tokens`.
            for slot in table.foreign(admission) if path == TRANSCRIPTION else ():
                await self._overwrite(slot, {})
                table.done(Erase(slot))
            yield SlotUse(sent, see) if generates else SlotUse(body)
        except StokerError as error:
            leave(0)
            is_suspect = isinstance(error, EngineLostError) and outcome.reply is None
            if is_suspect and restored and self.transfers:
                await self.transfers.quarantine(restored)
            raise
        finally:
            leave(request.prompt.tokens or 1)

    async def _enter(
        self, body: Json, caller: Caller, generates: bool
    ) -> tuple[Admission, Snapshot | None]:
        """Returns the admission once its steps are done, and the snapshot that was restored."""
        if self._checking:
            self._checking.cancel()
        await self._admitting.acquire()
        try:
            # The request is read only now, since the scales may have changed while it waited.
            admission = await self._admit(self._request(body, caller, generates))
        except BaseException:
            self._admitting.release()
            raise
        if not admission.steps:
            self._admitting.release()
            return admission, None
        # The engine goes on with a step whoever leaves, so the slot is held until it is done.
        work = self._spawn(self._prepare(admission, body))
        try:
            return admission, await asyncio.shield(work)
        except BaseException:
            work.add_done_callback(lambda _: self._leave(admission, None, 0))
            raise

    async def _admit(self, request: SlotRequest) -> Admission:
        while True:
            snapshots = await self.transfers.snapshots_for(request.prompt) if self.transfers else []
            self._table.persists = bool(self.transfers and self.transfers.are_useful)
            if admission := self._table.admit(request, snapshots):
                return admission
            self._vacancy.clear()
            await self._vacancy.wait()

    async def _prepare(self, admission: Admission, body: Json) -> Snapshot | None:
        """Does the steps, and lets the next request in. A slot whose save failed is not erased."""
        restored, unsaved = None, set[Slot]()
        try:
            for step in admission.steps:
                if isinstance(step, Erase) and step.slot in unsaved:
                    continue
                if isinstance(step, Restore) and self._has_adapters:
                    await self._prime(step, body)
                if not await self._do(step):
                    unsaved.add(step.slot)
                elif isinstance(step, Restore):
                    restored = step.snapshot
        finally:
            self._admitting.release()
        return restored

    async def _prime(self, step: Restore, body: Json) -> None:
        """Gives the slot the request's adapters first: it drops its tokens when they change."""
        with contextlib.suppress(StokerError):
            await self._overwrite(step.slot, {k: body[k] for k in body.keys() & {"lora"}})

    async def _overwrite(self, slot: Slot, fields: Json) -> None:
        """Fills the slot with one token. Unlike erasing, that needs no folder for snapshots."""
        task = {"prompt": [0], "n_predict": 0, "id_slot": slot.number, "cache_prompt": False}
        await self._call("/completion", task | fields)

    async def _do(self, step: Step) -> bool:
        match step:
            case _ if self.transfers is None:
                is_done = False
            case Save():
                is_done = await self.transfers.save(step)
            case Erase(slot):
                is_done = await self.transfers.erase(slot)
            case Restore():
                is_done = await self.transfers.restore(step, self._table.is_sure_of_room(step))
        (self._table.done if is_done else self._table.failed)(step)
        return is_done

    def _learn(self, timings: Json, request: SlotRequest, restored: Snapshot | None) -> None:
        self._table.costs.computed(timings.get("prompt_n", 0), timings.get("prompt_ms", 0) / 1000)
        if restored and self.transfers and "cache_n" in timings:
            self.transfers.judge(restored, request.prompt, timings["cache_n"])

    def _leave(self, admission: Admission, reply: str | None, tokens: int) -> None:
        self._table.finish(admission, reply, tokens)
        if admission in self._forgotten:
            self._forgotten.remove(admission)
            self.forget(admission.request.caller.owner, admission.request.caller.conversation)
        self._vacancy.set()
        self._schedule_idle_save()

    def _schedule_idle_save(self) -> None:
        if self._idle:
            self._idle.cancel()
        if self.transfers and not self._table.running and self._table.saves():
            due = max(self._loop.time() + _IDLE_SECONDS, self._rested_at)
            self._idle = self._loop.call_at(due, lambda: self._spawn(self._save_while_idle()))

    async def _save_while_idle(self) -> None:
        """Saves one slot. Each save writes all of it, so a rest follows, to spare the disk."""
        async with self._admitting:
            began, written = self._loop.time(), 0
            for step in self._table.saves()[:1] if not self._table.running else ():
                await self._do(step)
                written = self._table.costs.size(step.content.tokens)
        self._rested_at = max(self._rested_at, began + written / _IDLE_BYTES_PER_SECOND)
        self._schedule_idle_save()

    @contextlib.asynccontextmanager
    async def _rescaling(self, scales: object) -> AsyncIterator[SlotUse]:
        """Changes adapters' scales between requests, so each is filed under those it ran with."""
        async with self._admitting:
            while self._has_adapters and self._table.running:
                self._vacancy.clear()
                await self._vacancy.wait()
            # If its client leaves, the scales are unknown, and match nothing made under others.
            before, self._scales = self._scales, secrets.token_hex()
            try:
                yield SlotUse(scales)
            except EngineRefusalError:
                self._scales = before
                raise
            self._scales = scales

    def _spawn(self, work: Coroutine[None, None, Result]) -> asyncio.Task[Result]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


class _Outcome:
    """What a reply says of the slot that generated it."""

    def __init__(self) -> None:
        self.timings: Json = {}
        self.is_final = False
        self._has_prefilled = False
        self._texts: list[str] = []

    @property
    def reply(self) -> str | None:
        """None until the engine has shown that the slot holds the prompt."""
        return "".join(self._texts) if self._has_prefilled else None

    @property
    def tokens(self) -> int:
        return sum(self.timings.get(name, 0) for name in ("cache_n", "prompt_n", "predicted_n"))

    def add(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self._has_prefilled |= bool(chunk.text) or _shows_prompt(chunk.raw)
            self._texts.append(chunk.text)
            self.timings = chunk.raw.get("timings") or self.timings
            self.is_final = "timings" in chunk.raw and chunk.is_last


def _shows_prompt(chunk: Json) -> bool:
    """Says whether the prompt had tokens. An empty one leaves the slot as it was."""
    is_chat = str(chunk.get("object")).startswith("chat.")
    tokens = chunk.get("tokens_evaluated") or (chunk.get("usage") or {}).get("prompt_tokens")
    return is_chat or bool(tokens)
