"""An engine's log: copied to a file without users' text, and read for what it tells.

llama.cpp quotes a request or a reply when one is at fault, and those quotations are taken out.
The log also says why the engine ended, and where it put the model.
"""

import contextlib
import logging
import os
import re
import shlex
import signal
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from stoker.engine.info import RAM
from stoker.units import MIB

log = logging.getLogger("stoker")

_KEPT_LOGS = 30
_LARGEST_LOG = 32 * MIB
_TAIL_BYTES = 64 * 1024
_READ_BYTES = MIB
"""No less than a pipe holds, so that a read never splits a bookmark."""
_FLUSH_SECONDS = 2
GATHER_SECONDS = 0.25
_NEARLY_FULL_BYTES = 15 * 1024
"""A pipe holds 16 KiB on macOS, and 64 on Linux. On Windows it is too small to be left unread."""
_QUOTED_LINES = 4
_LINE = re.compile(rb".+\n")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PREFIX = re.compile(r"^(?:[\d.]+ )?([DIWET]) ")
_FAILURE = re.compile(r"error|failed|unable to|out of memory|GGML_ASSERT|what\(\)|invalid", re.I)
_OUT_OF_MEMORY = re.compile(
    r"out of ?(device|host)? ?memory|(failed|unable) to allocate|bad_alloc|cannot allocate memory",
    re.IGNORECASE,
)
_SIGNAL_HINTS = {
    "SIGKILL": "; the system does that when memory runs out",
    "SIGILL": "; it was compiled for another CPU, and `stoker engine build` makes one for this one",
}
LAYERS = re.compile(r"offloaded (\d+)/(\d+) layers to GPU")
BUFFER = re.compile(r"(\S+) +(model|KV|RS|compute|output) buffer size += +(\d+\.\d+) MiB")
_PROJECTOR = re.compile(r"CLIP using (\S+) backend.*?model size: +(\d+\.\d+) MiB", re.DOTALL)
_IN_RAM = re.compile(r"CPU|AMX|BLAS|.*_Host")
# What comes just before a quotation.
_QUOTING = (
    # An error's own words go up to its first colon or quote. Those of Vulkan quote nothing.
    rb"""(?:got exception: (?:\{.{0,80}?"message":")?+|task id = -?\d+, error: """
    rb"""|(?:pre|post)_decode\(\) failed: )(?!vk::)[^:'"`\n]*[:'"`]""",
    rb"error parsing grammar:",
    rb"unsupported grammar:",
    rb"got another exception:",
    rb"Ignoring (?:non-text )?content part(?: type)?:",
    rb"unable to match sampler by name",
    rb"downloading image from",
    rb"error initializing grammar sampler for grammar:",
    rb"JSON schema conversion was incomplete:",
    rb"unparsed [^\n:]{0,40} output:",
    rb"Failed to parse input at pos \d+:",
    rb"after accepting piece:",
    rb"Tool call mismatch:",
    rb"failed to apply template:",
)
# A quotation may have many lines. It ends where the engine's next entry, or a crash, begins.
_ENTRY = (
    rb"(?:\x1b\[[\d;]*m)*(?:\d+\.\d\d\.\d{3}\.\d{3}\b|(?:srv|slot|que|res) +\w+: "
    rb"|\S+:\d+: GGML_ASSERT|terminate called)"
)
_QUOTES = re.compile(b"|".join(_QUOTING))
_BEGINS_ENTRY = re.compile(_ENTRY)


class EngineLog:
    """One launch's log. The engine writes to a pipe, which a thread copies to the file."""

    def __init__(self, folder: Path) -> None:
        stem = time.strftime("launch-%Y%m%d-%H%M%S")
        self.path = folder / f"{stem}-{os.urandom(4).hex()}.log"
        self._start = 0
        self._redactor: _Redactor | None = None
        """None until the engine has loaded, and so can have seen a request."""
        self._inlet: IO[bytes] | None = None
        self._bookmark = os.urandom(16).hex().encode()
        """It is sent down the pipe, to learn when the thread has got that far."""
        self._has_caught_up = threading.Event()
        self._is_awaited = threading.Event()

    def open(self, command: Sequence[str]) -> IO[bytes]:
        """Returns what the engine writes to, which stays open until `close`."""
        reading, writing = os.pipe()
        self._inlet = os.fdopen(writing, "wb", buffering=0)
        ends = os.fdopen(reading, "rb", buffering=0), self._create(command)
        threading.Thread(target=self._copy, args=ends, daemon=True).start()
        return self._inlet

    def _create(self, command: Sequence[str]) -> IO[bytes]:
        """Opens the file, or else the null device: an engine can run without its log."""
        for old in latest_logs(self.path.parent)[_KEPT_LOGS:]:
            with contextlib.suppress(OSError):
                old.unlink()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch(0o600, exist_ok=False)
            self._start = self.path.write_bytes(os.fsencode(shlex.join(command)) + b"\n")
            return self.path.open("ab", buffering=0)
        except OSError as error:
            log.warning("The engine's log %s cannot be written: %s", self.path, error.strerror)
            return Path(os.devnull).open("ab", buffering=0)

    def size(self) -> int:
        try:
            return self.path.stat().st_size
        except OSError:
            return 0

    def startup(self) -> str:
        """Returns what the engine wrote while it loaded."""
        return read_log(self.path, self._start)

    def shows_lack_of_memory(self, status: int | None) -> bool:
        was_killed = status == -getattr(signal, "SIGKILL", 0) != 0
        return was_killed or any(_OUT_OF_MEMORY.search(line) for line in self._tail())

    def mark_loaded(self) -> None:
        """What was written so far is never trimmed, and is not the reason of a later exit."""
        self.flush()
        self._start, self._redactor = self.size(), _Redactor()

    def flush(self) -> None:
        """Returns when the whole lines that the engine has written so far are in the file."""
        self._pass_through(self._bookmark)

    def close(self) -> None:
        """Writes out the rest, once the engine is gone."""
        self._finish()
        if self._inlet:
            self._inlet.close()

    def _finish(self) -> None:
        """Flushes the last line too, which a crash may have left without an end."""
        self._pass_through(b"\n" + self._bookmark if self._redactor else self._bookmark)

    def _pass_through(self, data: bytes) -> None:
        if self._inlet and not self._inlet.closed:
            self._has_caught_up.clear()
            self._is_awaited.set()
            self._inlet.write(data)
            self._has_caught_up.wait(_FLUSH_SECONDS)
            self._is_awaited.clear()

    def _copy(self, outlet: IO[bytes], file: IO[bytes]) -> None:
        """Keeps reading the pipe whatever becomes of the file, or the engine would block."""
        unfinished, is_terse = bytearray(), sys.platform != "win32"
        with outlet, file:
            while data := outlet.read(_READ_BYTES):
                # The engine logs as each request begins. Copying that at once would take a core
                # from the prefill, and the GIL from the first token. But one that logs enough to
                # fill its pipe must not be kept waiting again.
                is_terse &= not self._redactor or len(data) < _NEARLY_FULL_BYTES
                if self._redactor and is_terse:
                    self._is_awaited.wait(GATHER_SECONDS)
                output = data.replace(self._bookmark, b"")
                redactor, searched = self._redactor, len(unfinished)
                unfinished += output
                # A load shows its progress in dots, with no end of line.
                end = unfinished.rfind(b"\n", searched) + 1 if redactor else len(unfinished)
                lines = bytes(unfinished[:end])
                del unfinished[:end]
                if redactor:
                    lines = b"".join(map(redactor.redact, _LINE.findall(lines)))
                with contextlib.suppress(OSError):
                    if redactor and file.tell() > self._start + _LARGEST_LOG:
                        file.truncate(self._start)
                    file.write(lines)
                if len(output) < len(data):
                    self._has_caught_up.set()

    def explain(self, status: int) -> str:
        """Says how the engine ended, and why in its own words."""
        quoted = "".join(f"\n  {line[:400]}" for line in _reasons(self._tail(), status))
        return f"The engine {_describe_status(status)}.{quoted}\nIts log is {self.path}"

    def _tail(self) -> list[str]:
        self._finish()
        try:
            with self.path.open("rb") as file:
                file.seek(max(self._start, self.size() - _TAIL_BYTES))
                text = _COLOUR.sub("", file.read().decode(errors="replace"))
        except OSError:
            return []
        return [line.strip() for line in text.splitlines() if line.strip()]


class _Redactor:
    """Takes quoted requests out of a log's lines, which it must be given in order."""

    def __init__(self) -> None:
        self._is_inside = False

    def redact(self, line: bytes) -> bytes:
        if self._is_inside and not _BEGINS_ENTRY.match(line):
            return b""
        found = _QUOTES.search(line)
        self._is_inside = found is not None
        return line[: found.end()] + b"***\n" if found else line


def read_log(path: Path, size: int = 4 * MIB) -> str:
    """Returns the start of a log, or nothing if it cannot be read."""
    try:
        with path.open("rb") as file:
            return _COLOUR.sub("", file.read(size).decode(errors="replace"))
    except OSError:
        return ""


def latest_logs(folder: Path) -> list[Path]:
    return sorted(folder.glob("launch-*.log"), reverse=True)


def launched_models(folder: Path) -> list[str]:
    """Returns the model files of the launches whose logs are kept, the latest first."""
    paths = []
    for path in latest_logs(folder):
        with contextlib.suppress(OSError, ValueError, IndexError), path.open("rb") as file:
            words = shlex.split(os.fsdecode(file.readline(_TAIL_BYTES)))
            paths.append(words[words.index("-m") + 1])
    return paths


def _reasons(lines: list[str], status: int) -> list[str]:
    """Picks the lines to quote. The first errors are the cause; later ones only pass it on."""
    errors = [line for line in lines if _is_error(line)]
    if status < 0:  # A running engine also logs errors that it survives.
        chosen = errors[-_QUOTED_LINES:]
    else:
        chosen = list(dict.fromkeys(errors))[:_QUOTED_LINES] or lines[-_QUOTED_LINES:]
    return list(dict.fromkeys(_PREFIX.sub("", line) for line in chosen))


def _is_error(line: str) -> bool:
    level = _PREFIX.match(line)
    return level[1] == "E" if level else bool(_FAILURE.search(line))


def _describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    return f"was killed by {name}{_SIGNAL_HINTS.get(name, '')}"


@dataclass(frozen=True)
class LoggedPlacement:
    """Where the engine put the model. It is empty if the log's level is too low to show it."""

    buffers: dict[str, int]
    """Bytes by device."""
    weights: dict[str, int]
    gpu_layers: int
    layers: int


def read_placement(log: str) -> LoggedPlacement:
    buffers, weights = Counter[str](), Counter[str]()
    logged = defaultdict[tuple[str, str], list[float]](list)
    for name, kind, size_mib in BUFFER.findall(log):
        logged[name, kind].append(float(size_mib))
    for (name, kind), sizes in logged.items():
        device = device_of(name)
        # A compute buffer is logged each time that it is reserved.
        size = round((max(sizes) if kind == "compute" else sum(sizes)) * MIB)
        buffers[device] += size
        weights[device] += size if kind == "model" else 0
    for name, size_mib in _PROJECTOR.findall(log)[-1:]:
        buffers[device_of(name)] += round(float(size_mib) * MIB)
    counted = LAYERS.search(log)
    offloaded, layers = map(int, counted.groups()) if counted else (0, 0)
    # The engine says "offloaded" even when it has found no GPU.
    has_gpu = bool((+weights).keys() - {RAM})
    return LoggedPlacement(dict(+buffers), dict(+weights), offloaded if has_gpu else 0, layers)


def device_of(buffer: str) -> str:
    return RAM if _IN_RAM.match(buffer) else buffer.partition("_")[0]
