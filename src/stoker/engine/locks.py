from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from stoker.facts.reports import OnProgress, Progress


@contextmanager
def exclusive(folder: Path, work: str, on_progress: OnProgress) -> Iterator[None]:
    """Keeps a working folder to one process at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / "lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        on_progress(Progress(f"Waiting for another {work} to finish"))
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
