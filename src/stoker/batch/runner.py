"""Sends a batch's requests so that every slot is busy, and little is prefilled twice.

A slot reuses only its own last prompt. So the requests are sorted by prompt and divided into one
lane for each slot, and a lane's requests go one after the other: each finds its neighbour's slot
free. A prefix that spans lanes is prefilled first, and reaches the other slots as a snapshot.
"""

import asyncio
import itertools
import operator
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from stoker.batch.files import CHAT, BatchFiles, Failure, Job, Response
from stoker.client.model import ModelClient
from stoker.client.wire import ContextFullError, ServerError, reported_losses
from stoker.errors import StokerError
from stoker.notes import Note, OnProgress, Progress

_BLOCKS_WORTH_RESTORING = 8
"""About 128 tokens."""
_ONLY_PREFILL = {"n": 1, "max_completion_tokens": 1}
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_BUSY_SECONDS = 300
_FATAL = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND, *_BUSY)
"""These are no fault of one request, and would fail the rest too."""


class BatchRunner:
    """Answers the jobs of `files`, and writes each result there."""

    def __init__(
        self,
        model: ModelClient,
        files: BatchFiles,
        on_progress: OnProgress,
        on_note: Callable[[Note], None],
    ) -> None:
        self._model = model
        self._files = files
        self._on_progress = on_progress
        self._on_note = on_note
        self._total = files.failed + len(files.jobs)
        self._told = set[Note]()

    async def run(self) -> None:
        slots = await self._model.slots()
        jobs = sorted(self._files.jobs, key=lambda job: (job.url, job.prompt))
        # Embeddings reuse nothing and are quick, so one more waits for each slot.
        lanes = _divide(jobs, slots if any(job.url == CHAT for job in jobs) else 2 * slots)
        self._tell(await self._model.client.notes(self._model.name))
        self._report()
        for job in _prefix_holders(lanes):
            with suppress(ServerError):  # The job's own turn reports what is wrong with it.
                await self._post(job, self._files.body(job) | _ONLY_PREFILL)
        # The rest would crowd users' conversations off the disk. The server saves a slot's prompt
        # before a request that forbids saving takes it.
        self._model.client.forbid_saving()
        workers = [asyncio.create_task(self._work(lane, lanes)) for lane in lanes]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)

    async def _work(self, lane: deque[Job], lanes: Sequence[deque[Job]]) -> None:
        """Runs a lane, and then takes over the second half of the longest one."""
        while longest := max(lanes, key=len):
            if not lane:
                lane.extendleft(longest.pop() for _ in range((len(longest) + 1) // 2))
            await self._answer(lane.popleft())
            self._report()

    async def _answer(self, job: Job) -> None:
        try:
            body, headers = await self._post(job, self._files.body(job))
        except ServerError as error:
            if error.status is None or error.status in _FATAL:
                cause = str(error).rstrip(".")
                raise StokerError(f"{cause}. The same command goes on from here.") from error
            failure = Failure(_code_of(error), str(error))
            self._files.finish(job, Response(error.status, "", {"error": failure}), failure)
        else:
            self._files.finish(job, Response(200, headers.get("X-Request-Id", ""), body))
            self._tell(reported_losses(headers))

    async def _post(self, job: Job, body: dict[str, Any]) -> tuple[object, Mapping[str, str]]:
        """Returns the reply and its headers. While the server is busy, it tries every second."""
        body, headers = body | {"model": self._model.name}, list[Mapping[str, str]]()
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                reply = await self._model.client.fetch(dict, job.url, body, None, headers.append)
            except ServerError as error:
                if error.status not in _BUSY or time.monotonic() > deadline:
                    raise
                await asyncio.sleep(1)
            else:
                return reply, headers[0]

    def _tell(self, notes: Iterable[Note]) -> None:
        for note in notes:
            if note not in self._told:
                self._told.add(note)
                self._on_note(note)

    def _report(self) -> None:
        done = self._files.answered + self._files.failed
        self._on_progress(Progress("requests", done, self._total, "steps"))


def _divide(jobs: Sequence[Job], count: int) -> list[deque[Job]]:
    bounds = (len(jobs) * number // count for number in range(count + 1))
    return [deque(jobs[start:end]) for start, end in itertools.pairwise(bounds)]


def _prefix_holders(lanes: Sequence[deque[Job]]) -> Iterator[Job]:
    """Yields one job for each long prefix that neighbouring lanes share."""
    held: Sequence[int] = ()
    for before, lane in itertools.pairwise(filter(None, lanes)):
        prompt = lane[0].prompt
        if _shared(before[-1].prompt, prompt) - _shared(held, prompt) >= _BLOCKS_WORTH_RESTORING:
            held = prompt
            yield lane[0]


def _shared(one: Sequence[int], other: Sequence[int]) -> int:
    """Returns how many blocks two prompts begin with. A checksum covers all before its block."""
    return sum(map(operator.eq, one, other))


def _code_of(error: ServerError) -> str:
    if isinstance(error, ContextFullError):
        return "context_length_exceeded"
    is_ours = (error.status or 0) >= HTTPStatus.INTERNAL_SERVER_ERROR
    return "server_error" if is_ours else "invalid_request"
