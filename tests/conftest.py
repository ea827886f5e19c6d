"""Every test gets an empty STOKER_HOME and none of the developer's own settings."""

import os
import signal
import sys

import pytest
from hypothesis import settings

pytest_plugins = [
    "tests.support.pure",
    "tests.support.models",
    "tests.support.engines",
    "tests.support.ollama",
    "tests.support.registry",
]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Container images often set this. Each of the thousand processes that the tests start would then
# compile stoker's source again, which is a third of a server's start.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# A shell's background job ignores SIGINT, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _no_inherited_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [n for n in os.environ if n.startswith(("STOKER_", "OLLAMA_", "LLAMA_"))]:
            patch.delenv(name)
        patch.setenv("STOKER_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("no-ollama")))
        # Nothing can listen on port 0, so no test finds a server that it did not start.
        patch.setenv("STOKER_HOST", "127.0.0.1:0")
        patch.setenv("STOKER_REGISTRY", "http://127.0.0.1:0")
        patch.setenv("STOKER_RELEASES_URL", "http://127.0.0.1:0")
        # Engine threads that spin while they wait are a hundred times slower on a busy machine.
        patch.setenv("OMP_WAIT_POLICY", "passive")
        yield


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "home"))
    return tmp_path / "home"
