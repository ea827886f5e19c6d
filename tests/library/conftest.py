import pytest

from benchmarks.tiny_model import write_tiny_model
from tests.support.commands import stoker
from tests.support.server import serving


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="session")
def tiny_home(tiny):
    """A STOKER_HOME with the models `tiny` and `vectors`."""
    env = {"STOKER_HOME": tiny.with_name("home")}
    stoker("import", tiny, "tiny", env=env)
    stoker("import", write_tiny_model(tiny.with_name("v.gguf"), embeds=True), "vectors", env=env)
    return env["STOKER_HOME"]


@pytest.fixture(scope="module")
def server(tiny_home):
    # The engine's RAM cache would hide a bad order of requests.
    with serving("--cache-ram", 0, env={"STOKER_HOME": tiny_home}) as running:
        yield running


@pytest.fixture
def joined(server, monkeypatch):
    """The test's own home is empty, so only the running server can answer for a name."""
    monkeypatch.setenv("STOKER_HOST", server.url)
    return server
