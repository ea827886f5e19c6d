"""Reads a log, of any size and encoding, into the facts of each run in it.

`_lines` decodes the file, and `_pieces` removes what journals, containers, terminals and web pages
put around a line. The patterns' index then says which patterns to try on it. That is slow, so
`_Reader` remembers the answer by the line's form, which is the line without its numbers and ids.
"""

import codecs
import functools
import gzip
import html
import io
import json
import re
import string
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from operator import itemgetter
from pathlib import Path
from typing import IO, NamedTuple, cast

import msgspec

from stoker.doctor.patterns import devices, gpu_tools, host, loading, requests
from stoker.doctor.patterns.gpu_messages import GPU_MESSAGES, PROBE_MESSAGES
from stoker.doctor.patterns.matching import Handler, LogState, Matcher, PatternIndex, Patterns
from stoker.doctor.patterns.messages import HARMLESS, MESSAGES, RETRACTIONS, SIGNS_OF_A_LOG
from stoker.doctor.run import Run
from stoker.errors import InputError

# Any text may hold these, so they do not make it a log.
_COMMONPLACE = {"arm", "failure", "gpu-wanted", "gpu-declined", "experts-on-cpu", "gpu-present"}
_REMEMBERED_FORMS = 30_000

STANDARD_INPUT = "-"
_BLOCK = 2**18
_LONGEST_LINE = 2**20
_GZIP = b"\x1f\x8b"

# A longer line is read in windows, which overlap so that no message is cut in all of them.
_WINDOW, _OVERLAP = 4000, 200
_COLOUR = re.compile(r"(?:\x1b|\\u001b|\\x1b|\\033|#033|\^\[|←|␛)\[[0-9;?]{0,20}[A-Za-z]")
_ENTITY = re.compile(r"&(?:quot|amp|lt|gt|apos|nbsp|#\d{1,6}|#x\w{1,5});")
_ESCAPED_MARK = re.compile(r"""(?<!\\)\\+(["'_|*\[\]])""")
_BREAK = re.compile(r"[\r\n]|(?<!\\)\\[nr](?![a-z]+\\)|<br ?/?>")
# What a person typed, or a model answered, may quote any error.
_CONVERSATION = re.compile(
    r"""\b(?:prompt|content|response|input|system|template)\\?["']?[=:] ?\\?["']"""
)
_MESSAGE_KEYS = {
    *("log", "MESSAGE", "message", "msg", "line"),
    *("text", "textPayload", "event", "error"),
}
_decode_record = msgspec.json.Decoder(dict[str, object]).decode

_ID_CHARACTERS = f"{string.ascii_letters}{string.digits}_+/-".encode()
_TO_SHAPE = bytes.maketrans(_ID_CHARACTERS, b"0" * len(_ID_CHARACTERS))
_TO_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_HEX_TO_ZEROS = bytes.maketrans(b"123456789abcdefABCDEF", b"0" * 21)
_FIELD = re.compile(rb"0{4,}")
_SAMPLES = 16
_MOST_SAMPLE_BYTES = 2**24
_MOST_SHAPES = 30_000


class _LinePlan(NamedTuple):
    """Where the message is in lines of one form, and which patterns to try on it."""

    message: slice
    matchers: tuple[Matcher[Handler], ...]

    def follow(self, log: LogState, line: str) -> None:
        log.text = text = line[self.message]
        for find, start, handler in self.matchers:
            if match := find(text, start):
                log.handle(handler, match)


_SILENT = _LinePlan(slice(0), ())


class IdFinder:
    """Learns where lines have ids of any letters.

    Lines of one shape have their spaces and punctuation in the same places. Words recur, so a field
    that differs in every one of many such lines is an id.
    """

    def __init__(self) -> None:
        self._parts_to_keep: dict[int, Callable[[bytes], tuple[bytes, ...]]] = {}
        self._samples: dict[int, list[bytes]] = {}
        self._sample_bytes = 0

    def form_of(self, line: str) -> int:
        """Returns a hash that also ignores the ids found so far."""
        text = _zeroed(line)
        keep = self._parts_to_keep.get(shape := hash(text.translate(_TO_SHAPE)))
        return hash((shape, keep(text)) if keep else text)

    def study(self, line: str) -> None:
        """Learns from a line of a new form."""
        text = _zeroed(line)
        shape = text.translate(_TO_SHAPE)
        if (key := hash(shape)) in self._parts_to_keep:
            return
        if self._sample_bytes > _MOST_SAMPLE_BYTES or len(self._samples) > _MOST_SHAPES:
            self._samples, self._sample_bytes = {}, 0
        samples = self._samples.setdefault(key, [])
        samples.append(text)
        self._sample_bytes += len(text)
        if len(samples) == _SAMPLES:
            self._learn(shape, self._samples.pop(key))

    def _learn(self, shape: bytes, samples: list[bytes]) -> None:
        parts, start = [], 0
        for field in _FIELD.finditer(shape):
            if len({sample[field.start() : field.end()] for sample in samples}) == len(samples):
                parts.append(slice(start, field.start()))
                start = field.end()
        if parts and len(self._parts_to_keep) < _MOST_SHAPES:
            self._parts_to_keep[hash(shape)] = itemgetter(*parts, slice(start, None))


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
        log, texts, is_silent = self.log, _pieces(line), True
        if self._ids and form not in self.plans and line not in texts:
            self._ids.study(line)
        for text in texts:
            if log.next_line and text and not log.continue_with(text):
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
            message = _unquoted(text)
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
    """Returns the runs in the lines, or none if they are no log. The evidence names `file`."""
    return _read_numbered(enumerate(lines, 1), file)


def read_log(path: str) -> list[Run]:
    """Reads a file, or standard input for `-`. It may be in gzip."""
    name = "stdin" if path == STANDARD_INPUT else path
    try:
        with sys.stdin.buffer if path == STANDARD_INPUT else Path(path).open("rb") as file:
            is_packed = cast(io.BufferedReader, file).peek(2).startswith(_GZIP)
            return _read_numbered(_lines(gzip.GzipFile(fileobj=file) if is_packed else file), name)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {name}: {reason}. Name a log file.") from error


def _read_numbered(lines: Iterable[tuple[int, str]], file: str) -> list[Run]:
    """Reads lines that have numbers. The parts of one long line may come under the same number."""
    reader = _Reader(LogState(Run(file)))
    log, plans = reader.log, reader.plans
    for log.number, line in lines:
        plan = plans.get(form := reader.form_of(line))
        if plan is None or log.next_line:
            reader.read(line, form)
        elif plan is not _SILENT:
            plan.follow(log, line)
    runs = log.runs()
    return runs if reader.has_seen_log or any(map(_has_facts, runs)) else []


def form_of(line: str) -> int:
    """Returns a hash that ignores the values of digits, hexadecimal ones too."""
    return hash(_zeroed(line))


def _zeroed(line: str) -> bytes:
    # Windows' exit codes are the only numbers whose letters a pattern names.
    has_exit_code = "0xc0" in line or "0xC0" in line
    return line.encode("utf-8", "replace").translate(_TO_ZEROS if has_exit_code else _HEX_TO_ZEROS)


def _has_facts(run: Run) -> bool:
    tools = (run.driver, run.cores, run.gpu_reports, run.gpus)
    engine = (run.version, run.simd, run.backends, run.planned_layers, run.load_seconds)
    return any((*tools, *engine, run.messages.keys() - _COMMONPLACE))


def all_patterns() -> list[tuple[str, Handler]]:
    """Returns all patterns in the order in which they are tried.

    The order counts: a line may open a run, tell of it, and then take back what it told.
    """
    messages = Patterns()
    for meaning, patterns in (GPU_MESSAGES | PROBE_MESSAGES | MESSAGES).items():
        messages.message(meaning, *patterns)
    parts = (loading, host, gpu_tools, devices, requests)
    facts = [row for part in parts for row in part.PATTERNS]
    return [*facts, *messages, *RETRACTIONS]


@functools.cache
def _index() -> PatternIndex[Handler]:
    return PatternIndex([*zip(HARMLESS, repeat(None)), *all_patterns()])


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


def _pieces(line: str) -> Sequence[str]:
    """Returns the plain lines in a line of a file. There is usually just one."""
    if '{"' in line:
        line = _unwrapped(line)
    if "\x1b" in line or "#033" in line or "^[" in line or "\\" in line or not line.isascii():
        line = _COLOUR.sub("", line).replace("\xa0", " ").replace("\ufeff", "")
    if "&" in line:
        line = _ENTITY.sub(lambda entity: html.unescape(entity[0]), line).replace("\xa0", " ")
    if '{"' in line:  # One that was inside another, or inside colour codes.
        line = _unwrapped(line)
    line = line.strip().strip("`")
    if len(line) <= _WINDOW and not ("\\" in line or "\r" in line or "\n" in line or "<b" in line):
        return (line,)
    parts = (part for row in re.split("[\r\n]", line) for part in _BREAK.split(_unquoted(row)))
    return [window for part in parts for window in _windows(_ESCAPED_MARK.sub(r"\1", part.strip()))]


def _unquoted(line: str) -> str:
    """Returns the line up to where it quotes a conversation."""
    quote = _CONVERSATION.search(line) if '"' in line or "'" in line else None
    return line[: quote.start()] if quote else line


def _windows(line: str) -> Iterator[str]:
    return (line[at : at + _WINDOW] for at in range(0, len(line), _WINDOW - _OVERLAP))


def _unwrapped(line: str) -> str:
    """Rewrites a JSON record as its message and then `key=value`, as the same logs read in text."""
    start = line.index('{"')
    try:
        record = _decode_record(line[start:])
    except (ValueError, RecursionError):
        return line
    texts = (value for key, value in record.items() if key in _MESSAGE_KEYS)
    if (message := next((text for text in texts if isinstance(text, str)), None)) is None:
        return line
    if "log" in record or "MESSAGE" in record:
        return message
    fields = (_field(key, value) for key, value in record.items() if value is not message)
    return " ".join([line[:start], _field("msg", message.strip()), *fields])


def _field(key: str, value: object) -> str:
    return f'{key}="{value}"' if isinstance(value, str) and " " in value else f"{key}={value}"
