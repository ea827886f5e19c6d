import shutil

import pytest

from stoker.errors import NotFoundError, StokerError
from stoker.gguf.model import find_shards
from stoker.models.store import Store
from stoker.settings import load_settings
from tests.support.ggufs import model, projector, shards, write_files
from tests.support.hub import contents, fill_cache


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.fixture
def store(cache):
    return Store(load_settings().paths)


@pytest.mark.parametrize("links", [True, False])
def test_ggufs_are_listed_and_found_in_place(store, cache, home, links):
    files = {"m-Q4_K_M.gguf": model(), **shards("Q8_0/m"), "mmproj-F16.gguf": projector()}
    snapshot = fill_cache(cache, "Org/M-GGUF", files, links=links)
    fill_cache(cache, "Org/Plain", {"model.safetensors": b"x"}, links=links)

    listed = {found.name: found for found in store.models()}

    assert sorted(listed) == ["hf.co/Org/M-GGUF:Q4_K_M", "hf.co/Org/M-GGUF:Q8_0"]
    assert {name: store.find(name.lower()) for name in listed} == listed
    default = store.find("https://huggingface.co/org/m-gguf")
    assert (default.weights, default.origin) == ((snapshot / "m-Q4_K_M.gguf",), "hf-cache")
    sharded = listed["hf.co/Org/M-GGUF:Q8_0"]
    assert find_shards(sharded.weights[0]) == sharded.weights
    assert sharded.projector == snapshot / "mmproj-F16.gguf"
    assert not home.exists()


def test_the_main_revision_wins_and_older_ones_add_their_files(store, cache):
    fill_cache(cache, "o/r", {"m-Q4_0.gguf": model(1)})
    fill_cache(cache, "o/r", {"m-Q4_0.gguf": model(2), "m-Q8_0.gguf": model(3)}, is_main=False)
    assert store.find("hf.co/o/r:Q4_0").weights[0].read_bytes() == model(1)
    assert store.find("hf.co/o/r:Q8_0").weights[0].read_bytes() == model(3)


def test_what_is_not_whole_is_left_out(store, cache):
    first, second = shards("m-Q8_0", 2).items()
    fill_cache(cache, "o/r", dict([first]))
    snapshot = fill_cache(cache, "o/r", {**dict([second]), "m-Q4_0.gguf": model()})
    (snapshot / "m-Q4_0.gguf").resolve().unlink()
    write_files(
        cache, {"version.txt": b"1", "models--o--stray": b"", "models--o--x/refs/main": b""}
    )
    assert store.models() == []
    with pytest.raises(NotFoundError, match=r"stoker pull hf\.co/o/r:Q8_0"):
        store.find("hf.co/o/r:Q8_0")


def test_rm_leaves_the_cache_and_says_how_to_clear_it(store, cache):
    fill_cache(cache, "Org/Repo", {"m-Q4_0.gguf": model()})
    before = contents(cache)
    with pytest.raises(StokerError, match="hf cache rm model/Org/Repo"):
        store.remove("hf.co/Org/Repo:Q4_0")
    assert contents(cache) == before


@pytest.mark.parametrize("links", [True, False])
def test_a_cached_model_can_be_copied_and_then_exported(store, cache, links):
    files = {**shards("m-Q8_0"), "mmproj-F16.gguf": projector()}
    fill_cache(cache, "o/r", files, links=links)
    before = contents(cache)
    copy = store.copy("hf.co/o/r", "mine")
    assert find_shards(copy.weights[0]) == copy.weights
    exported = [path.read_bytes() for path in store.export("mine").blobs.values()]
    assert exported[:-1] == list(files.values())
    assert contents(cache) == before
    shutil.rmtree(cache)
    assert store.find("mine").projector.read_bytes() == projector()


def test_settings_leave_a_cached_model_in_place(store, cache):
    fill_cache(cache, "o/r", {"m-Q4_0.gguf": model()})
    store.change_settings("hf.co/o/r", {"CTX": "512"}, reset=False)
    [found] = store.models()
    assert (found.origin, found.settings) == ("hf-cache", {"CTX": "512"})
    assert store.find("hf.co/o/r") == found
    assert store.copy("hf.co/o/r", "mine").settings == {"CTX": "512"}
