"""Whether files are in memory, which decides how long loading them takes."""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy
from numpy.typing import NDArray


@dataclass(frozen=True)
class PageCache:
    """The share of the pages that are in memory. None without files, or where it is not told."""

    weights: float | None
    snapshots: float | None


def cached_share(files: Iterable[Path]) -> float | None:
    try:
        pages = [_cached_pages(path) for path in files if path.is_file() and path.stat().st_size]
    except OSError:
        return None
    return float(numpy.concatenate(pages).mean()) if pages else None


def _cached_pages(path: Path) -> NDArray[numpy.uint8]:
    # Of a file that the caller may not change, Linux claims that every page is in memory.
    if sys.platform == "win32" or not (
        os.access(path, os.W_OK) or path.stat().st_uid == os.geteuid()
    ):
        raise PermissionError(path)
    mapped = numpy.memmap(path, numpy.uint8, "r")
    flags = numpy.zeros(-(-mapped.size // mmap.PAGESIZE), numpy.uint8)
    mincore = ctypes.CDLL(None).mincore
    mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
    if mincore(mapped.ctypes.data, mapped.size, flags.ctypes.data):
        raise OSError(path)
    flags &= 1
    return flags
