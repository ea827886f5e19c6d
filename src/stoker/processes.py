"""Starts child processes that never outlive stoker, even when it is killed with SIGKILL.

On Windows a child is in a job object, which the system kills when stoker's handle to it closes.
Elsewhere it is in a process group of its own, led by a shell that blocks on a pipe whose other end
only stoker holds, and then kills the group. Unlike Linux's parent-death signal this works on macOS,
from any thread, and reaches what a wrapper script has forked. The separate group also keeps a
terminal's Ctrl-C from the child.
"""

import contextlib
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

_Start = Callable[..., subprocess.Popen[bytes]]


class Child:
    """A running program. The folder `scratch` is deleted when it is closed or stoker dies."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        output: IO[bytes] | int,
        env: Mapping[str, str] | None = None,
        scratch: Path | None = None,
    ) -> None:
        def start(**options: Any) -> subprocess.Popen[bytes]:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=env,
                **options,
            )

        self._group = _Group(start, scratch)
        self.process = self._group.process

    def terminate(self) -> None:
        """Asks the child and its descendants to stop."""
        self._group.terminate()

    def close(self) -> None:
        """Kills whatever is left and waits until its memory is free."""
        self._group.kill()
        self.process.kill()
        self.process.wait()


if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    _EXTENDED_LIMIT_INFORMATION = 9
    _KILL_ON_JOB_CLOSE = 0x2000
    _SET_QUOTA_AND_TERMINATE = 0x0101

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateJobObjectW.restype = wintypes.HANDLE
    _kernel.OpenProcess.restype = wintypes.HANDLE

    class _JobLimits(ctypes.Structure):
        """JOBOBJECT_EXTENDED_LIMIT_INFORMATION on 64-bit Windows: 144 bytes."""

        _fields_ = (
            ("time_limits", ctypes.c_int64 * 2),
            ("flags", wintypes.DWORD),
            ("other_limits", ctypes.c_byte * 124),
        )

    class _Group:
        def __init__(self, start: _Start, scratch: Path | None) -> None:
            """There is no `scratch` here, since only a Unix socket needs a folder."""
            self.process = start(creationflags=subprocess.CREATE_NEW_PROCESS_GROUP)
            self._job = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None))
            limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE)
            _kernel.SetInformationJobObject(
                self._job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)
            )
            handle = wintypes.HANDLE(
                _kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, self.process.pid)
            )
            _kernel.AssignProcessToJobObject(self._job, handle)
            _kernel.CloseHandle(handle)

        def terminate(self) -> None:
            self.process.terminate()

        def kill(self) -> None:
            if self._job:
                _kernel.CloseHandle(self._job)
                self._job = wintypes.HANDLE()

else:
    _GUARD = 'trap "" TERM INT HUP; read _; [ -z "$SCRATCH" ] || rm -rf "$SCRATCH"; kill -s KILL 0'
    _PIPES = weakref.WeakSet[IO[bytes]]()

    def _close_pipes() -> None:
        """A fork of stoker, such as a worker of `multiprocessing`, must keep no child alive."""
        for pipe in _PIPES:
            pipe.close()

    os.register_at_fork(after_in_child=_close_pipes)

    class _Group:
        def __init__(self, start: _Start, scratch: Path | None) -> None:
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.environ.get("PATH", os.defpath), "SCRATCH": str(scratch or "")},
                process_group=0,
            )
            assert self._guard.stdin is not None
            _PIPES.add(self._guard.stdin)
            try:
                self.process = start(process_group=self._guard.pid)
            except BaseException:
                self.kill()
                raise

        def terminate(self) -> None:
            # Until the guard is reaped, its id cannot be given to another group.
            if self._guard.returncode is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._guard.pid, signal.SIGTERM)

        def kill(self) -> None:
            if self._guard.returncode is None:
                self._guard.communicate()
