"""Running a program that must not outlive stoker."""

import contextlib
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stoker.processes import Child

_MAX_OUTPUT_BYTES = 4 * 2**20
_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class Outcome:
    status: int | None
    """None when it was stopped for taking too long or printing too much."""
    output: str


def capture(
    commands: Sequence[Sequence[str]], timeout: float, env: Mapping[str, str] | None = None
) -> list[Outcome]:
    """Runs the commands side by side. Raises OSError if one cannot be started."""
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        running = []
        for command in commands:
            file = stack.enter_context(tempfile.TemporaryFile())
            child = Child(command, output=file, env=env)
            stack.callback(child.close)
            running.append((child, file))
        while time.monotonic() < deadline:
            unfinished = [(c, file) for c, file in running if c.process.poll() is None]
            if not unfinished or any(file.tell() > _MAX_OUTPUT_BYTES for _, file in unfinished):
                break
            with contextlib.suppress(subprocess.TimeoutExpired):
                unfinished[0][0].process.wait(_POLL_SECONDS)
        outcomes = []
        for child, file in running:
            status = child.process.poll()
            child.close()
            file.seek(0)
            outcomes.append(Outcome(status, file.read(_MAX_OUTPUT_BYTES).decode(errors="replace")))
        return outcomes
