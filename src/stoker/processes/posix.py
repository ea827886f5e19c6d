"""A child in its own process group, led by a shell that kills the group when stoker is gone.

The shell blocks on a pipe whose other end only stoker holds. Unlike Linux's parent-death signal
this works on macOS, from any thread, and reaches what a wrapper script has forked. The separate
group also keeps a terminal's Ctrl-C from the child.
"""

import contextlib
import os
import signal
import subprocess
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

_GUARD = 'trap "" TERM INT HUP; read _; [ -z "$SCRATCH" ] || rm -rf "$SCRATCH"; kill -s KILL 0'
_PIPES = weakref.WeakSet[IO[bytes]]()


def _close_pipes() -> None:
    """A fork of this process, such as a worker of `multiprocessing`, must keep no child alive."""
    for pipe in _PIPES:
        pipe.close()


os.register_at_fork(after_in_child=_close_pipes)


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
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=env,
                process_group=self._guard.pid,
            )
        except BaseException:
            self._guard.communicate()
            raise

    def terminate(self) -> None:
        """Asks the child and its descendants to stop."""
        self._signal_group(signal.SIGTERM)

    def close(self) -> None:
        """Kills whatever is left and waits until its memory is free."""
        if self._guard.returncode is None:
            self._guard.communicate()
        self.process.kill()
        self.process.wait()

    def _signal_group(self, number: signal.Signals) -> None:
        # Until the guard is reaped, its id cannot be given to another group.
        if self._guard.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, number)
