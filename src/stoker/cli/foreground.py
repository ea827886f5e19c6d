"""Runs an interactive program in stoker's place, while stoker's event loop goes on."""

# asyncio's subprocesses do not report that they were stopped.
# ruff: noqa: ASYNC220

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

_KILLED_BY_SIGNAL = 128
# The input ends without a line only if stoker was killed.
_GUARD = 'read _ || kill "$0"'


if sys.platform == "win32":

    async def run_in_foreground(command: Sequence[str], env: Mapping[str, str]) -> int:
        """Returns the program's exit status."""
        signal.signal(signal.SIGINT, lambda *_: None)
        with subprocess.Popen(command, env=env) as process:
            return await asyncio.to_thread(process.wait)

else:

    async def run_in_foreground(command: Sequence[str], env: Mapping[str, str]) -> int:
        """Runs a program in stoker's place, and returns its exit status as a shell gives it.

        It shares the terminal and the process group, so Ctrl-C and Ctrl-Z reach it directly, and
        it alone decides what they mean. It does not outlive stoker.
        """
        loop = asyncio.get_running_loop()
        keys = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP)

        def relay(number: int) -> None:
            # A second Ctrl-C would end an agent that the first had only interrupted.
            if process.returncode is None and not (number in keys and _owns_terminal()):
                os.kill(process.pid, number)

        for number in (*keys, signal.SIGTERM, signal.SIGHUP):
            loop.add_signal_handler(number, relay, number)
        process = subprocess.Popen(command, env=env)
        guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(process.pid)], stdin=subprocess.PIPE, process_group=0
        )
        status = process.returncode = await asyncio.to_thread(_wait, process.pid)
        guard.communicate(b"\n")
        for number in (*keys, signal.SIGTERM, signal.SIGHUP):
            loop.remove_signal_handler(number)
        return status if status >= 0 else _KILLED_BY_SIGNAL - status

    def _wait(pid: int) -> int:
        """Stops stoker whenever the program stops, since the shell watches only stoker."""
        while os.WIFSTOPPED(status := os.waitpid(pid, os.WUNTRACED)[1]):
            signal.raise_signal(signal.SIGSTOP)
            os.kill(pid, signal.SIGCONT)
        return os.waitstatus_to_exitcode(status)

    def _owns_terminal() -> bool:
        try:
            with open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
                return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
        except OSError:
            return False
