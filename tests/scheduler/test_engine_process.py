"""Supervision of engines that misbehave in ways the real one does not on demand."""

import asyncio
import sys

import psutil
import pytest

from stoker.engine.log import EngineLog
from stoker.engine.process import EngineProcess
from stoker.errors import EngineError
from tests.support.server import wait_until


def load(tmp_path, command, stall_seconds=60):
    async def attempt():
        process = EngineProcess(command, {}, EngineLog(tmp_path))
        try:
            await process.wait_until_ready(stall_seconds)
        finally:
            await process.stop()

    with pytest.raises(EngineError) as failure:
        asyncio.run(attempt())
    return str(failure.value)


@pytest.mark.full
def test_a_stalled_wrapper_that_ignores_sigterm_is_killed_with_what_it_forked(tmp_path):
    script = f"trap '' TERM; sleep 60 & echo $! > '{tmp_path}/pid'; wait"
    assert "no progress" in load(tmp_path, ["sh", "-c", script], stall_seconds=0.3)
    forked = int((tmp_path / "pid").read_text())

    def is_gone():
        try:
            return psutil.Process(forked).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(is_gone, 10)


def test_a_signal_is_named_with_its_likely_cause(tmp_path):
    assert "SIGILL; it was compiled for another CPU" in load(tmp_path, ["sh", "-c", "kill -ILL $$"])


def test_output_without_error_lines_is_quoted_from_its_end(tmp_path):
    message = load(tmp_path, [sys.executable, "-c", "print('libfoo.so: cannot open'); exit(127)"])
    assert "status 127.\n  libfoo.so: cannot open\n" in message


def test_a_missing_program(tmp_path):
    assert "Cannot start" in load(tmp_path, [str(tmp_path / "absent")])
