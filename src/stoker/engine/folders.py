"""Engines on disk.

Each has a folder with a record and, unless it was added in place, its files. The folder is
prepared under a hidden name and then renamed, so another process sees all of it or nothing.
"""

import contextlib
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stoker.facts.engine import EngineKind
from stoker.files import load_record, save_record

NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")
_FORMAT = 1
_RECORD = "engine.json"
_STAGING = ".staging-"
_ABANDONED_SECONDS = 86_400


@dataclass(frozen=True)
class Record:
    kind: EngineKind
    program: str
    """Absolute, or relative to the engine's folder so that STOKER_HOME can be moved."""


class Folders:
    def __init__(self, root: Path) -> None:
        self._root = root

    def names(self) -> list[str]:
        names = (record.parent.name for record in self._root.glob(f"*/{_RECORD}"))
        return sorted(filter(NAME.fullmatch, names))

    def record(self, name: str) -> Record | None:
        """Its program's path is absolute."""
        if not NAME.fullmatch(name):
            return None
        record = load_record(self._root / name / _RECORD, Record, _FORMAT)
        return record and Record(record.kind, str(self._root / name / record.program))

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder in which to prepare an engine for `publish`."""
        self._root.mkdir(parents=True, exist_ok=True)
        self._sweep()
        with tempfile.TemporaryDirectory(dir=self._root, prefix=_STAGING) as scratch:
            staged = Path(scratch, "engine")
            staged.mkdir()
            yield staged

    def publish(self, staged: Path, record: Record, name: str) -> bool:
        """False when the name is taken: renaming onto a folder with content fails."""
        save_record(staged / _RECORD, record, _FORMAT)
        try:
            staged.rename(self._root / name)
        except OSError:
            if (self._root / name).exists():
                return False
            raise
        return True

    def remove(self, name: str) -> None:
        with self.staging() as discarded:
            (self._root / name).rename(discarded / name)

    def _sweep(self) -> None:
        """Deletes what a killed process left."""
        for folder in self._root.glob(f"{_STAGING}*"):
            with contextlib.suppress(OSError):
                if time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                    shutil.rmtree(folder)
