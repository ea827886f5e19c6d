import pytest

from stoker.models.store import Store
from stoker.settings import load_settings
from tests.support.ollama_stores import OllamaFolder


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    """Ollama's store, as on a file system that cannot clone."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr("stoker.models.staging.clone", lambda *_: False)
    return OllamaFolder(tmp_path / "ollama")


@pytest.fixture
def store(theirs):
    return Store(load_settings().paths)
