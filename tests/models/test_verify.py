"""`stoker verify`, and the links to other files that the first release stored."""

import json
import os

import pytest

from stoker.errors import NotFoundError
from stoker.fetch.importing import import_model
from stoker.models.store import DamagedModelError
from stoker.models.verification import verify
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from tests.support.commands import stoker
from tests.support.ggufs import model, shards, write_files


def add(path, name="m"):
    return import_model(path, name, load_settings(), ignore_progress)


def states(store, name=None):
    return {verdict.name: verdict.state for verdict in verify(store, name, ignore_progress)}


@pytest.fixture
def original(tmp_path):
    return write_files(tmp_path, {"m.gguf": model()})[0]


def test_each_damaged_model_is_named_and_refused_until_it_is_imported(store, original, tmp_path):
    [blob] = add(original).weights
    store.copy("m", "twin")
    add(write_files(tmp_path, shards("x"))[0], "whole")
    blob.write_bytes(model(1))

    result = stoker("verify", status=1)

    rows = [line.split() for line in result.stdout.splitlines()[1:]]
    assert rows == [["m:latest", "damaged"], ["twin:latest", "damaged"], ["whole:latest", "ok"]]
    assert f"m:latest is damaged: {blob} does not match its digest" in result.stderr
    assert f"again from {original}" in result.stderr
    assert result.stderr.count("Verifying") == 4, "a shared file is read once"
    assert [found.name for found in store.models()] == ["whole:latest"]
    add(original)
    assert store.find("twin").weights[0].read_bytes() == model()
    stoker("verify", "twin")


def test_an_import_repairs_damage_that_nobody_has_looked_for(original):
    add(original).weights[0].write_bytes(model(1))
    assert add(original).weights[0].read_bytes() == model()


def test_a_file_that_was_restored_by_hand_is_trusted_again(store, original):
    [blob] = add(original).weights
    blob.write_bytes(model(1))
    assert states(store, "M") == {"m:latest": "damaged"}
    blob.write_bytes(model())
    assert states(store) == {"m:latest": "ok"}
    assert store.find("m").weights == (blob,)


def test_lost_files_and_manifests_count_as_damage(store, original, tmp_path):
    add(original).weights[0].unlink()
    add(write_files(tmp_path, {"n.gguf": model(1)})[0], "n")
    next(store.root.glob("manifests/*/*/n/*")).write_text("{")
    assert states(store) == {"m:latest": "damaged", "n:latest": "damaged"}
    with pytest.raises(NotFoundError):
        states(store, "absent")


def test_ollamas_models_are_read_and_nothing_is_written(store, theirs, home):
    theirs.name("good/latest")
    theirs.name("bad/latest", theirs.manifest(("model", model(1))))
    theirs.name("cloud/latest", theirs.manifest(config={"remote_host": "https://ollama.com"}))
    theirs.blob_path(model(1)).write_bytes(model(2))
    expected = {"bad:latest": "damaged", "cloud:latest": "unchecked", "good:latest": "ok"}
    assert states(store) == expected
    assert not home.exists()


def _hard_link(blob, original):
    blob.hardlink_to(original)
    status = blob.stat()
    stamp = {"original": str(original), "inode": status.st_ino, "modified_ns": status.st_mtime_ns}
    text = json.dumps({"format": 1, **stamp}).encode()
    write_files(blob.parent.with_name("stamps"), {blob.name: text})


@pytest.mark.parametrize("link", [_hard_link, lambda blob, original: blob.symlink_to(original)])
@pytest.mark.parametrize("verb", ["cp", "import"])
def test_a_linked_model_works_and_can_get_its_own_copy(store, original, link, verb):
    added = add(original)
    added.weights[0].unlink()
    link(added.weights[0], original)
    assert store.find("m") == added
    [verdict] = verify(store, None, ignore_progress)
    assert (verdict.state, "`stoker cp m:latest m:latest`" in verdict.detail) == ("ok", True)

    assert (store.copy("m", "m") if verb == "cp" else add(original)).id == added.id

    original.write_bytes(model(1))
    assert store.find("m").weights[0].read_bytes() == model()
    assert [verdict.detail for verdict in verify(store, None, ignore_progress)] == [""]
    assert not list(store.root.glob("stamps/*"))


def test_a_damaged_stamp_is_named_and_an_import_removes_it(store, original):
    [blob] = add(original).weights
    [stamp] = write_files(store.root / "stamps", {blob.name: b"{"})
    with pytest.raises(DamagedModelError, match=f"{stamp} is unreadable"):
        store.find("m")
    assert add(original) == store.find("m")


def test_a_hard_link_whose_original_was_rewritten_is_never_served(store, original):
    [blob] = add(original).weights
    blob.unlink()
    _hard_link(blob, original)
    original.write_bytes(model(1))
    os.utime(original, (5, 5))
    with pytest.raises(DamagedModelError, match=f"{original}, which was modified after the import"):
        store.find("m")
    assert add(original).weights[0].read_bytes() == model(1)
