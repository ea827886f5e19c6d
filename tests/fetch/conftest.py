import pytest

from tests.support.hub import FileHost, Hub, serving


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.fixture
def hub(cache, tmp_path, monkeypatch):
    """A local Hub behind HF_ENDPOINT, with none of the developer's own login."""
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    # Patched before the variable is set: huggingface_hub reads variables once, on import.
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("stoker.download.http.RETRY_DELAYS", (0, 0, 0))
    with serving(FileHost()) as cdn, serving(Hub(cdn)) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub
        cdn.resume.set()
