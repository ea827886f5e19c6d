"""Reads standard input when it is not a terminal."""

import contextlib
import io
import os
import select
import stat
import sys
from pathlib import Path
from typing import cast

from stoker.cli.terminal import inform
from stoker.errors import InputError
from stoker.files import decode_text
from stoker.units import MIB, format_bytes

MAX_INPUT_BYTES = 16 * MIB
_PATIENCE_SECONDS = 2


def read_piped() -> str:
    """Reads to the end, since a slow writer cannot be told from one that will never write."""
    if _is_silent():
        inform("Waiting for standard input. --no-stdin leaves it out.")
    data = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise InputError(
            f"Standard input is over the limit of {format_bytes(MAX_INPUT_BYTES)}. "
            "Send the part that matters."
        )
    try:
        return decode_text(data, "Standard input").strip("\n")
    except InputError:
        raise InputError(
            "Standard input is not text. Convert it to UTF-8 text, or give an image with --image."
        ) from None


def is_input_given() -> bool:
    """Tells whether input is a file or a pipe with data. Scripts often leave an empty one."""
    if sys.stdin is None or stat.S_ISCHR(mode := os.fstat(sys.stdin.fileno()).st_mode):
        return False
    if stat.S_ISREG(mode):
        return True
    if _is_silent() and _left_open_by_caller():
        return False
    return bool(cast(io.BufferedReader, sys.stdin.buffer).peek(1))


def _is_silent() -> bool:
    """Tells whether nothing arrives for a while. Windows cannot wait on a pipe with a timeout."""
    return sys.platform != "win32" and not select.select([sys.stdin], [], [], _PATIENCE_SECONDS)[0]


def _left_open_by_caller() -> bool:
    """Tells whether the writer is an ancestor of this process.

    In `slow | stoker doctor` the writer is a sibling, and worth waiting for. ssh, editors and CI
    runners hold the writing end themselves, and often never close it.
    """
    import psutil

    status = os.fstat(sys.stdin.fileno())
    if stat.S_ISSOCK(status.st_mode):
        return True
    return any(_writes_to(parent.pid, status) for parent in psutil.Process().parents())


def _writes_to(process_id: int, pipe: os.stat_result) -> bool:
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{process_id}/fd").iterdir():
            with contextlib.suppress(OSError):
                is_same = str(link.readlink()) == f"pipe:[{pipe.st_ino}]"
                if is_same and link.lstat().st_mode & stat.S_IWUSR:
                    return True
    return False
