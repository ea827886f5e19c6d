"""Runs helper programs: short ones for their output, and a build's long steps into a log."""

import contextlib
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from stoker.errors import EngineError
from stoker.files import locked
from stoker.notes import OnProgress, Progress
from stoker.processes import Child

_MAX_OUTPUT_BYTES = 4 * 2**20
_POLL_SECONDS = 0.005

_ERROR = re.compile(
    r"\berror\b[: ]|undefined reference|nvcc fatal|Killed signal|No space left", re.IGNORECASE
)
_NOISE = re.compile(r"^(\[[ \d/%]+\]|g?make.*\*\*\*|ninja: build stopped)| -o \S+ -c ")
_QUOTED_LINES = 12
_GRACE_SECONDS = 3
_HINTS = {
    "Killed signal": "The compiler ran out of memory: try again with `--jobs 1`.",
    "No space left": "Free some space, or set STOKER_HOME to a folder on a larger disk.",
    "unsupported GNU version": "Set CUDAHOSTCXX to a g++ that this CUDA toolkit supports.",
    "CUDA::cublas": "This CUDA toolkit lacks cuBLAS: install its libcublas-dev package.",
    "CUDA::cuda_driver": "This CUDA toolkit lacks the driver's stub: install cuda-driver-dev.",
    "or higher is required": "Upgrade cmake, for example with `pip install cmake`.",
}


@dataclass(frozen=True)
class CommandResult:
    status: int | None
    """The exit status, or None if it was stopped for taking too long or printing too much."""
    output: str


class BuildLog:
    """Runs the steps of a build into one log. A failure quotes the telling lines."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")
        self.path = path

    def run(
        self,
        step: str,
        command: Sequence[str],
        env: Mapping[str, str],
        *,
        hint: str,
        on_line: Callable[[str], None] = lambda line: None,
    ) -> None:
        lines = []
        child = Child(command, output=subprocess.PIPE, env=env)
        assert child.process.stdout is not None
        try:
            with self.path.open("ab", buffering=0) as log:
                log.write(f"$ {shlex.join(command)}\n".encode(errors="replace"))
                for data in child.process.stdout:
                    log.write(data)
                    lines.append(data.decode(errors="replace").rstrip())
                    on_line(lines[-1])
            status = child.process.wait()
        finally:
            _stop(child)
            child.process.stdout.close()
        if status:
            quote = _excerpt(lines)
            hint = next((text for sign, text in _HINTS.items() if sign in quote), hint)
            raise EngineError(f"{step} failed:\n{quote}\n{hint} The whole log is {self.path}.")


def _excerpt(lines: list[str]) -> str:
    """Returns the lines from the first error on, or else the last ones."""
    telling = [line for line in lines if line and not _NOISE.search(line)]
    first = next((n for n, line in enumerate(telling) if _ERROR.search(line)), -_QUOTED_LINES)
    return "\n".join(f"  {line[:300]}" for line in telling[first:][:_QUOTED_LINES])


def capture(
    commands: Sequence[Sequence[str]], timeout: float, env: Mapping[str, str] | None = None
) -> list[CommandResult]:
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
        results = []
        for child, file in running:
            status = child.process.poll()
            child.close()
            file.seek(0)
            output = file.read(_MAX_OUTPUT_BYTES).decode(errors="replace")
            results.append(CommandResult(status, output))
        return results


def exclusive(folder: Path, work: str, on_progress: OnProgress) -> AbstractContextManager[object]:
    """Locks a working folder against other processes, and says so if it has to wait."""
    try:
        return locked(folder / "lock", timeout=0)
    except TimeoutError:
        on_progress(Progress(f"Waiting for another {work} to finish"))
        return locked(folder / "lock")


def _stop(child: Child) -> None:
    """Stops a build with its compilers, to which Ninja gives process groups of their own.

    The polite signal comes first so that make deletes a half-written object file.
    """
    import psutil

    family = []
    try:
        if child.process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = psutil.Process(child.process.pid).children(recursive=True)
            child.terminate()
            psutil.wait_procs(family, timeout=_GRACE_SECONDS)
    finally:
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        child.close()
