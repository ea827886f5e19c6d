"""HTTP calls to a running engine, with its failures turned into stoker's errors."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator
from typing import TYPE_CHECKING, Any

import msgspec

from stoker.engine.process import EngineProcess
from stoker.engine.protocol import Chunk, Json
from stoker.errors import EngineError, StokerError, UnavailableError

# aiohttp takes 0.2 s to import, which is better spent once the engine is loading.
if TYPE_CHECKING:
    import aiohttp

_JSON_HEADERS = {"Content-Type": "application/json"}
_EXIT_NOTICE_SECONDS = 1
# How the engine reports an error in a Jinja template, with a trace of no use to the caller.
_TEMPLATE_TRACE = re.compile(
    r"(?:While executing \w+ at line .*?\nError: |Error executing \w+ at position \d+: "
    r"|(?=Jinja Exception: ))(?P<raised>Jinja Exception: )?(?P<reason>.*)",
    re.DOTALL,
)
# After this the engine stays up, and fails every request. Under CUDA it aborts instead.
_DEVICE_LOST = re.compile(r"(\w*decode\(\) failed: )?vk::[\w:]+: ErrorDeviceLost")


class EngineLostError(EngineError):
    """The engine died during a request. The next request gets a new one."""


class EngineRefusalError(StokerError):
    """The engine answered with an error; `details` holds its other fields."""

    def __init__(self, reported: object, status: int = 500) -> None:
        self.details: Json = dict(reported) if isinstance(reported, dict) else {"message": reported}
        message = str(self.details.pop("message", "The engine gave no reason."))
        if trace := _TEMPLATE_TRACE.search(message):
            verb = "refuses" if trace["raised"] else "cannot render"
            message = f"The model's chat template {verb} this chat: {trace['reason'].strip()}"
            self.details = {"code": 400}
        super().__init__(message)
        code = self.details.pop("code", status)
        self.status = code if isinstance(code, int) and 400 <= code < 600 else status


class EngineClient:
    """Sends what it is given. A request that takes a slot reaches it through a `Lease`."""

    def __init__(self, process: EngineProcess) -> None:
        self._process = process

    @contextlib.asynccontextmanager
    async def open(self, path: str, body: object = None) -> AsyncIterator["aiohttp.ClientResponse"]:
        """Yields the successful reply to a GET, or to a POST of `body`. Leaving cancels it."""
        import aiohttp

        process = self._process
        # A lease outlasts its engine, whose session is then closed.
        if process.has_exited or process.was_stopped:
            raise await self._lost()
        is_form = isinstance(body, aiohttp.FormData)
        try:
            with process.watchdog.expecting():
                async with process.session.request(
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
        except EngineRefusalError as error:
            if not _DEVICE_LOST.fullmatch(str(error)):
                raise
            process.kill_as_broken("lost its GPU (ErrorDeviceLost)")
            raise await self._lost() from error

    async def call(self, path: str, body: object = None) -> Any:
        async with self.open(path, body) as response:
            reply = await response.read()
        if not reply:
            raise await self._lost()
        return msgspec.json.decode(reply)

    async def stream(self, path: str, body: object) -> AsyncGenerator[list[Chunk], None]:
        """Yields the chunks of a streamed reply, as many at a time as have arrived."""
        is_complete, partial = False, b""
        async with self.open(path, body) as response:
            async for data in response.content.iter_any():
                *lines, partial = (partial + data).split(b"\n")
                payloads = [line[5:].strip() for line in lines if line.startswith(b"data:")]
                events = [msgspec.json.decode(p) for p in payloads if p not in (b"[DONE]", b"null")]
                failure = events.pop() if events and "error" in events[-1] else None
                chunks = [Chunk.of(event) for event in events]
                is_complete |= b"[DONE]" in payloads or any(map(_ends_native_reply, chunks))
                if chunks:
                    self._process.watchdog.see_tokens()
                    yield chunks
                if failure:
                    raise EngineRefusalError(failure["error"])
        if not is_complete:
            raise await self._lost()

    async def _lost(self) -> StokerError:
        """Returns the error for a broken connection, once it is known whether the engine died."""
        process = self._process
        if process.was_stopped:
            return UnavailableError("The server is shutting down. Try again shortly.")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.wait_for_exit(), _EXIT_NOTICE_SECONDS)
        if process.has_exited:
            return EngineLostError(f"The reply was cut off; try again. {process.describe_exit()}")
        log = process.log.path
        return EngineError(f"The engine closed the connection; try again. Its log is {log}")


def _ends_native_reply(chunk: Chunk) -> bool:
    """The native routes send no `[DONE]`."""
    return chunk.is_last and "choices" not in chunk.raw


def _refusal(body: bytes, status: int) -> EngineRefusalError:
    try:
        return EngineRefusalError(msgspec.json.decode(body, type=Json)["error"], status)
    except (msgspec.DecodeError, KeyError):
        return EngineRefusalError(body[:500].decode(errors="replace") or f"HTTP {status}", status)
