import pytest

from tests.support.commands import stoker
from tests.support.conda import conda_program
from tests.support.server import serving


@pytest.fixture
def weights(models):
    return models["chat"].weights[0]


@pytest.fixture
def start(weights):
    """A server for the one model, on the test's own home."""
    return lambda *flags, **env: serving("-m", weights, "-c", 2048, *flags, env=env)


@pytest.fixture
def stored(weights):
    stoker("import", weights, "chat")


@pytest.fixture(
    params=["embedded", *(pytest.param(name, marks=pytest.mark.full) for name in ("built", "old"))]
)
def engine(request, monkeypatch):
    if request.param == "built":
        monkeypatch.setenv("STOKER_ENGINE", str(request.getfixturevalue("built_engine")))
    elif request.param == "old":
        monkeypatch.setenv("STOKER_ENGINE", str(conda_program("llama-server", "llama.cpp", "9222")))
    return request.param
