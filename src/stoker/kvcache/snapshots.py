"""The snapshots on disk. Every step is atomic, so several processes may share the folder.

`ID.kv` is the engine's file, and `ID.json`, whose time is that of the last use, makes it a
snapshot. While the engine writes, the file is `ID.PID.part`.

Forgetting a topic first leaves an empty file in the folder `forgotten`, whose time says when, and
then deletes. A server looks for such marks before a save and again after it, so whichever of the
two comes first, nothing that was asked earlier stays on disk.
"""

import contextlib
import os
import shutil
import struct
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

from stoker.errors import StokerError
from stoker.files import NewerFormatError, load_record, save_record
from stoker.kvcache.callers import (
    EVERYTHING,
    covering,
    label_of,
    of_conversation,
    of_model,
    of_weights,
)
from stoker.kvcache.prompts import Trace
from stoker.models.model import Model
from stoker.models.store import Store
from stoker.notes import Note
from stoker.settings import Paths
from stoker.units import GIB, MIB

_FORMAT = 1
_LEFT_FREE = GIB
_LEFT_FREE_SHARE = 0.05
_ABANDONED_SECONDS = 3600
_MARK_SECONDS = 24 * 3600

# The first two checkpoints are at the end of the system prompt, and the last two before the
# latest reply.
_AT_EACH_END = 2
FEWEST_CHECKPOINTS = 2 * _AT_EACH_END
_SPACING = 8192
"""The tokens between the others that are kept, for a client that edits earlier turns."""

# The layout is that of `save_slot_checkpoints` in llama.cpp's server-context.cpp.
_LIST = b"SCKP\1\0\0\0"
_DRAFT_STATE = b"SDFT"
_COUNT, _POSITION, _LENGTH = struct.Struct("<I"), struct.Struct("<q8x"), struct.Struct("<Q")
_BUFFERS = 3


@dataclass(frozen=True)
class Snapshot:
    """The record of a saved slot."""

    id: str
    model: str
    weights: str
    """The model's `identity`."""
    key: str
    """Equal for launches that compute the same state from the same tokens."""
    scope: str
    """Who may use it, and with which adapters."""
    tokens: int
    size: int
    token_seconds: float
    """What the prefill of one token took."""
    lifetime: float | None
    """Seconds from its last use; None for ever."""
    trace: Trace = field(repr=False)
    checksum: str = ""
    used_at: float = 0
    author: str = ""
    """The owner who asked, also where all keys share one scope. Older records lack it."""
    conversation: str = ""

    @property
    def owner(self) -> str:
        return self.scope.partition(" ")[0]

    @property
    def topics(self) -> set[str]:
        return covering(self.model, self.weights, self.author or self.owner, self.conversation)

    def has_expired(self, now: float) -> bool:
        return self.lifetime is not None and now - self.used_at > self.lifetime


def surplus(
    snapshots: Iterable[Snapshot], budget: int, lifetime: float, now: float
) -> list[Snapshot]:
    """Returns the expired, and the least recently used until the others fit the budget."""
    going, total = [], 0
    for snapshot in sorted(snapshots, key=lambda each: -each.used_at):
        has_expired = snapshot.has_expired(now) or now - snapshot.used_at > lifetime
        total += 0 if has_expired else snapshot.size
        if has_expired or total > budget:
            going.append(snapshot)
    return going


class Folder:
    """The folder of snapshots. Everything here blocks, and none of it needs a running server."""

    def __init__(self, paths: Paths) -> None:
        self.path = paths.conversations
        self._marks = self.path.with_name("forgotten")
        self._read: dict[str, Snapshot] = {}

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.path.stat().st_mode & 0o077:
            self.path.chmod(0o700)

    def state(self, snapshot: Snapshot) -> Path:
        return self.path / f"{snapshot.id}.kv"

    def changed_at(self) -> int:
        try:
            return self.path.stat().st_mtime_ns
        except OSError:
            return 0

    def snapshots(self) -> list[Snapshot]:
        """Returns those that can be read, the most recently used first."""
        found = {}
        for path in self.path.glob("*.json"):
            with contextlib.suppress(OSError, StokerError):
                snapshot = self._read.get(path.stem) or load_record(path, Snapshot, _FORMAT)
                if snapshot and snapshot.id == path.stem:
                    found[path.stem] = replace(snapshot, used_at=path.stat().st_mtime)
        self._read = found
        return sorted(found.values(), key=lambda snapshot: -snapshot.used_at)

    def has_room(self, size: int) -> bool:
        disk = shutil.disk_usage(self.path)
        return disk.free - size > min(_LEFT_FREE, disk.total * _LEFT_FREE_SHARE)

    def begin(self, snapshot_id: str) -> Path:
        """Creates the file for the engine to fill, which would make it readable by all."""
        self.create()
        part = self.path / f"{snapshot_id}.{os.getpid()}.part"
        part.touch(0o600)
        return part

    def commit(self, part: Path, snapshot: Snapshot, has_checkpoints: bool = False) -> Snapshot:
        if part.stat().st_size != snapshot.size:
            raise StokerError("The file is shorter than the engine says; the disk may be full.")
        if has_checkpoints:
            thin_checkpoints(part)  # Before the flush, so that what is dropped spares the disk.
        with part.open("r+b") as file:
            os.fsync(file.fileno())
        snapshot = replace(snapshot, size=part.stat().st_size, checksum=_checksum(part))
        try:
            part.replace(self.state(snapshot))
            save_record(self._record(snapshot), snapshot, _FORMAT)
        except OSError:
            self.remove([snapshot])
            raise
        return snapshot

    def signature(self, snapshot: Snapshot) -> tuple[int, int] | None:
        """Returns a value that changes when the file does."""
        try:
            status = self.state(snapshot).stat()
        except OSError:
            return None
        return status.st_size, status.st_ctime_ns

    def is_intact(self, snapshot: Snapshot) -> bool:
        """The engine aborts on a short file, and reads flipped bytes without complaint."""
        path = self.state(snapshot)
        try:
            return path.stat().st_size == snapshot.size and _checksum(path) == snapshot.checksum
        except OSError:
            return False

    def touch(self, snapshot: Snapshot) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._record(snapshot))

    def remove(self, snapshots: Iterable[Snapshot]) -> None:
        for snapshot in snapshots:
            self._record(snapshot).unlink(missing_ok=True)
            self.state(snapshot).unlink(missing_ok=True)

    def forget(self, *topics: str) -> list[Snapshot]:
        """Deletes their snapshots, and keeps every server from saving what it has of them."""
        self._mark(*topics)
        going = [each for each in self.snapshots() if not each.topics.isdisjoint(topics)]
        self.remove(going)
        return going

    def has_forgotten(self, topics: Iterable[str], asked_at: float) -> bool:
        """Whether a topic was forgotten since `asked_at`. What predates all marks was."""
        for topic in topics:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                if (self._marks / label_of(topic)).stat().st_mtime >= asked_at:
                    return True
        return time.time() - asked_at > _MARK_SECONDS

    def give_up(self, key: str) -> None:
        """Notes that the engine of such a launch cannot use snapshots, until the mark is swept."""
        self._mark(f"launch {key}")

    def given_up_at(self, key: str) -> float | None:
        return self.marks().get(label_of(f"launch {key}"))

    def marks(self) -> dict[str, float]:
        """Returns when each topic was last forgotten, by its `label_of`."""
        times = {}
        with contextlib.suppress(OSError):
            for mark in self._marks.iterdir():
                with contextlib.suppress(FileNotFoundError):  # A sweep has just removed it.
                    times[mark.name] = mark.stat().st_mtime
        return times

    def clear(self) -> list[Snapshot]:
        """Forgets everything, with what is being written or cannot be read."""
        removed = self.forget(EVERYTHING)
        for path in self.path.glob("*"):
            if not path.is_dir():
                path.unlink(missing_ok=True)
        return removed

    def sweep(self) -> None:
        """Removes what killed processes left, snapshots whose record is damaged, and old marks."""
        for mark in self._marks.glob("*"):
            with contextlib.suppress(OSError):
                if time.time() - mark.stat().st_mtime > _MARK_SECONDS:
                    mark.unlink()
        for path in self.path.glob("*"):
            with contextlib.suppress(OSError):
                if self._is_stray(path):
                    path.unlink()
                    path.with_suffix(".kv").unlink(missing_ok=True)

    def _mark(self, *topics: str) -> None:
        now = time.time()
        with contextlib.suppress(OSError):  # A disk that takes no empty file takes no snapshot.
            self._marks.mkdir(mode=0o700, parents=True, exist_ok=True)
            for mark in (self._marks / label_of(topic) for topic in topics):
                mark.touch(0o600)
                os.utime(mark, (now, now))  # The file system's own clock is coarser.

    def _record(self, snapshot: Snapshot) -> Path:
        return self.path / f"{snapshot.id}.json"

    def _is_stray(self, path: Path) -> bool:
        written = path.stat().st_mtime
        if path.suffix == ".json":
            return path.stem not in self._read and _is_damaged(path)
        if path.suffix == ".part" and not _has_writer(path, written):
            return True
        return not path.with_suffix(".json").exists() and time.time() - written > _ABANDONED_SECONDS


def forget_conversation(paths: Paths, name: str, owner: str | None = None) -> int:
    """Returns how many snapshots it had. Without an owner, those of every key go."""
    return len(Folder(paths).forget(of_conversation(label_of(name), owner)))


def forget_model(paths: Paths, name: str, model: Model | None) -> list[Snapshot]:
    """Deletes those made under the name, or from the model's weights under any other."""
    by_weights = [of_weights(model.identity)] if model else []
    return Folder(paths).forget(of_model(name), *by_weights)


def remove_model(paths: Paths, name: str) -> list[Note]:
    """Removes a model with its conversations, but for those of another name for its weights."""
    store, model = Store(paths), None
    with contextlib.suppress(StokerError):  # A damaged model can be removed.
        model = store.find(name)
    notes = store.remove(name)
    if model and any(other.identity == model.identity for other in store.models()):
        model = None
    forget_model(paths, name, model)
    return notes


def _is_damaged(record: Path) -> bool:
    try:
        load_record(record, Snapshot, _FORMAT)
    except StokerError as error:
        return not isinstance(error, NewerFormatError)
    return False


def _has_writer(part: Path, written: float) -> bool:
    import psutil

    try:
        return psutil.Process(int(part.stem.rpartition(".")[2])).create_time() <= written
    except (ValueError, psutil.Error):
        return False


def _checksum(path: Path) -> str:
    import xxhash

    digest, block = xxhash.xxh3_128(), memoryview(bytearray(MIB))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(block):
            digest.update(block[:size])
    return digest.hexdigest()


class _Checkpoint(NamedTuple):
    tokens: int
    start: int
    end: int


def thin_checkpoints(path: Path) -> None:
    """Drops most checkpoints from a saved slot, in place. A file of another layout is left alone.

    A hybrid or sliding-window model can go on only from its last token or from a checkpoint, which
    is a copy of the state that cannot be rewound. Each turn adds two or three, and the engine
    appends them all to its file.
    """
    with path.open("r+b") as file:
        size, found = path.stat().st_size, list[_Checkpoint]()
        offset = 0
        while not found and (offset := _after(file, _LIST, offset)):
            found = _read_list(file, offset, size)
        if len(kept := _worth_keeping(found)) == len(found):
            return
        file.seek(offset)
        offset += file.write(_COUNT.pack(len(kept)))
        for start, end in (*((each.start, each.end) for each in kept), (found[-1].end, size)):
            _move(file, start, end, offset)
            offset += end - start
        file.truncate(offset)


def _worth_keeping(checkpoints: list[_Checkpoint]) -> list[_Checkpoint]:
    kept, others = checkpoints[:_AT_EACH_END], checkpoints[_AT_EACH_END:]
    for checkpoint in others[:-_AT_EACH_END]:
        if checkpoint.tokens > kept[-1].tokens + _SPACING:
            kept.append(checkpoint)
    return kept + others[-_AT_EACH_END:]


def _after(file: BinaryIO, marker: bytes, offset: int) -> int:
    """Returns where the next marker ends, or 0. Nothing in the file says where the list is."""
    file.seek(offset)
    while len(block := file.read(MIB)) >= len(marker):
        if (at := block.find(marker)) >= 0:
            return file.tell() - len(block) + at + len(marker)
        file.seek(1 - len(marker), os.SEEK_CUR)
    return 0


def _read_list(file: BinaryIO, offset: int, size: int) -> list[_Checkpoint]:
    """Returns none unless the lengths add up, since the marker may be chance bytes of the state."""

    def read(field: struct.Struct) -> int:
        return int(field.unpack(file.read(field.size))[0])

    found = []
    file.seek(offset)
    try:
        for _ in range(read(_COUNT)):
            start, tokens = file.tell(), read(_POSITION)
            for _ in range(_BUFFERS):
                if (length := read(_LENGTH)) > size - file.tell():
                    return []
                file.seek(length, os.SEEK_CUR)
            found.append(_Checkpoint(tokens, start, file.tell()))
    except struct.error:
        return []
    return found if file.read(len(_DRAFT_STATE)) in (b"", _DRAFT_STATE) else []


def _move(file: BinaryIO, start: int, end: int, target: int) -> None:
    for offset in range(start, end, MIB) if target < start else ():
        file.seek(offset)
        block = file.read(min(MIB, end - offset))
        file.seek(target + offset - start)
        file.write(block)
