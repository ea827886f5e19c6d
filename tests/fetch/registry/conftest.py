import pytest

from tests.support.registry import running_registry
from tests.support.tokens import Tokens


@pytest.fixture(autouse=True)
def user_home(tmp_path, monkeypatch):
    """Also keeps the developer's own key away from the tests."""
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setattr("stoker.download.http.RETRY_DELAYS", (0, 0, 0))
    return tmp_path / "user"


@pytest.fixture
def guarded(tmp_path):
    """A registry that asks for tokens."""
    with running_registry(tmp_path / "guarded", Tokens()) as registry:
        yield registry
