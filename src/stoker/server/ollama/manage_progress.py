"""Blocking work, such as a pull, as one of Ollama's streams of progress."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import AsyncGenerator, Callable

from aiohttp import web

from stoker.errors import StokerError, UnavailableError
from stoker.notes import OnProgress, Progress
from stoker.server.ollama.ndjson import stream_lines
from stoker.server.services import json_response

log = logging.getLogger("stoker")

Work = Callable[[OnProgress], object]
_Event = Progress | Exception | None

_SECONDS_BETWEEN_LINES = 0.06
_SECONDS_BETWEEN_CHECKS = 0.2
_SUCCESS = {"status": "success"}


class _AbandonedError(Exception):
    """Raised inside the work's next report, once nobody waits for it."""


async def report_work(request: web.Request, work: Work, *, stream: bool) -> web.StreamResponse:
    async with contextlib.aclosing(_reports(request, work)) as reports:
        if not stream:
            async for _ in reports:
                pass
            return json_response(_SUCCESS)
        async with stream_lines(request) as lines:
            async for progress in reports:
                await lines.send(_line(progress))
            await lines.send(_SUCCESS)
        return lines.response


def disk_failure(error: OSError) -> StokerError:
    """Only the log gets the path."""
    log.error("%s", error)
    return StokerError(
        f"The server cannot use its files: {error.strerror or error}. Its log says which."
    )


def _line(progress: Progress) -> dict[str, object]:
    amounts = {"digest": progress.digest, "total": progress.total, "completed": progress.completed}
    return {"status": progress.task, **{name: value for name, value in amounts.items() if value}}


async def _reports(request: web.Request, work: Work) -> AsyncGenerator[Progress]:
    worker = _Worker(work)
    # Not the loop's executor: hours of downloads would hold up its short jobs, and the exit.
    threading.Thread(target=worker.run, daemon=True).start()
    try:
        # At a shutdown, aiohttp fails the request's body a while before it cuts the connection.
        while not request.content.exception():
            try:
                async with asyncio.timeout(_SECONDS_BETWEEN_CHECKS):
                    event = await worker.events.get()
            except TimeoutError:
                continue
            if isinstance(event, Exception):
                raise event
            if event is None:
                return
            yield event
        raise UnavailableError("The server is stopping. Try again once it is back.")
    finally:
        worker.is_abandoned = True


class _Worker:
    """Its events are the work's reports, thinned, and then its failure or None."""

    def __init__(self, work: Work) -> None:
        self.events: asyncio.Queue[_Event] = asyncio.Queue()
        self.is_abandoned = False
        self._work = work
        self._loop = asyncio.get_running_loop()
        self._due: dict[str, float] = {}

    def run(self) -> None:
        try:
            self._work(self._report)
        except OSError as error:
            self._send(disk_failure(error))
        except Exception as error:
            self._send(error)
        else:
            self._send(None)

    def _report(self, progress: Progress) -> None:
        if self.is_abandoned:
            raise _AbandonedError
        now = time.monotonic()
        is_midway = progress.completed < (progress.total or 0)
        if not is_midway or now >= self._due.get(progress.task, now):
            self._due[progress.task] = now + _SECONDS_BETWEEN_LINES
            self._send(progress)

    def _send(self, event: _Event) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self.events.put_nowait, event)
