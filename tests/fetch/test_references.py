import pytest

from stoker.fetch.pull import is_pullable
from tests.support.commands import stoker


@pytest.fixture(autouse=True)
def _beside_a_folder(tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)


def test_only_names_are_pulled():
    names = ["llama3:8b", "team/m", "localhost/a/b", "registry:5000/a/b", "hf.co/Org/Repo.v2:Q8_0"]
    paths = ["", "models/typo", "modles/llama/8b", "~/m", "./m", "/m", "C:\\m", "a b"]
    assert list(filter(is_pullable, names + paths)) == names


@pytest.mark.parametrize(("path", "status"), [("models/typo", 1), ("typo.safetensors", 2)])
def test_run_does_not_download_a_mistyped_path(path, status):
    error = stoker("run", path, "Hi", status=status).stderr
    assert path in error
    assert "pulling manifest" not in error
