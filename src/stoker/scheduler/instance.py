"""A loaded model: its engine, and what that engine reported of it.

How long a working engine may take over one batch, during which it shows no progress.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from stoker.engine.log import read_placement
from stoker.engine.process import EngineProcess, Stream
from stoker.errors import EngineError, StokerError, UnavailableError
from stoker.kvcache.callers import SlotLease
from stoker.kvcache.pool import SharedContext
from stoker.launch.plan import LaunchPlan
from stoker.launch.speculation import longest_draft
from stoker.scheduler.launch import Launch
from stoker.telemetry.timings import Speed, TrafficRecorder
from stoker.templates.choice import plain_error

if TYPE_CHECKING:
    import aiohttp

    from stoker.doctor.watch import Watch
    from stoker.kvcache.conversations import Conversations

Json = dict[str, Any]

CHAT = "/v1/chat/completions"
_JSON_HEADERS = {"Content-Type": "application/json"}
_EXIT_NOTICE_SECONDS = 1
_MESSAGE_NAME = re.compile(r"""(message|msg)(\.name|(\[|\.get\()["']name)""")
_THINKING = re.compile("think|reasoning", re.IGNORECASE)


class EngineLostError(EngineError):
    """The engine died during a request. The next request gets a new one."""


class EngineRefusalError(StokerError):
    """The engine answered with an error; `details` holds its other fields."""

    def __init__(self, reported: object, status: int = 500) -> None:
        self.details: Json = dict(reported) if isinstance(reported, dict) else {"message": reported}
        message = str(self.details.pop("message", "The engine gave no reason."))
        if plain := plain_error(message):
            message, self.details = plain, {"code": 400}
        super().__init__(message)
        code = self.details.pop("code", status)
        self.status = code if isinstance(code, int) and 400 <= code < 600 else status


@dataclass(frozen=True)
class Abilities:
    context: int
    """Tokens that one request may use."""
    slots: int
    describes_tools: bool
    renders_tool_calls: bool
    renders_names: bool
    thinks: bool
    media: frozenset[str]
    """Of `vision`, `audio` and `video`."""

    @classmethod
    def from_props(cls, props: Json) -> "Abilities":
        template = props.get("chat_template", "") + props.get("chat_template_tool_use", "")
        # Older engines report no capabilities, and none covers the separate template for tools.
        caps = {} if "chat_template_tool_use" in props else props.get("chat_template_caps", {})
        return cls(
            context=props["default_generation_settings"]["n_ctx"],
            slots=props["total_slots"],
            describes_tools=caps.get("supports_tools", "tools" in template),
            renders_tool_calls=caps.get("supports_tool_calls", "tool_calls" in template),
            renders_names=bool(_MESSAGE_NAME.search(template)),
            thinks=bool(_THINKING.search(template)),
            media=frozenset(name for name, on in props.get("modalities", {}).items() if on),
        )


class Instance:
    abilities: Abilities
    description: Json
    """The engine's own entry for the model in /v1/models."""
    added_bos: str
    """The text of the token that the engine puts before every prompt, if there is one."""
    media_marker: str

    def __init__(
        self, launch: Launch, process: EngineProcess, traffic: TrafficRecorder, watch: "Watch"
    ) -> None:
        self.launch = launch
        self.watch = watch
        self.process = process
        self.shared_context: SharedContext | None = None
        """Set when its slots draw on one cache."""
        self.conversations: Conversations | None = None
        """Set when stoker, not the engine, chooses the slots."""
        self.speed = Speed()
        self.traffic = traffic
        self.placement = read_placement("")

    @property
    def cuda_bytes(self) -> int:
        return sum(size for name, size in self.placement.buffers.items() if name.startswith("CUDA"))

    async def wait_until_ready(self, stall_seconds: float) -> None:
        await self.process.wait_until_ready(stall_seconds)
        props = await self.call("/props")
        self.abilities = Abilities.from_props(props)
        self.added_bos = props.get("bos_token", "") if await self.count_tokens("") else ""
        self.media_marker = props.get("media_marker", "<__media__>")
        self.description = (await self.call("/v1/models"))["data"][0]
        self.placement = read_placement(self.process.log.startup())
        if self.launch.plan.is_unified and self.abilities.slots > 1:
            pool = max(self.launch.plan.context, self.abilities.context)
            drafted = longest_draft(self.launch.plan.config)
            self.shared_context = SharedContext(pool, drafted)

    @contextlib.asynccontextmanager
    async def open(self, path: str, body: object = None) -> AsyncIterator["aiohttp.ClientResponse"]:
        """A successful reply to a GET, or to a POST of `body`. Leaving stops the generation."""
        async with self._visit(path, body) as visit, self._request(path, visit.body) as response:
            yield response

    def _visit(self, path: str, body: object) -> AbstractAsyncContextManager[SlotLease]:
        if self.conversations is None:
            return contextlib.nullcontext(SlotLease(body))
        return self.conversations.visit(path, body)

    @contextlib.asynccontextmanager
    async def _request(self, path: str, body: object) -> AsyncIterator["aiohttp.ClientResponse"]:
        import aiohttp  # Not at the top: see engine.process.

        # A lease outlasts its engine, whose session is then closed.
        if self.process.has_exited or self.process.was_stopped:
            raise await self._lost()
        is_form = isinstance(body, aiohttp.FormData)
        try:
            with self.process.watchdog.expecting():
                async with self.process.session.request(
                    "GET" if body is None else "POST",
                    path,
                    data=body if is_form or body is None else msgspec.json.encode(body),
                    headers=None if is_form else _JSON_HEADERS,
                ) as response:
                    if response.status != 200:
                        raise _refusal(await response.read(), response.status)
                    yield response
        except aiohttp.ClientError as error:
            raise await self._lost() from error

    async def call(self, path: str, body: object = None) -> Any:
        async with self._visit(path, body) as visit:
            reply = await self.call_directly(path, visit.body)
            visit.see([reply])
            return reply

    async def call_directly(self, path: str, body: object) -> Any:
        """For whoever holds the slot already."""
        async with self._request(path, body) as response:
            reply = await response.read()
        if not reply:
            raise await self._lost()
        return msgspec.json.decode(reply)

    async def stream(self, path: str, body: Json) -> AsyncGenerator[list[Json], None]:
        """The events of a streamed reply, as many at a time as have arrived."""
        async with (
            self._visit(path, body) as visit,
            contextlib.aclosing(self._events(path, visit.body)) as batches,
        ):
            async for events in batches:
                visit.see(events)
                yield events

    async def _events(self, path: str, body: object) -> AsyncGenerator[list[Json], None]:
        is_complete, partial = False, b""
        async with self._streamed(path, body) as stream:
            async for data in stream:
                *lines, partial = (partial + data).split(b"\n")
                payloads = [line[5:].strip() for line in lines if line.startswith(b"data:")]
                events = [msgspec.json.decode(p) for p in payloads if p not in (b"[DONE]", b"null")]
                if events and "error" in events[-1]:
                    if events[:-1]:
                        yield events[:-1]
                    raise EngineRefusalError(events[-1]["error"])
                is_complete |= b"[DONE]" in payloads or any(map(_is_native_ending, events))
                if events:
                    self.process.watchdog.see_tokens()
                    yield events
        if not is_complete:
            raise await self._lost()

    @contextlib.asynccontextmanager
    async def _streamed(self, path: str, body: object) -> AsyncIterator[Stream]:
        try:
            with self.process.watchdog.expecting(), self.process.stream() as stream:
                if (status := await stream.post(path, msgspec.json.encode(body))) != 200:
                    raise _refusal(b"".join([part async for part in stream]), status)
                yield stream
        except OSError as error:
            raise await self._lost() from error

    async def count_tokens(self, text: str | list[str | int]) -> int:
        return len((await self.call("/tokenize", {"content": text, "add_special": True}))["tokens"])

    async def tokenize(self, text: str | list[str | int], *, obeys: bool = True) -> list[int]:
        """Without the tokens that the engine adds. Unless it `obeys`, control tokens are text."""
        asked = {"content": text, "parse_special": obeys}
        return list((await self.call("/tokenize", asked))["tokens"])

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return str((await self.call("/detokenize", {"tokens": tokens}))["content"])

    async def count_chat_tokens(self, body: Json) -> int:
        try:
            return int((await self.call(f"{CHAT}/input_tokens", body))["input_tokens"])
        except EngineRefusalError as error:
            if error.status != 404:
                raise
        # Older engines lack that route; this way counts an image as its marker alone.
        return await self.count_tokens((await self.call("/apply-template", body))["prompt"])

    async def _lost(self) -> StokerError:
        if self.process.was_stopped:
            return UnavailableError("The server is shutting down. Try again shortly.")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.process.wait_for_exit(), _EXIT_NOTICE_SECONDS)
        if self.process.has_exited:
            return EngineLostError(
                f"The reply was cut off; try again. {self.process.describe_exit()}"
            )
        log = self.process.log.path
        return EngineError(f"The engine closed the connection; try again. Its log is {log}")


def _is_native_ending(event: Json) -> bool:
    """`response_fields` may have removed `stop` from the last event, but from no other."""
    return "choices" not in event and event.get("stop") is not False


def _refusal(body: bytes, status: int) -> EngineRefusalError:
    try:
        return EngineRefusalError(msgspec.json.decode(body, type=Json)["error"], status)
    except (msgspec.DecodeError, KeyError):
        return EngineRefusalError(body[:500].decode(errors="replace") or f"HTTP {status}", status)


# One core without SIMD does about this many operations a second.
_SLOWEST_FLOPS = 1e9
# Throttling, other programs, and threads that wait for each other can all slow a machine.
_WORST_SLOWDOWN = 50


def longest_batch(planned: LaunchPlan, prefill_rate: float | None) -> float:
    """In seconds, for a full batch at the end of a full context. It errs far on the long side."""
    facts = planned.facts
    layers, width = (facts.hparams.get(name, 0) for name in ("block_count", "embedding_length"))
    attention = layers * width if isinstance(layers, int) and isinstance(width, int) else 0
    token_flops = 2 * facts.parameters + 4 * attention * planned.context
    tokens = min(planned.config.batch, planned.context)
    seen_flops = 2 * facts.parameters * (prefill_rate or 0)
    return tokens * token_flops / max(_SLOWEST_FLOPS, seen_flops / _WORST_SLOWDOWN)
