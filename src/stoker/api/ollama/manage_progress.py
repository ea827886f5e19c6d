"""Blocking work, such as a pull, as one of Ollama's streams of progress."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncGenerator, Callable

from aiohttp import web

from stoker.api.ollama.ndjson import stream_lines
from stoker.api.services import json_response
from stoker.errors import StokerError
from stoker.facts.reports import OnProgress, Progress

Work = Callable[[OnProgress], object]

_SECONDS_BETWEEN_LINES = 0.06
_SUCCESS = "success"


class _AbandonedError(Exception):
    """Raised inside the work's next report, once nobody waits for it."""


async def report_work(request: web.Request, work: Work, *, stream: bool) -> web.StreamResponse:
    async with contextlib.aclosing(_reports(work)) as reports:
        if not stream:
            async for _ in reports:
                pass
            return json_response({"status": _SUCCESS})
        async with stream_lines(request) as lines:
            async for progress in reports:
                await lines.send(_line(progress))
            await lines.send({"status": _SUCCESS})
        return lines.response


def _line(progress: Progress) -> dict[str, object]:
    amounts = {"digest": progress.digest, "total": progress.total, "completed": progress.completed}
    return {"status": progress.task, **{name: value for name, value in amounts.items() if value}}


async def _reports(work: Work) -> AsyncGenerator[Progress]:
    loop = asyncio.get_running_loop()
    events: asyncio.Queue[Progress | Exception | None] = asyncio.Queue()
    abandoned = threading.Event()
    due: dict[str, float] = {}

    def send(event: Progress | Exception | None) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(events.put_nowait, event)

    def on_progress(progress: Progress) -> None:
        if abandoned.is_set():
            raise _AbandonedError
        now = time.monotonic()
        is_midway = progress.completed < (progress.total or 0)
        if progress.task != _SUCCESS and not (is_midway and now < due.get(progress.task, now)):
            due[progress.task] = now + _SECONDS_BETWEEN_LINES
            send(progress)

    def run() -> None:
        try:
            work(on_progress)
        except OSError as error:
            send(StokerError(f"The server cannot use its files: {error.strerror or error}."))
        except Exception as error:
            send(error)
        else:
            send(None)

    # Not the loop's executor: hours of downloads would hold up its short jobs, and the exit.
    threading.Thread(target=run, daemon=True).start()
    try:
        while event := await events.get():
            if isinstance(event, Exception):
                raise event
            yield event
    finally:
        abandoned.set()
