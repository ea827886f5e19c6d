"""A server's use of the snapshot folder, off the event loop and within its limits."""

import asyncio
import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from stoker.errors import StokerError
from stoker.runtime.warm.folder import Folder
from stoker.runtime.warm.snapshots import Snapshot, surplus
from stoker.settings import Settings

log = logging.getLogger("stoker")

_SWEEP_SECONDS = (1, 3600)


class Vault:
    def __init__(self, settings: Settings) -> None:
        self.folder = Folder(settings.paths)
        self.budget = settings.cache_size
        self.lifetime = settings.cache_expiry
        self.misses = Counter[str]()
        """For each key, the restores in a row that the engine made no use of."""
        self._listed: list[Snapshot] = []
        self._listed_at: int | None = None
        self._commits: dict[str, tuple[Snapshot, asyncio.Task[Snapshot | None]]] = {}
        self._in_use: set[str] = set()
        self._evicting = threading.Lock()

    async def snapshots(self, key: str) -> list[Snapshot]:
        """With those that are still being committed. One `stat`, unless the folder has changed."""
        pending = {name: snapshot for name, (snapshot, _) in self._commits.items()}
        if self._listed_at != (changed_at := self.folder.changed_at()):
            self._listed = await asyncio.to_thread(self.folder.snapshots) if changed_at else []
            self._listed_at = changed_at
        known = {snapshot.id: snapshot for snapshot in self._listed} | pending
        oldest = time.time() - self.lifetime
        return [each for each in known.values() if each.key == key and each.used_at >= oldest]

    def commit(
        self, part: Path, snapshot: Snapshot, replaced: Collection[Snapshot], asked_at: float
    ) -> None:
        """In the background: nothing but a restore of this snapshot waits for the disk."""

        async def work() -> Snapshot | None:
            try:
                for older in replaced:
                    await self.committed(older)
                return await asyncio.to_thread(self._commit, part, snapshot, replaced, asked_at)
            except (OSError, StokerError) as error:
                log.warning("A conversation with %s was not saved: %s", snapshot.model, error)
                return None
            finally:
                self._listed_at = None
                del self._commits[snapshot.id]

        self._commits[snapshot.id] = snapshot, asyncio.create_task(work())

    async def committed(self, snapshot: Snapshot) -> Snapshot | None:
        """With its checksum; None if it was lost."""
        if snapshot.checksum:
            return snapshot
        if snapshot.id in self._commits:
            return await asyncio.shield(self._commits[snapshot.id][1])
        return next((s for s in await self.snapshots(snapshot.key) if s.id == snapshot.id), None)

    async def settle(self) -> None:
        if self._commits:
            await asyncio.wait([task for _, task in self._commits.values()])

    @contextlib.contextmanager
    def using(self, snapshot: Snapshot) -> Iterator[None]:
        self._in_use.add(snapshot.id)
        self.folder.touch(snapshot)
        self._listed_at = None
        try:
            yield
        finally:
            self._in_use.discard(snapshot.id)

    async def drop(self, snapshot: Snapshot, reason: str) -> None:
        log.warning("Dropped a saved conversation with %s: %s.", snapshot.model, reason)
        with contextlib.suppress(OSError):
            await asyncio.to_thread(self.folder.remove, [snapshot])
        self._listed_at = None

    async def keep_tidy(self) -> None:
        """Until it is cancelled."""
        shortest, longest = _SWEEP_SECONDS
        while True:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(self._tidy)
            await asyncio.sleep(min(max(self.lifetime / 2, shortest), longest))

    def _commit(
        self, part: Path, snapshot: Snapshot, replaced: Collection[Snapshot], asked_at: float
    ) -> Snapshot | None:
        try:
            snapshot = self.folder.commit(part, snapshot)
        finally:
            part.unlink(missing_ok=True)
        if self.folder.has_forgotten(snapshot.topics, asked_at):
            self.folder.remove([snapshot])
            return None
        self.folder.remove(older for older in replaced if older.id not in self._in_use)
        self._tidy()
        return snapshot

    def _tidy(self) -> None:
        with self._evicting:
            going = surplus(self.folder.snapshots(), self.budget, self.lifetime, time.time())
            self.folder.remove(snapshot for snapshot in going if snapshot.id not in self._in_use)
            self.folder.sweep()
