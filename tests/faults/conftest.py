import contextlib
import tempfile
from pathlib import Path

import pytest

from benchmarks.tiny_model import write_tiny_model
from stoker.fetch.importing import import_model
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from tests.faults.leaks import Watched
from tests.support.server import serving


@pytest.fixture
def weights(tmp_path):
    return write_tiny_model(tmp_path / "tiny.gguf")


@pytest.fixture
def tiny(weights):
    """Stored as `tiny` in the test's own home."""
    return import_model(weights, "tiny", load_settings(), ignore_progress)


@pytest.fixture
def start():
    """A server that must serve on and have leaked nothing by the end of the block."""

    @contextlib.contextmanager
    def start(*flags, **env):
        with tempfile.TemporaryDirectory() as sockets:
            env = {"XDG_RUNTIME_DIR": sockets, **env}
            with serving("-t", 1, *flags, env=env) as server:
                watched = Watched(server.url, server.process, server.log_path)
                watched.begin(Path(sockets))
                yield watched
                if server.process.poll() is None:
                    watched.check_recovery()
            watched.check_that_nothing_is_left()

    return start
