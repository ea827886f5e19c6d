"""Runs a file of requests, in the line formats of OpenAI's Batch API.

`open_batch` reads the input and keeps the output, which is also the record of what is done.
Memory holds a small `Job` for each request, and no answer. `BatchRunner` sends the requests.
"""

import asyncio
import hashlib
import io
import itertools
import json
import operator
import os
import shutil
import tempfile
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any, Literal

import msgspec

from stoker.client.http import reported_losses
from stoker.client.model import ModelClient
from stoker.engine.protocol import CHAT
from stoker.errors import ContextFullError, InputError, ServerError, StokerError
from stoker.files import locked
from stoker.kvcache.prompts import PromptDigest
from stoker.notes import Note, OnProgress, Progress
from stoker.settings import Paths

CustomId = str | int

_ID_PREFIX = "batch_req_"
_LINE_START = f'{{"id":"{_ID_PREFIX}'
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
_SET_BY_THE_BATCH = ("model", "stream", "stream_options")

_BLOCKS_WORTH_RESTORING = 8
"""About 128 tokens."""
_ONLY_PREFILL = {"n": 1, "max_completion_tokens": 1}
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_BUSY_SECONDS = 300
_FATAL = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND, *_BUSY)
"""These are no fault of one request, and would fail the rest too."""


class _Named(msgspec.Struct):
    custom_id: CustomId


class _Request(_Named):
    url: Literal["/v1/chat/completions", "/v1/embeddings"]
    body: dict[str, Any]


class BatchResponse(msgspec.Struct):
    status_code: int
    request_id: str
    body: object


class _Error(msgspec.Struct):
    code: str
    message: str


class _Result(msgspec.Struct):
    id: str
    custom_id: CustomId | None
    response: BatchResponse | None
    error: _Error | None


@dataclass(frozen=True, slots=True)
class Job:
    id: str
    """It is a digest of the model and the request, so that no other's answer is taken for it."""
    custom_id: CustomId
    url: str
    prompt: "array[int]"
    """A running checksum of each block of the prompt, so shared prefixes sort together."""
    offset: int
    """Where the body is in the spool file."""


class BatchFiles:
    """Holds the requests that have no answer yet, and appends results to the output."""

    def __init__(self, spool: IO[bytes], output: IO[bytes]) -> None:
        self.jobs: list[Job] = []
        self.kept = 0
        """The requests that an earlier run answered."""
        self.answered = 0
        self.failed = 0
        self.first_failure = ""
        self._spool = spool
        self._output = output

    def body(self, job: Job) -> dict[str, Any]:
        self._spool.seek(job.offset)
        return msgspec.json.decode(self._spool.readline(), type=dict[str, Any])

    def finish(self, job: Job, response: BatchResponse, error: _Error | None = None) -> None:
        self.write(_Result(job.id, job.custom_id, response, error))

    def write(self, result: _Result) -> None:
        self._output.write(msgspec.json.encode(result) + b"\n")
        self._output.flush()
        if result.error:
            self.failed += 1
            self.first_failure = self.first_failure or result.error.message
        else:
            self.answered += 1


@contextmanager
def open_batch(source: Path, target: Path, model: str, paths: Paths) -> Iterator[BatchFiles]:
    """Reads the input, keeps the answers that the output has, and writes the bad lines' errors."""
    if target.exists() and (not target.is_file() or target.samefile(source)):
        raise InputError(f"The results cannot go to {target}. Give --output a file of their own.")
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(paths.cache / "batches" / _digest(bytes(target)), timeout=0))
        except TimeoutError:
            raise StokerError(f"Another batch is writing {target}. Wait for it to end.") from None
        spool = stack.enter_context(tempfile.TemporaryFile(dir=target.parent))
        jobs, refusals = _read_requests(source, model, spool)
        done = _keep_answers(target, jobs) if target.exists() else set()
        files = BatchFiles(spool, stack.enter_context(target.open("ab")))
        files.jobs = [job for job in jobs.values() if job.custom_id not in done]
        files.kept = len(jobs) - len(files.jobs)
        for refusal in refusals:
            files.write(refusal)
        yield files


def _read_requests(
    source: Path, model: str, spool: IO[bytes]
) -> tuple[dict[CustomId, Job], list[_Result]]:
    """Copies each body to `spool`, which can be read in any order even if the input is a pipe."""
    jobs, refusals = dict[CustomId, Job](), list[_Result]()
    for number, line in _lines(source):
        custom_id = None
        try:
            custom_id = msgspec.json.decode(line, type=_Named).custom_id
            request = msgspec.json.decode(line, type=_Request)
            if custom_id in jobs:
                raise msgspec.ValidationError(f"an earlier line has the custom_id {custom_id!r}")
            jobs[custom_id] = _spooled(request, model, spool)
        except _UNREADABLE as error:
            cause = "it is not UTF-8" if isinstance(error, UnicodeError) else error
            failure = _Error("invalid_request", f"Line {number} is not a valid request: {cause}.")
            own_id = None if custom_id in jobs else custom_id
            refusals.append(_Result(f"{_ID_PREFIX}line_{number}", own_id, None, failure))
    if not (jobs or refusals):
        raise InputError(f"{source} holds no request. Write one JSON object on each line.")
    return jobs, refusals


def _lines(source: Path) -> Iterator[tuple[int, str]]:
    """Yields the lines that are not blank, with their numbers."""
    try:
        with source.open("rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            lines = enumerate(io.TextIOWrapper(file, encoding, "surrogateescape"), 1)
            # Files that were joined have a byte order mark on a later line too.
            yield from ((n, text) for n, line in lines if (text := line.lstrip("\ufeff").strip()))
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}. Check the path.") from error
    except UnicodeError:
        raise InputError(f"{source} is not text. Save it as UTF-8 and try again.") from None


def _spooled(request: _Request, model: str, spool: IO[bytes]) -> Job:
    body = {name: value for name, value in request.body.items() if name not in _SET_BY_THE_BATCH}
    asked = msgspec.json.encode((model, request.custom_id, request.url, body), order="sorted")
    prompt = array("I", PromptDigest(body).answered("").marks)
    job = Job(_ID_PREFIX + _digest(asked), request.custom_id, request.url, prompt, spool.tell())
    spool.write(msgspec.json.encode(body) + b"\n")
    return job


def _keep_answers(target: Path, jobs: dict[CustomId, Job]) -> set[CustomId | None]:
    """Returns what is answered, and removes error lines and a torn last line from the output.

    An output that is not this batch's is refused, and left as it is.
    """
    done, copy = set[CustomId | None](), target.with_name(f".{target.name}.tmp")
    try:
        with copy.open("wb") as file:
            shutil.copymode(target, copy)
            for number, line in _lines(target):
                if answer := _read_answer(line, jobs, f"Line {number} of {target}"):
                    done.add(answer.custom_id)
                    file.write(line.encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        copy.replace(target)
    finally:
        copy.unlink(missing_ok=True)
    return done


def _read_answer(line: str, jobs: dict[CustomId, Job], place: str) -> _Result | None:
    """Returns None for a failure, and for a line that was torn. A power cut can leave zeros."""
    remedy = "Delete that line, or give another --output."
    try:
        result = msgspec.json.decode(line, type=_Result)
    except _UNREADABLE:
        if _LINE_START.startswith(line.strip("\0")[: len(_LINE_START)]):
            return None
        raise InputError(f"{place} is not a result of `stoker batch`. {remedy}") from None
    if result.error:
        return None
    if result.custom_id in jobs and jobs[result.custom_id].id != result.id:
        raise InputError(
            f"{place} answers {result.custom_id!r}, but for another model or request. {remedy}"
        )
    return result


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class BatchRunner:
    """Answers the jobs of `files`, so that every slot is busy and little is prefilled twice.

    A slot reuses only its own last prompt. So the requests are sorted by prompt and divided into
    one lane for each slot, and a lane's requests go one after the other: each finds its
    neighbour's slot free. A prefix that spans lanes is prefilled first, and reaches the other
    slots as a snapshot.
    """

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
            failure = _Error(_code_of(error), str(error))
            self._files.finish(job, BatchResponse(error.status, "", {"error": failure}), failure)
        else:
            self._files.finish(job, BatchResponse(200, headers.get("X-Request-Id", ""), body))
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
