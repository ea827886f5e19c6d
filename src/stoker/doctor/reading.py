"""Reads a log, of any size and encoding, into the facts of each run in it."""

import codecs
import functools
import gzip
import io
import json
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from pathlib import Path
from typing import IO, NamedTuple, cast

from stoker.doctor.patterns import devices, gpu_tools, host, loading, messages, requests
from stoker.doctor.patterns.gpu_messages import GPU_MESSAGES, PROBE_MESSAGES
from stoker.doctor.patterns.log import Handler, LogState, Match
from stoker.doctor.patterns.matching import (
    IdFinder,
    Matcher,
    PatternIndex,
    form_of,
    pieces,
    unquoted,
)
from stoker.doctor.patterns.messages import HARMLESS, MESSAGES, SIGNS_OF_A_LOG
from stoker.doctor.run import Run
from stoker.errors import InputError

# Any text may hold these, so they do not make it a log.
_COMMONPLACE = {"arm", "failure", "gpu-wanted", "gpu-declined", "experts-on-cpu", "gpu-present"}
_REMEMBERED_FORMS = 30_000

STANDARD_INPUT = "-"
_BLOCK = 2**18
_LONGEST_LINE = 2**20
_GZIP = b"\x1f\x8b"


class _LinePlan(NamedTuple):
    """Where the message is in lines of one form, and which patterns to try on it."""

    message: slice
    matchers: tuple[Matcher[Handler], ...]

    def follow(self, log: LogState, line: str) -> None:
        log.text = text = line[self.message]
        for find, start, handler in self.matchers:
            if match := find(text, start):
                handler(log, match)


_SILENT = _LinePlan(slice(0), ())


class _Reader:
    """A long log repeats a few thousand forms of line, so each form is studied once."""

    def __init__(self, log: LogState) -> None:
        self.log = log
        self.has_seen_log = False
        self.form_of: Callable[[str], int] = form_of
        self._ids: IdFinder | None = None
        self.plans: dict[int, _LinePlan] = {}
        """The plan for each form of line. A line that needs cleaning has one only if silent."""
        self._piece_plans: dict[int, _LinePlan] = {}

    def read(self, line: str, form: int) -> None:
        """Reads a line the slow way, and remembers a plan for its form where that is safe."""
        log, texts, is_silent = self.log, pieces(line), True
        if self._ids and form not in self.plans and line not in texts:
            self._ids.study(line)
        for text in texts:
            if log.next_line_handler and text:
                log.text, handler, log.next_line_handler = (
                    text,
                    log.next_line_handler,
                    None,
                )
                handler(log)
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
            self._remember(self.plans, form, _LinePlan(message, plan.matchers))

    def _plan(self, text: str) -> _LinePlan:
        if (plan := self._piece_plans.get(form := self.form_of(text))) is None:
            self.has_seen_log = self.has_seen_log or bool(_signs().matchers(text))
            message = unquoted(text)
            matchers = _index().matchers(message)
            plan = _LinePlan(slice(len(message)), matchers) if matchers else _SILENT
            self._remember(self._piece_plans, form, plan)
            if self._ids:
                self._ids.study(text)
        return plan

    def _remember(self, plans: dict[int, _LinePlan], form: int, plan: _LinePlan) -> None:
        if len(plans) >= _REMEMBERED_FORMS:  # Only ids make so many.
            plans.clear()
            self._ids = self._ids or IdFinder()
            self.form_of = self._ids.form_of
        plans[form] = plan


def read_runs(lines: Iterable[str], file: str) -> list[Run]:
    """Returns the runs in the lines, or none if they are no log.

    `file` names it in the evidence.
    """
    return read_numbered(enumerate(lines, 1), file)


def read_numbered(lines: Iterable[tuple[int, str]], file: str) -> list[Run]:
    """Reads lines that have numbers. The parts of one long line may come under the same number."""
    reader = _Reader(LogState(Run(file)))
    log, plans = reader.log, reader.plans
    for log.number, line in lines:
        plan = plans.get(form := reader.form_of(line))
        if plan is None or log.next_line_handler:
            reader.read(line, form)
        elif plan is not _SILENT:
            plan.follow(log, line)
    runs = log.runs()
    return runs if reader.has_seen_log or any(map(_has_facts, runs)) else []


def read_log(path: str) -> list[Run]:
    """Reads a file, or standard input for `-`. It may be in gzip."""
    name = "stdin" if path == STANDARD_INPUT else path
    try:
        with sys.stdin.buffer if path == STANDARD_INPUT else Path(path).open("rb") as file:
            is_packed = cast(io.BufferedReader, file).peek(2).startswith(_GZIP)
            return read_numbered(_lines(gzip.GzipFile(fileobj=file) if is_packed else file), name)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {name}: {reason}. Name a log file.") from error


def _has_facts(run: Run) -> bool:
    machine = (run.driver, run.cores, run.gpu_reports, run.gpus)
    engine = (run.version, run.simd, run.backends, run.planned_layers, run.load_seconds)
    return any((*machine, *engine, run.messages.keys() - _COMMONPLACE))


def _note(meaning: str, log: LogState, match: Match) -> None:
    values = {name: value for name, value in match.groupdict().items() if value}
    log.note(meaning, match, **values)


@functools.cache
def _index() -> PatternIndex[Handler]:
    """Returns all patterns in the order in which they are tried.

    The order counts: a line may open a run, tell of it, and then take back what it told.
    """
    meanings = [
        (pattern, functools.partial(_note, meaning))
        for meaning, patterns in (GPU_MESSAGES | PROBE_MESSAGES | MESSAGES).items()
        for pattern in patterns
    ]
    parts = (loading, host, devices, requests, gpu_tools)
    facts = [row for part in parts for row in part.PATTERNS]
    harmless = [(pattern, None) for pattern in HARMLESS]
    return PatternIndex([*harmless, *facts, *meanings, *messages.RETRACTIONS])


@functools.cache
def _signs() -> PatternIndex[bool]:
    return PatternIndex((pattern, True) for pattern in SIGNS_OF_A_LOG)


def _lines(file: IO[bytes] | gzip.GzipFile) -> Iterator[tuple[int, str]]:
    """Yields numbered lines.

    To bound memory, a long line is split at carriage returns, or else loses its middle.
    """
    block = file.read(_BLOCK)
    # A log that was emptied under its writer begins with zeros, which would pass for UTF-32.
    encoding = "utf-8" if block.startswith(b"\0\0") else json.detect_encoding(block)
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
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
