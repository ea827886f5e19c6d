"""An engine's output, which a thread copies to a file without the requests that it quotes."""

import contextlib
import logging
import os
import re
import shlex
import signal
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from stoker.engine.quotations import Quotations
from stoker.facts.units import MIB

log = logging.getLogger("stoker")

_KEPT_LOGS = 30
_LARGEST_LOG = 32 * MIB
_TAIL_BYTES = 64 * 1024
_READ_BYTES = MIB
"""No less than a pipe holds, so that a read never splits a bookmark."""
_FLUSH_SECONDS = 2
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


class EngineLog:
    def __init__(self, folder: Path) -> None:
        stem = time.strftime("launch-%Y%m%d-%H%M%S")
        self.path = folder / f"{stem}-{os.urandom(4).hex()}.log"
        self._start = 0
        self._quotations: Quotations | None = None
        """None until the engine has loaded, and so can have seen a request."""
        self._inlet: IO[bytes] | None = None
        self._bookmark = os.urandom(16).hex().encode()
        """It is sent down the pipe, to learn when the thread has got that far."""
        self._has_caught_up = threading.Event()

    def open(self, command: Sequence[str]) -> IO[bytes]:
        """Returns what the engine writes to, which stays open until `close`."""
        reading, writing = os.pipe()
        self._inlet = os.fdopen(writing, "wb", buffering=0)
        ends = os.fdopen(reading, "rb", buffering=0), self._create(command)
        threading.Thread(target=self._copy, args=ends, daemon=True).start()
        return self._inlet

    def _create(self, command: Sequence[str]) -> IO[bytes]:
        """An engine runs without its log rather than not at all."""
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
        """What the engine wrote while it loaded."""
        return read_log(self.path, self._start)

    def shows_lack_of_memory(self, status: int | None) -> bool:
        was_killed = status == -getattr(signal, "SIGKILL", 0) != 0
        return was_killed or any(_OUT_OF_MEMORY.search(line) for line in self._tail())

    def mark_loaded(self) -> None:
        """What was written so far is never trimmed, and is not the reason of a later exit."""
        self.flush()
        self._start, self._quotations = self.size(), Quotations()

    def flush(self) -> None:
        """Returns when the whole lines that the engine has written so far are in the file."""
        self._pass_through(self._bookmark)

    def close(self) -> None:
        """For when the engine is gone."""
        self._finish()
        if self._inlet:
            self._inlet.close()

    def _finish(self) -> None:
        """A crash may leave its last line without an end."""
        self._pass_through(b"\n" + self._bookmark if self._quotations else self._bookmark)

    def _pass_through(self, data: bytes) -> None:
        if self._inlet and not self._inlet.closed:
            self._has_caught_up.clear()
            self._inlet.write(data)
            self._has_caught_up.wait(_FLUSH_SECONDS)

    def _copy(self, outlet: IO[bytes], file: IO[bytes]) -> None:
        """It goes on reading whatever becomes of the file, or the engine would block."""
        unfinished = bytearray()
        with outlet, file:
            while data := outlet.read(_READ_BYTES):
                output = data.replace(self._bookmark, b"")
                quotations, searched = self._quotations, len(unfinished)
                unfinished += output
                # A load shows its progress in dots, with no end of line.
                end = unfinished.rfind(b"\n", searched) + 1 if quotations else len(unfinished)
                lines = bytes(unfinished[:end])
                del unfinished[:end]
                if quotations:
                    lines = b"".join(map(quotations.removed_from, _LINE.findall(lines)))
                with contextlib.suppress(OSError):
                    if quotations and file.tell() > self._start + _LARGEST_LOG:
                        file.truncate(self._start)
                    file.write(lines)
                if len(output) < len(data):
                    self._has_caught_up.set()

    def explain(self, status: int) -> str:
        """How the engine ended, and why in its own words."""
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


def read_log(path: Path, size: int = 4 * MIB) -> str:
    """Its start."""
    try:
        with path.open("rb") as file:
            return _COLOUR.sub("", file.read(size).decode(errors="replace"))
    except OSError:
        return ""


def latest_logs(folder: Path) -> list[Path]:
    return sorted(folder.glob("launch-*.log"), reverse=True)


def launched_models(folder: Path) -> list[str]:
    """The files of the launches whose logs are kept, the latest first."""
    paths = []
    for path in latest_logs(folder):
        with contextlib.suppress(OSError, ValueError, IndexError), path.open("rb") as file:
            words = shlex.split(os.fsdecode(file.readline(_TAIL_BYTES)))
            paths.append(words[words.index("-m") + 1])
    return paths


def _reasons(lines: list[str], status: int) -> list[str]:
    """The first errors are the cause; those after them only pass it on."""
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
