"""One request's hold on a loaded model, through which it calls the engine."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from stoker.engine.protocol import ADAPTERS, Chunk, Json, chunks_of_whole
from stoker.kvcache.allocator import SlotUse
from stoker.kvcache.callers import Caller
from stoker.kvcache.pool import Claim, Reservation
from stoker.launch.config import ModelConfig
from stoker.models.model import Model
from stoker.scheduler.instance import Instance
from stoker.scheduler.launch import LoadOptions, Window
from stoker.telemetry.requests import Meter, RequestRecord

if TYPE_CHECKING:
    import aiohttp

    from stoker.scheduler.runtime import Runtime


class Lease:
    """Keeps a model loaded for one request, with the slots and the context that it needs.

    `Runtime.acquire` makes one. To change its slots or its context, it takes a new ticket in the
    scheduler's queue and only then gives up the old one, so the model is never idle in between
    and a `keep_alive` of 0 unloads nothing. Any such change may bring another `instance`.
    """

    instance: Instance
    window: Window
    """The context that the request has on that instance."""

    def __init__(
        self,
        runtime: "Runtime",
        model: Model,
        options: LoadOptions,
        caller: Caller,
        record: RequestRecord,
    ) -> None:
        self.model = model
        self.caller = caller
        self.record = record
        self._wanted = runtime.request_for(model, options)
        self.config: ModelConfig = self._wanted.config
        self.slots = 0
        """How many the scheduler has granted. Each call of the engine chooses which it takes."""
        self._runtime = runtime
        self._options = options
        self._held = contextlib.ExitStack()

    async def acquire_slots(self, slots: int = 1) -> None:
        """Joins the back of the queue, giving up any slots that it holds."""
        await self.queue(slots, self.instance.launch.plan.context_per_request)

    async def release_slots(self) -> None:
        if self.slots:
            await self.acquire_slots(0)

    async def grow(self, tokens: int) -> None:
        """Reloads an automatic context to hold so many tokens, as far as `window.largest`."""
        await self.queue(self.slots, tokens)

    async def queue(self, slots: int, min_context: int | None = None) -> None:
        """Waits for an instance with so many slots free and at least so much context."""
        runtime, record, options, wanted = self._runtime, self.record, self._options, self._wanted
        if min_context is not None:
            wanted = runtime.request_for(self.model, replace(options, min_context=min_context))
        launch = await runtime.launch_for(wanted, self.caller, slots)
        previous, self._held, self.slots = self._held, contextlib.ExitStack(), 0
        with previous:
            answer = self._held.enter_context(runtime.ticket(launch, slots, options.keep_alive))
        with record.waiting(is_queued=not answer.done()):
            self.instance = await answer
        self.slots, self.window = slots, runtime.window(self._wanted, self.instance)
        self._held.enter_context(record.running(holds_slot=slots > 0))
        self._held.enter_context(runtime.using(self.instance, self.model))
        key = self.instance.launch.scales_key
        while (scales := runtime.scales.get(key)) not in (None, self.instance.scales):
            await self.call(ADAPTERS, scales)
            self.instance.scales = scales

    async def set_scales(self, scales: object) -> Any:
        """Sets the adapters' scales. The model's other engines take them before they next serve."""
        reply = await self.call(ADAPTERS, scales)
        if scales is not None:
            self._runtime.scales[self.instance.launch.scales_key] = self.instance.scales = scales
        return reply

    def close(self) -> None:
        self._held.close()

    @contextlib.asynccontextmanager
    async def open(self, path: str, body: object = None) -> AsyncIterator["aiohttp.ClientResponse"]:
        """Yields the successful reply to a GET, or to a POST of `body`. Leaving cancels it."""
        client = self.instance.client
        async with self._choose_slot(path, body) as slot, client.open(path, slot.body) as response:
            yield response

    async def call(self, path: str, body: object = None) -> Any:
        client = self.instance.client
        async with self._choose_slot(path, body) as slot:
            reply = await client.call(path, slot.body)
            slot.see(chunks_of_whole(reply))
            return reply

    async def stream(self, path: str, body: Json) -> AsyncGenerator[list[Chunk], None]:
        """Yields the chunks of a streamed reply, as many at a time as have arrived."""
        client = self.instance.client
        async with (
            self._choose_slot(path, body) as slot,
            contextlib.aclosing(client.stream(path, slot.body)) as batches,
        ):
            async for chunks in batches:
                slot.see(chunks)
                yield chunks

    def meter(self, body: Json) -> Meter:
        """Returns what counts the reply to `body`, for this request and for its model."""
        return Meter(body, self.record, self.instance.timings.record)

    def reserve(
        self, claim: Claim, count_prompt: Callable[[], Awaitable[int]]
    ) -> AbstractContextManager[Reservation]:
        """Reserves room in the KV cache. Only for an instance with a `shared_context`."""
        assert self.instance.shared_context is not None
        return self.instance.shared_context.reserve(claim, count_prompt, self.record)

    def _choose_slot(self, path: str, body: object) -> AbstractAsyncContextManager[SlotUse]:
        if (allocator := self.instance.allocator) is None:
            return contextlib.nullcontext(SlotUse(body))
        return allocator.use(path, body, self.caller, self.record)
