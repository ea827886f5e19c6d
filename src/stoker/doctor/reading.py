"""From the lines of a log to the facts of each run in it.

Reading logs of any size and encoding, a block at a time.
"""

import codecs
import functools
import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from pathlib import Path
from typing import IO, NamedTuple, cast

from stoker.doctor.patterns import (
    caching,
    devices,
    host,
    load_times,
    loading,
    nvidia_smi,
    recoveries,
    requests,
    rocm_smi,
)
from stoker.doctor.patterns.gpu_messages import GPU_MESSAGES
from stoker.doctor.patterns.log import Handler, Log, Match
from stoker.doctor.patterns.matching import IdFinder, Step, Table, form_of, pieces, unquoted
from stoker.doctor.patterns.messages import HARMLESS, MESSAGES, SIGNS_OF_A_LOG
from stoker.doctor.patterns.probes import PROBE_MESSAGES
from stoker.doctor.run import Run
from stoker.errors import InputError
from stoker.files import likely_encodings

# Any text may hold these, so they do not make it a log.
_COMMONPLACE = {"arm", "failure", "gpu-wanted", "gpu-declined", "experts-on-cpu", "gpu-present"}
_REMEMBERED_FORMS = 30_000


class _Plan(NamedTuple):
    """For lines of one form: where the message is, and what to try on it."""

    message: slice
    steps: tuple[Step[Handler], ...]

    def follow(self, log: Log, line: str) -> None:
        log.text = text = line[self.message]
        for find, start, handler in self.steps:
            if match := find(text, start):
                handler(log, match)


_SILENT = _Plan(slice(0), ())


def read_runs(lines: Iterable[str], file: str) -> list[Run]:
    """Empty if the text is no log. `file` names it in the evidence."""
    return read_numbered(enumerate(lines, 1), file)


def read_numbered(lines: Iterable[tuple[int, str]], file: str) -> list[Run]:
    """The parts of one line may come one by one, under its number."""
    reader = _Reader(Log(Run(file)))
    log, plans = reader.log, reader.plans
    for log.number, line in lines:
        plan = plans.get(form := reader.form_of(line))
        if plan is None or log.follower:
            reader.read(line, form)
        elif plan is not _SILENT:
            plan.follow(log, line)
    runs = log.runs()
    return runs if reader.has_seen_log or any(map(_has_facts, runs)) else []


class _Reader:
    """A long log repeats a few thousand forms of line, so each form is studied once."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.has_seen_log = False
        self.form_of: Callable[[str], int] = form_of
        self._ids: IdFinder | None = None
        self.plans: dict[int, _Plan] = {}
        """By the form of a whole line. One that must be cleaned has none, unless it is silent."""
        self._piece_plans: dict[int, _Plan] = {}

    def read(self, line: str, form: int) -> None:
        log, texts, is_silent = self.log, pieces(line), True
        if self._ids and form not in self.plans and line not in texts:
            self._ids.study(line)
        for text in texts:
            if log.follower and text:
                log.text, follower, log.follower = text, log.follower, None
                follower(log)
                if not log.text:
                    return
            plan = self._plan(text)
            plan.follow(log, text)
            is_silent = is_silent and plan is _SILENT
        if is_silent:
            self._remember(self.plans, form, _SILENT)
        elif len(texts) == 1 and text == line.strip() and '{"' not in line:
            indent = len(line) - len(line.lstrip())
            message = slice(indent, indent + plan.message.stop)
            self._remember(self.plans, form, _Plan(message, plan.steps))

    def _plan(self, text: str) -> _Plan:
        if (plan := self._piece_plans.get(form := self.form_of(text))) is None:
            self.has_seen_log = self.has_seen_log or bool(_signs().steps(text))
            message = unquoted(text)
            steps = _table().steps(message)
            plan = _Plan(slice(len(message)), steps) if steps else _SILENT
            self._remember(self._piece_plans, form, plan)
            if self._ids:
                self._ids.study(text)
        return plan

    def _remember(self, plans: dict[int, _Plan], form: int, plan: _Plan) -> None:
        if len(plans) >= _REMEMBERED_FORMS:  # Only ids make so many.
            plans.clear()
            self._ids = self._ids or IdFinder()
            self.form_of = self._ids.form_of
        plans[form] = plan


def _has_facts(run: Run) -> bool:
    machine = (run.driver, run.cores, run.cards, run.gpus)
    engine = (run.version, run.simd, run.backends, run.planned_layers, run.load_seconds)
    return any((*machine, *engine, run.messages.keys() - _COMMONPLACE))


def _note(meaning: str, log: Log, match: Match) -> None:
    values = {name: value for name, value in match.groupdict().items() if value}
    log.note(meaning, match, **values)


@functools.cache
def _table() -> Table[Handler]:
    """The order counts: a line may open a run, tell of it, and then take back what it told."""
    messages = [
        (pattern, functools.partial(_note, meaning))
        for meaning, patterns in (GPU_MESSAGES | PROBE_MESSAGES | MESSAGES).items()
        for pattern in patterns
    ]
    parts = (loading, load_times, host, devices, requests, caching, nvidia_smi, rocm_smi)
    facts = [row for part in parts for row in part.ROWS]
    return Table([*((pattern, None) for pattern in HARMLESS), *facts, *messages, *recoveries.ROWS])


@functools.cache
def _signs() -> Table[bool]:
    return Table((pattern, True) for pattern in SIGNS_OF_A_LOG)


STANDARD_INPUT = "-"
_BLOCK = 2**18
_LONGEST_LINE = 2**20
_GZIP = b"\x1f\x8b"


def read_log(path: str) -> list[Run]:
    name = "stdin" if path == STANDARD_INPUT else path
    try:
        with sys.stdin.buffer if path == STANDARD_INPUT else Path(path).open("rb") as file:
            is_packed = cast(io.BufferedReader, file).peek(2).startswith(_GZIP)
            return read_numbered(_lines(gzip.GzipFile(fileobj=file) if is_packed else file), name)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {name}: {reason}. Name a log file.") from error


def _lines(file: IO[bytes] | gzip.GzipFile) -> Iterator[tuple[int, str]]:
    """To bound memory, a long line is parted at carriage returns, or else loses its middle."""
    block = file.read(_BLOCK)
    decoder = codecs.getincrementaldecoder(likely_encodings(block)[0])(errors="replace")
    number, rest = 1, ""
    while block:
        # Zeros are left by a crash, and by PowerShell when it appends UTF-16 to a file in UTF-8.
        *lines, rest = (rest + decoder.decode(block).replace("\0", "")).split("\n")
        yield from enumerate(lines, number)
        number += len(lines)
        *parts, rest = rest.split("\r")
        yield from zip(repeat(number), parts)
        if len(rest) > 2 * _LONGEST_LINE:
            rest = rest[:_LONGEST_LINE] + rest[-_BLOCK:]
        block = file.read(_BLOCK)
    yield number, rest
