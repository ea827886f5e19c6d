"""Folders for long work, on the store's file system. Each is locked while its process lives."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from stoker.facts.reports import OnProgress, Progress
from stoker.store.in_place import identity_of

KEEP_UNFINISHED_SECONDS = 7 * 24 * 3600
_RESUMABLE = "resumable-"
_PINS = "pins"
_POLL_SECONDS = 0.1

Watch = Callable[[Path], None]
"""Called again and again with a folder that another process holds."""


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Yields whether the lock was won. The system releases it when its process dies."""
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, timeout=-1 if wait else 0))
        except Timeout:
            won = False
        else:
            won = True
        yield won


class Workspaces:
    def __init__(self, root: Path) -> None:
        self._work = root / "work"
        self._locks = root / "locks"

    @contextmanager
    def open(
        self, key: str, on_progress: OnProgress, *, resumable: bool, while_waiting: Watch | None
    ) -> Iterator[Path]:
        """Processes with one `key` take turns. A resumable folder outlives a failure."""
        folder = self._work / f"{_RESUMABLE if resumable else ''}{identity_of([key])[:24]}"
        with ExitStack() as stack:
            while not stack.enter_context(locked(self._locks / folder.name, wait=False)):
                stack.close()
                if while_waiting:
                    while_waiting(folder)
                else:
                    on_progress(Progress("Waiting for another stoker that has the same files"))
                time.sleep(_POLL_SECONDS)
            shutil.rmtree(folder / _PINS if resumable else folder, ignore_errors=True)
            (folder / _PINS).mkdir(parents=True, exist_ok=True)
            if not resumable:
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
            yield folder
            shutil.rmtree(folder, ignore_errors=True)

    def pin(self, folder: Path, digest: str) -> None:
        (folder / _PINS / digest).touch()

    def sweep(self) -> set[str]:
        """Removes abandoned folders, and returns the digests that live ones have pinned."""
        pinned: set[str] = set()
        for folder in self._work.glob("*"):
            # A live process may remove its folder at any moment.
            with (
                locked(self._locks / folder.name, wait=False) as is_abandoned,
                suppress(FileNotFoundError, NotADirectoryError),
            ):
                if not is_abandoned:
                    pinned.update(pin.name for pin in (folder / _PINS).iterdir())
                elif not folder.name.startswith(_RESUMABLE) or _is_stale(folder):
                    shutil.rmtree(folder, ignore_errors=True)
        return pinned


def _is_stale(folder: Path) -> bool:
    last_written = max(path.lstat().st_mtime for path in (folder, *folder.rglob("*")))
    return time.time() - last_written > KEEP_UNFINISHED_SECONDS
