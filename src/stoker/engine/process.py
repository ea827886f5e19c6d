"""One running engine: started on a private socket, watched, and stopped."""

import asyncio
import contextlib
import math
import os
import re
import secrets
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.engine.environment import inherited
from stoker.engine.kernels import is_fault
from stoker.engine.log import EngineLog
from stoker.engine.watchdog import Watchdog, usage_of
from stoker.errors import EngineError, StokerError
from stoker.processes import Child

# aiohttp takes 0.2 s to import, which is better spent once the engine is loading.
if TYPE_CHECKING:
    import aiohttp

_POLL_SECONDS = 0.01
_PROGRESS_SECONDS = 5
_STOP_GRACE_SECONDS = 3
# A socket's path is limited to about 100 bytes.
_LONGEST_SOCKET_FOLDER = 60
_BATCHES = re.compile(rb"^llamacpp:n_decode_total (\S+)", re.MULTILINE)


class OutOfMemoryError(EngineError):
    """A load failed for lack of memory, so a smaller one may succeed."""


class FaultError(EngineError):
    """A load failed in a way that stoker's kernels may be to blame for."""


class StalledError(EngineError):
    """A load made no progress, which says nothing against its settings."""


class EngineProcess:
    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        log: EngineLog,
        hang_seconds: float = math.inf,
    ) -> None:
        self.log = log
        self._loop = asyncio.get_running_loop()
        self._exited = asyncio.Event()
        self.was_stopped = False
        self._symptom: str | None = None
        self._address = _PrivateAddress()
        try:
            self._child = Child(
                [*command, *self._address.arguments],
                output=log.open(command),
                env={**inherited(os.environ), **env, **self._address.env},
                scratch=self._address.folder,
            )
        except OSError as error:
            log.close()
            raise EngineError(
                f"Cannot start {command[0]}: {error}. `stoker engine list` shows the engines."
            ) from error
        self.watchdog = Watchdog(
            self.pid, hang_seconds, self._is_healthy, self._count_batches, self.kill_as_broken
        )
        threading.Thread(target=self._watch, daemon=True).start()

    @cached_property
    def session(self) -> "aiohttp.ClientSession":
        return self._address.connect()

    @property
    def pid(self) -> int:
        return self._child.process.pid

    @property
    def has_exited(self) -> bool:
        return self._exited.is_set()

    @property
    def has_faulted(self) -> bool:
        return is_fault(self._child.process.returncode)

    async def wait_for_exit(self) -> None:
        await self._exited.wait()

    def resident_bytes(self) -> int:
        return usage_of(self.pid).resident_bytes

    def private_bytes(self) -> int:
        usage = usage_of(self.pid)
        return usage.resident_bytes - usage.mapped_bytes

    def describe_exit(self) -> str:
        if self._symptom:
            return f"The engine {self._symptom}, so it was killed. Its log is {self.log.path}"
        return self.log.explain(self._child.process.returncode)

    async def wait_until_ready(self, stall_seconds: float) -> None:
        """A slow load may take any time; only one that makes no progress is given up."""
        interval = min(_PROGRESS_SECONDS, stall_seconds / 2)
        progress, progressed_at = (0, 0), time.monotonic()
        due = progressed_at + interval
        while not await self._is_healthy():
            if self.has_exited:
                raise self._failure_to_load()
            if (now := time.monotonic()) > due:
                if progress != (progress := (self.log.size(), self.resident_bytes())):
                    progressed_at = now
                elif now - progressed_at >= stall_seconds:
                    raise StalledError(
                        f"The engine made no progress for {stall_seconds:g} s. Raise "
                        f"STOKER_LOAD_TIMEOUT if it needs longer. Its log is {self.log.path}"
                    )
                due = now + interval
            await asyncio.sleep(_POLL_SECONDS)
        self.log.mark_loaded()

    async def stop(self) -> None:
        """Returns once the engine's memory is free."""
        self.was_stopped = not self.has_exited
        self.watchdog.close()
        self._child.terminate()
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._exited.wait(), _STOP_GRACE_SECONDS)
        finally:
            await asyncio.to_thread(self._child.close)
            self.log.close()
            await self.session.close()

    def kill_as_broken(self, symptom: str) -> None:
        """Kills an engine that runs but cannot work. `symptom` is a predicate of "the engine"."""
        self._symptom = symptom
        self._child.process.kill()

    def _failure_to_load(self) -> EngineError:
        if self.log.shows_lack_of_memory(self._child.process.returncode):
            return OutOfMemoryError(self.describe_exit())
        return (FaultError if self.has_faulted else EngineError)(self.describe_exit())

    def _watch(self) -> None:
        self._child.process.wait()
        with contextlib.suppress(RuntimeError):  # The loop may have closed first.
            self._loop.call_soon_threadsafe(self._exited.set)

    async def _is_healthy(self) -> bool:
        import aiohttp

        try:
            async with asyncio.timeout(1), self.session.get("/health") as response:
                return response.status == 200
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def _count_batches(self) -> bytes | None:
        """Older engines answer only between two batches, so this may take as long as one."""
        import aiohttp

        try:
            async with self.session.get("/metrics") as response:
                found = _BATCHES.search(await response.read())
        except aiohttp.ClientError:
            return None
        return found[1] if found else None


class _PrivateAddress:
    """A socket in a folder that only this user can enter; on Windows, a port and a random key."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self.env: dict[str, str] = {}
        self._headers: dict[str, str] = {}
        if sys.platform == "win32":
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            self.arguments = ["--host", "127.0.0.1", "--port", str(port)]
            key = self.env["LLAMA_API_KEY"] = secrets.token_urlsafe()
            self._headers["Authorization"] = f"Bearer {key}"
            self._url = f"http://127.0.0.1:{port}"
        else:
            self.folder = _make_socket_folder()
            self.arguments = ["--host", str(self.folder / "engine.sock")]
            self._url = "http://localhost"

    def connect(self) -> "aiohttp.ClientSession":
        import aiohttp

        # The engine drops idle connections after 5 s, and a POST on a dropped one is not retried.
        connector = (
            aiohttp.UnixConnector(self.arguments[1], limit=0, force_close=True)
            if self.folder
            else aiohttp.TCPConnector(limit=0, force_close=True)
        )
        return aiohttp.ClientSession(
            self._url,
            connector=connector,
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(total=None),  # Prefill can be silent for minutes.
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding", "User-Agent"),
        )


def _make_socket_folder() -> Path:
    """Tries several places, so that one full disk keeps no model from loading."""
    # Cleaners delete old files from /tmp, but leave the runtime folder alone.
    chosen = (os.environ.get(name, "") for name in ("XDG_RUNTIME_DIR", "TMPDIR"))
    for parent in (*chosen, "/tmp", "/dev/shm"):
        if 0 < len(os.fsencode(parent)) <= _LONGEST_SOCKET_FOLDER:
            with contextlib.suppress(OSError):
                return Path(tempfile.mkdtemp(prefix="stoker-", dir=parent)).absolute()
    raise StokerError(
        "No folder takes the engine's socket. Free some space in /tmp, or set TMPDIR."
    )
