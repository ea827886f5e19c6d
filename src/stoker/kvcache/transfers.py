"""Saves and restores one engine's slots, through the server's store of snapshots.

A transfer that fails is logged, and never fails a request.
"""

import asyncio
import contextlib
import logging
import math
import secrets
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from stoker.errors import EngineError, StokerError
from stoker.kvcache.callers import EVERYTHING, covering, of_model, of_weights
from stoker.kvcache.prompts import PromptDigest
from stoker.kvcache.slots import SHORT, Costs, Restore, Save, Slot
from stoker.kvcache.snapshots import Folder, Snapshot, surplus
from stoker.models.model import Model
from stoker.settings import Settings
from stoker.units import GIB, format_bytes

log = logging.getLogger("stoker")

EngineCall = Callable[[str, object], Awaitable[Any]]
"""Posts a body to one of the engine's routes, and returns the reply."""

_SWEEP_SECONDS = (1, 3600)
_NOT_SUPPORTED = 501
_CHECKED_AHEAD_BYTES = 2 * GIB
_MOST_MISSES = 3
_LEAST_USE = 1 / 4
_OF_NO_USE = "the engine makes no use of them for this model. A newer one may."
# The engine's count lacks the last token generated, and an estimate may be off.
_NEARLY_ALL = 0.95


class SnapshotStore:
    """A server's use of the snapshot folder, off the event loop and within its limits."""

    def __init__(self, settings: Settings) -> None:
        self.folder = Folder(settings.paths)
        self.budget = settings.cache_size
        self.lifetime = settings.cache_expiry
        self.misses = Counter[tuple[str, int | None]]()
        """The restores in a row that the engine made no use of, by key and `branch_from`."""
        self.given_up_at: dict[str, float] = {}
        """When each key's snapshots proved to be of no use."""
        self._listed: list[Snapshot] = []
        self._listed_at: int | None = None
        self._commits: dict[str, tuple[Snapshot, asyncio.Task[Snapshot | None]]] = {}
        self._in_use: set[str] = set()
        self._evicting = threading.Lock()

    async def snapshots(self, key: str) -> list[Snapshot]:
        """Lists a launch's snapshots, with those being committed. Mostly it costs one `stat`."""
        pending = {name: snapshot for name, (snapshot, _) in self._commits.items()}
        if self._listed_at != (changed_at := self.folder.changed_at()):
            self._listed = await asyncio.to_thread(self.folder.snapshots) if changed_at else []
            self._listed_at = changed_at
        known = {snapshot.id: snapshot for snapshot in self._listed} | pending
        oldest = time.time() - self.lifetime
        return [each for each in known.values() if each.key == key and each.used_at >= oldest]

    def commit(
        self,
        part: Path,
        snapshot: Snapshot,
        replaced: Collection[Snapshot],
        asked_at: float,
        costs: Costs,
    ) -> None:
        """Commits in the background: only a restore of this snapshot waits for the disk."""

        def write() -> Snapshot | None:
            try:
                written = self.folder.commit(part, snapshot, costs.has_checkpoints)
            finally:
                part.unlink(missing_ok=True)
            costs.stored(written)
            if self.folder.has_forgotten(written.topics, asked_at):
                self.folder.remove([written])
                return None
            self.folder.remove(older for older in replaced if older.id not in self._in_use)
            self._tidy()
            return written

        async def work() -> Snapshot | None:
            try:
                for older in replaced:
                    await self.committed(older)
                return await asyncio.to_thread(write)
            except (OSError, StokerError) as error:
                log.warning("A conversation with %s was not saved: %s", snapshot.model, error)
                return None
            finally:
                self._listed_at = None
                del self._commits[snapshot.id]

        self._commits[snapshot.id] = snapshot, asyncio.create_task(work())

    async def committed(self, snapshot: Snapshot) -> Snapshot | None:
        """Returns the snapshot with its checksum once it is on disk, or None if it was lost."""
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
        """Enforces the budget and the expiry now and then, until it is cancelled."""
        shortest, longest = _SWEEP_SECONDS
        while True:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(self._tidy)
            await asyncio.sleep(min(max(self.lifetime / 2, shortest), longest))

    def _tidy(self) -> None:
        with self._evicting:
            going = surplus(self.folder.snapshots(), self.budget, self.lifetime, time.time())
            self.folder.remove(snapshot for snapshot in going if snapshot.id not in self._in_use)
            self.folder.sweep()


class Transfers:
    """Carries out the slot table's steps. Each returns whether it was done."""

    def __init__(
        self,
        store: SnapshotStore,
        key: str,
        model: Model,
        call: EngineCall,
        costs: Costs,
        isolates: bool = False,
    ) -> None:
        """`isolates` says that the engine serves several scopes."""
        self._isolates = isolates
        self.model = model
        self._store = store
        self._key = key
        self._call = call
        self._costs = costs
        self._is_supported = True
        self._checks: dict[str, tuple[object, asyncio.Future[bool]]] = {}
        self._last_complaint = ""
        if at := store.folder.given_up_at(key):
            store.given_up_at.setdefault(key, at)
        if not self.are_useful:
            self._complain(_OF_NO_USE)

    @property
    def are_useful(self) -> bool:
        """After giving up, it tries again in a day, or once the model's cache is cleared."""
        if at := self._store.given_up_at.get(self._key):
            topics = EVERYTHING, of_model(self.model.name), of_weights(self.model.identity)
            return self._is_supported and self._store.folder.has_forgotten(topics, at)
        return self._is_supported

    async def snapshots(self) -> list[Snapshot]:
        return await self._store.snapshots(self._key) if self.are_useful else []

    async def snapshots_for(self, prompt: PromptDigest) -> list[Snapshot]:
        """Lists the snapshots, but for those where the same branch has made restores useless."""
        misses, listed = self._store.misses, await self.snapshots()
        return [s for s in listed if misses[self._case(s, prompt)] < _MOST_MISSES]

    async def check_ahead(self) -> None:
        """Checksums the latest snapshots while the engine loads, which also caches them."""
        total = 0
        for listed in await self.snapshots():
            total += listed.size
            if snapshot := await self._store.committed(listed):
                await asyncio.shield(self._check(snapshot))
            if total > _CHECKED_AHEAD_BYTES:
                return

    async def save(self, step: Save) -> bool:
        part = None
        try:
            if not self._is_forgotten(step) and self._admits(self._costs.size(step.content.tokens)):
                part = self._store.folder.begin(secrets.token_hex(8))
                reply = await self._act(step.slot, "save", part.name)
                self._costs.copied(reply["n_written"], reply["timings"]["save_ms"] / 1000)
                tokens, size = reply["n_saved"], reply["n_written"]
                is_wanted = tokens >= SHORT and step.is_confirmed_by(tokens)
                kept = min(size, self._costs.size(tokens)) if self._costs.has_checkpoints else size
                if is_wanted and self._admits(kept, is_written=True):
                    await self._commit(part, step, tokens, size)
                    part = None
                    return True
        except (OSError, StokerError) as error:
            self._complain(str(error))
        finally:
            with contextlib.suppress(OSError):
                if part:
                    part.unlink()
        return False

    async def erase(self, slot: Slot) -> bool:
        try:
            await self._act(slot, "erase")
        except StokerError:
            return False
        return True

    async def restore(self, step: Restore, has_room: bool) -> bool:
        """`has_room` tells a bad file from a lack of cells, which the engine refuses alike."""
        store = self._store
        if (snapshot := await store.committed(step.snapshot)) is None:
            return False
        with store.using(snapshot):
            is_intact = await self._check(snapshot)
            self._checks.pop(snapshot.id, None)
            if not is_intact:
                await store.drop(snapshot, "its file is damaged or gone")
                return False
            try:
                reply = await self._act(step.slot, "restore", store.folder.state(snapshot).name)
            except StokerError as error:
                if isinstance(error, EngineError) or (has_room and self._is_supported):
                    await store.drop(snapshot, "the engine could not restore it")
                return False
        seconds = reply["timings"]["restore_ms"] / 1000
        self._costs.copied(snapshot.size, seconds)
        self._costs.stored(snapshot)
        log.info("Restored %d tokens for %s in %.2f s", snapshot.tokens, self.model.name, seconds)
        return True

    def judge(self, restored: Snapshot, prompt: PromptDigest, reused: int) -> None:
        """Counts useless restores: with no checkpoint in the shared text, a prefill begins anew.

        Misses on later turns end all saving. Those on a shared prefix count for that prefix alone.
        A client can word a prompt so that it misses, so among several scopes each counts alone.
        """
        misses, case = self._store.misses, self._case(restored, prompt)
        if reused >= restored.tokens * prompt.share_of(restored.trace) * _LEAST_USE:
            del misses[case]
            return
        misses[case] += 1
        if case == (self._key, None) and misses[case] >= _MOST_MISSES:
            del misses[case]
            self._store.given_up_at[self._key] = time.time()
            self._complain(_OF_NO_USE)
            if not reused:  # Or else the prompts are at fault, and the next server's may not be.
                self._store.folder.give_up(self._key)

    async def quarantine(self, snapshot: Snapshot) -> None:
        await self._store.drop(snapshot, "the engine died after restoring it")

    def _case(self, snapshot: Snapshot, prompt: PromptDigest) -> tuple[str, int | None]:
        key = f"{self._key} {snapshot.scope}" if self._isolates else self._key
        return key, prompt.branch_from(snapshot.trace)

    def _check(self, snapshot: Snapshot) -> asyncio.Future[bool]:
        folder = self._store.folder
        signature = folder.signature(snapshot)
        if snapshot.id not in self._checks or self._checks[snapshot.id][0] != signature:
            check = asyncio.get_running_loop().run_in_executor(None, folder.is_intact, snapshot)
            self._checks[snapshot.id] = signature, check
        return self._checks[snapshot.id][1]

    def _is_forgotten(self, step: Save) -> bool:
        caller = step.content.caller
        topics = covering(self.model.name, self.model.identity, caller.owner, caller.conversation)
        return self._store.folder.has_forgotten(topics, caller.asked_at)

    def _admits(self, size: int, is_written: bool = False) -> bool:
        folder, budget = self._store.folder, self._store.budget
        folder.create()
        if size > budget:
            self._complain(f"one is over STOKER_CACHE_SIZE, {format_bytes(budget)}. Raise it.")
        elif not (is_written or folder.has_room(size)):
            self._complain(f"the disk of {folder.path} is nearly full. Free some space.")
        else:
            return self.model.weights[0].exists()  # Or it was removed while it was loaded.
        return False

    async def _commit(self, part: Path, step: Save, tokens: int, size: int) -> None:
        content, lifetime = step.content, self._store.lifetime
        is_whole = tokens >= content.tokens * _NEARLY_ALL
        trace = content.trace if is_whole else content.trace.truncated_to(tokens / content.tokens)
        snapshot = Snapshot(
            id=part.name.partition(".")[0],
            model=self.model.name,
            weights=self.model.identity,
            key=self._key,
            scope=step.scope,
            tokens=tokens,
            size=size,
            token_seconds=self._costs.token_seconds,
            lifetime=None if lifetime == math.inf else lifetime,
            trace=trace,
            used_at=time.time(),
            author=content.caller.owner,
            conversation=content.caller.conversation,
        )
        earlier = [
            older
            for older in await self.snapshots()
            if older.scope == step.scope and (is_whole or older.tokens <= tokens)
            if content.prompt and content.prompt.continues(older.trace)
        ]
        self._store.commit(part, snapshot, earlier, content.caller.asked_at, self._costs)
        self._last_complaint = ""

    async def _act(self, slot: Slot, action: str, filename: str = "") -> Any:
        try:
            return await self._call(f"/slots/{slot.number}?action={action}", {"filename": filename})
        except StokerError as error:
            # As older engines answer once a projector is loaded.
            self._is_supported &= getattr(error, "status", None) != _NOT_SUPPORTED
            raise

    def _complain(self, reason: str) -> None:
        if reason != self._last_complaint:
            log.warning("Conversations with %s are not being saved: %s", self.model.name, reason)
        self._last_complaint = reason
