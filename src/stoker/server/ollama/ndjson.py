"""Ollama's streams, of one JSON object to a line, and how blocking work reports through one."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import AsyncGenerator, Callable

import msgspec
from aiohttp import web

from stoker.errors import StokerError, UnavailableError
from stoker.notes import OnProgress, Progress
from stoker.server.errors import failure_in_stream
from stoker.server.services import json_response

log = logging.getLogger("stoker")

CONTENT_TYPE = "application/x-ndjson"
_SECONDS_BETWEEN_LINES = 0.06
_SECONDS_BETWEEN_CHECKS = 0.2
_SUCCESS = {"status": "success"}

Work = Callable[[OnProgress], object]


def line(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"


async def report_work(request: web.Request, work: Work, *, stream: bool) -> web.StreamResponse:
    """Runs blocking work, such as a pull, and answers with Ollama's stream of progress.

    A failure before the first line is a plain HTTP error, and one after it is the last line.
    """
    response = web.StreamResponse(headers={"Content-Type": CONTENT_TYPE})

    async def send(required: dict[str, str], **optional: object) -> None:
        await response.prepare(request)
        await response.write(line(required | {k: v for k, v in optional.items() if v}))

    try:
        async with contextlib.aclosing(_reports(request, work)) as reports:
            async for at in reports:
                if stream:
                    status = {"status": at.task}
                    await send(status, digest=at.digest, total=at.total, completed=at.completed)
        if not stream:
            return json_response(_SUCCESS)
        await send(_SUCCESS)
    except Exception as error:
        failure = failure_in_stream(request, response, error)
        # Where clients match Ollama's words, the explanation is a note on the error.
        await send({"error": str(failure)}, advice=" ".join(getattr(failure, "__notes__", ())))
    return response


def disk_failure(error: OSError) -> StokerError:
    """Logs the error, and returns one for the caller that does not show the path."""
    log.error("%s", error)
    return StokerError(
        f"The server cannot use its files: {error.strerror or error}. Its log says which."
    )


class _AbandonedError(Exception):
    """Stops the work at its next progress report, once nobody waits for it."""


async def _reports(request: web.Request, work: Work) -> AsyncGenerator[Progress]:
    """Runs the work in a thread, and yields its progress, thinned, until it ends or fails."""
    loop, events = asyncio.get_running_loop(), asyncio.Queue[Progress | Exception | None]()
    is_abandoned, due = False, dict[str, float]()

    def put(event: Progress | Exception | None) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(events.put_nowait, event)

    def report(progress: Progress) -> None:
        if is_abandoned:
            raise _AbandonedError
        now, is_midway = time.monotonic(), progress.completed < (progress.total or 0)
        if not is_midway or now >= due.get(progress.task, now):
            due[progress.task] = now + _SECONDS_BETWEEN_LINES
            put(progress)

    def run() -> None:
        try:
            work(report)
            put(None)
        except Exception as error:
            put(disk_failure(error) if isinstance(error, OSError) else error)

    # In the loop's executor, hours of downloads would hold up its short jobs, and the exit.
    threading.Thread(target=run, daemon=True).start()
    try:
        # At a shutdown, aiohttp fails the request's body a while before it cuts the connection.
        while not request.content.exception():
            try:
                async with asyncio.timeout(_SECONDS_BETWEEN_CHECKS):
                    event = await events.get()
            except TimeoutError:
                continue
            if isinstance(event, Exception):
                raise event
            if event is None:
                return
            yield event
        raise UnavailableError("The server is stopping. Try again once it is back.")
    finally:
        is_abandoned = True
