"""A child in a job object, which Windows kills when stoker's handle to it closes."""

import ctypes
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from ctypes import wintypes
from pathlib import Path
from typing import IO

assert sys.platform == "win32"

_EXTENDED_LIMIT_INFORMATION = 9
_KILL_ON_JOB_CLOSE = 0x2000
_SET_QUOTA_AND_TERMINATE = 0x0101


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION on 64-bit Windows: 144 bytes."""

    _fields_ = (
        ("time_limits", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("other_limits", ctypes.c_byte * 124),
    )


_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = wintypes.HANDLE
_kernel.OpenProcess.restype = wintypes.HANDLE


class Child:
    """A running program. The folder `scratch` is deleted when it is closed."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        output: IO[bytes] | int,
        env: Mapping[str, str] | None = None,
        scratch: Path | None = None,
    ) -> None:
        self._scratch = scratch
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=env,
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
        )
        self._job = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None))
        limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE)
        _kernel.SetInformationJobObject(
            self._job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)
        )
        process = wintypes.HANDLE(
            _kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, self.process.pid)
        )
        _kernel.AssignProcessToJobObject(self._job, process)
        _kernel.CloseHandle(process)

    def terminate(self) -> None:
        self.process.terminate()

    def close(self) -> None:
        if self._job:
            _kernel.CloseHandle(self._job)
            self._job = wintypes.HANDLE()
        self.process.kill()
        self.process.wait()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
