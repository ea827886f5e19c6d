import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from stoker.errors import InputError, NotFoundError, StokerError
from stoker.fetch.importing import import_model
from stoker.gguf.model import find_shards
from stoker.models.in_place import open_file
from stoker.models.manifests import WEIGHTS, Layer, Provenance
from stoker.models.names import parse_name
from stoker.models.own import KEEP_UNFINISHED_SECONDS
from stoker.models.store import Store
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from tests.support.ggufs import model, projector, shards, write_files
from tests.support.hub import sha256

PRELUDE = """
import os, signal, sys
from pathlib import Path
from stoker.notes import ignore_progress
from stoker.fetch.importing import import_model
from stoker.settings import load_settings
from stoker.models.store import Store
settings = load_settings()
store = Store(settings.paths)
"""
DIE_AT_STEP = """
steps = iter(range(int(sys.argv[2]) - 1, -1, -1))
def die(event, arguments):
    if event in ("os.rename", "os.link", "os.symlink", "os.remove") and not next(steps):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(die)
import_model(Path(sys.argv[1]), "m", settings, ignore_progress)
"""
CHURN = """
for _ in range(25):
    added = import_model(Path(sys.argv[1]), sys.argv[2], settings, ignore_progress)
    assert store.find(sys.argv[2]).weights[0].read_bytes() == Path(sys.argv[1]).read_bytes()
    store.remove(sys.argv[2])
"""


@pytest.fixture
def add(tmp_path):
    def add(name, files=None):
        folder = tmp_path / sha256(name.encode())
        write_files(folder, files or {"m.gguf": model()})
        return import_model(folder, name, load_settings(), ignore_progress)

    return add


def stored_files(store):
    files = (path for path in store.root.rglob("*") if not path.is_dir())
    return sorted(path for path in files if path.parent.name != "locks")


def manifest_of(store, name):
    return store.root / f"manifests/registry.ollama.ai/library/{name}/latest.json"


def test_a_name_finds_its_blob_in_any_case(store, add):
    added = add("My-Model")
    assert added.weights == (store.root / "blobs" / f"sha256-{sha256(model())}",)
    size = sum(blob.stat().st_size for blob in store.root.glob("blobs/*"))
    assert (added.name, added.origin, added.size) == ("My-Model:latest", "store", size)
    assert store.find("library/my-MODEL:Latest") == added
    assert store.models() == [added]


def test_a_name_keeps_its_first_spelling(store, add):
    add("My-Model")
    assert add("MY-MODEL").name == store.copy("my-model", "my-model").name == "My-Model:latest"


def test_find_never_opens_a_path(store, tmp_path, monkeypatch):
    [path] = write_files(tmp_path, {"m.gguf": model()})
    monkeypatch.chdir(tmp_path)
    for name in (str(path), "m.gguf", "./m.gguf", "../m.gguf", "", "h" * 250 + "/a/b"):
        with pytest.raises(NotFoundError):
            store.find(name)


def test_a_missing_tag_names_the_stored_ones(store, add):
    add("m:small")
    with pytest.raises(NotFoundError, match="stored tags are: small"):
        store.find("m")


def test_only_unshared_blobs_are_freed(store, add):
    first = add("a", {"m.gguf": model(1), "mmproj.gguf": projector()})
    second = add("b", {"m.gguf": model(2), "mmproj.gguf": projector()})
    store.remove("A")
    assert not first.weights[0].exists()
    assert store.models() == [second]
    store.remove("b")
    assert stored_files(store) == []


def test_reusing_a_name_frees_what_it_had(store, add, tmp_path):
    old = add("m")
    [path] = write_files(tmp_path, {"new.gguf": model(1)})
    new = import_model(path, "M", load_settings(), ignore_progress)
    assert store.models() == [new]
    assert new.identity != old.identity
    assert not old.weights[0].exists()


@pytest.mark.parametrize("has_symlinks", [True, False])
def test_shards_have_the_names_that_the_engine_looks_for(store, add, monkeypatch, has_symlinks):
    def refuse(*_):
        raise OSError(errno.EPERM, "no symbolic links")

    if not has_symlinks:
        monkeypatch.setattr(Path, "symlink_to", refuse)
    added = add("m", shards("x"))
    assert find_shards(added.weights[0]) == added.weights
    assert [path.read_bytes() for path in added.weights] == list(shards("x").values())
    store.remove("m")
    assert stored_files(store) == []


def test_a_store_can_be_copied_without_its_times(add, home, tmp_path):
    added = add("m", shards("x"))
    shutil.copytree(home, tmp_path / "copy", symlinks=True, copy_function=shutil.copyfile)
    shutil.rmtree(home)
    copy = Store(load_settings({"STOKER_HOME": str(tmp_path / "copy")}).paths)
    assert copy.find("m").identity == added.identity


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: "\0" * 300,
        lambda text: text[:-20],
        lambda text: text.replace('"format": 1', '"format": 99'),
        lambda text: text.replace('"sha256": "', '"sha256": "../'),
        lambda text: json.dumps({**json.loads(text), "layers": []}),
    ],
)
def test_a_damaged_manifest_harms_only_its_own_name(store, add, damage):
    add("bad", {"m.gguf": model(1)})
    good = add("good")
    manifest_of(store, "bad").write_text(damage(manifest_of(store, "bad").read_text()))

    assert store.models() == [good]
    assert ["`stoker rm bad:latest`" in note.text for note in store.damage()] == [True]
    with pytest.raises(StokerError, match="bad:latest cannot be used"):
        store.find("bad")
    store.remove("good")
    assert not good.weights[0].exists()
    store.remove("bad")
    assert stored_files(store) == []


def test_the_blobs_of_an_unreadable_manifest_are_kept(store, add):
    added = add("m", {"m.gguf": model(1)})
    saved = manifest_of(store, "m").read_bytes()
    manifest_of(store, "m").write_bytes(b"")
    add("other")
    store.remove("other")
    manifest_of(store, "m").write_bytes(saved)
    assert store.find("m").weights[0].read_bytes() == model(1)
    assert store.find("m").identity == added.identity


def test_a_layer_of_another_kind_is_kept_and_passed_over(store, add):
    added = add("m")
    [blob] = write_files(store.root / "blobs", {f"sha256-{sha256(b'text')}": b"text"})
    manifest = json.loads(manifest_of(store, "m").read_text())
    manifest["layers"].append({"kind": "text/other", "sha256": sha256(b"text"), "size": 4})
    manifest_of(store, "m").write_text(json.dumps(manifest))
    add("other")
    assert blob.exists()
    assert (store.find("m").weights, store.find("m").identity) == (added.weights, added.identity)


def test_a_lost_blob_is_named_and_importing_restores_it(store, add):
    add("m").weights[0].unlink()
    with pytest.raises(StokerError, match=r"is missing\. Pull or import it again"):
        store.find("m")
    assert add("m") == store.find("m")


def test_a_blob_being_reused_survives_rm(store, add):
    add("old")
    with store.workspace("key", ignore_progress) as workspace:
        staged = workspace.reuse(Layer(WEIGHTS, sha256(model()), len(model())))
        store.remove("old")
        new = store.commit(workspace, parse_name("new"), [staged], Provenance("here"))
    assert new.weights[0].read_bytes() == model()


def test_a_name_that_is_replaced_while_it_is_read_gives_the_new_model(store, add, monkeypatch):
    def replace_first(layer):
        monkeypatch.setattr(store.own.blobs, "fault", fault)
        add("M", {"m.gguf": model(1)})
        return fault(layer)

    add("m")
    fault = store.own.blobs.fault
    monkeypatch.setattr(store.own.blobs, "fault", replace_first)
    assert store.find("m").weights[0].read_bytes() == model(1)


def test_a_model_is_assembled_once_and_never_stale(store, add):
    add("m")
    assert store.find("m") is store.find("M")

    # The same file, size and time: only the manifest's text tells.
    store.change_settings("m", {"CTX": "1024"}, reset=False)
    path = manifest_of(store, "m")
    before = path.stat()
    path.write_text(path.read_text().replace('"1024"', '"2048"'))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert store.find("m").settings == {"CTX": "2048"}

    add("M", shards("x"))
    first, second, _ = store.find("m").weights
    second.unlink()
    with pytest.raises(StokerError, match="links to its shards are missing"):
        store.find("m")
    assert add("M", shards("x")) == store.find("m")
    first.write_bytes(b"GGUF")
    with pytest.raises(StokerError, match="has 4 bytes"):
        store.find("m")
    Store(store.paths).remove("m")
    assert not store.has("m")


def test_an_unfinished_download_is_kept_for_a_week(store, add):
    with (
        pytest.raises(KeyboardInterrupt),
        store.workspace("key", ignore_progress, resumable=True) as workspace,
    ):
        (workspace.folder / "part").touch()
        raise KeyboardInterrupt
    add("a")
    assert (workspace.folder / "part").exists()
    long_ago = time.time() - KEEP_UNFINISHED_SECONDS - 1
    for path in (workspace.folder, *workspace.folder.rglob("*")):
        os.utime(path, (long_ago, long_ago))
    add("b")
    assert not workspace.folder.exists()


def test_processes_can_import_and_remove_one_blob_at_once(store, tmp_path):
    paths = write_files(tmp_path, {"a.gguf": model(), "b.gguf": model()})
    workers = [
        subprocess.Popen([sys.executable, "-c", PRELUDE + CHURN, paths[n % 2], f"m{n}"])
        for n in range(3)
    ]
    assert [worker.wait(timeout=120) for worker in workers] == [0, 0, 0]
    assert stored_files(store) == []


def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(store, add, tmp_path):
    paths = write_files(tmp_path / "new", shards("x", 2))
    old, new = [model()], [path.read_bytes() for path in paths]
    outcomes = []
    for step in range(1, 100):
        add("m")
        command = [sys.executable, "-c", PRELUDE + DIE_AT_STEP, paths[0], str(step)]
        status = subprocess.run(command, timeout=60).returncode
        outcomes.append([path.read_bytes() for path in store.find("m").weights])
        store.remove("m")
        assert stored_files(store) == []
        if status != -signal.SIGKILL:
            break
    assert status == 0
    assert outcomes == [old] * outcomes.count(old) + [new] * outcomes.count(new)
    assert outcomes.count(old) > 5
    assert outcomes.count(new) > 1


def test_open_file_uses_files_in_place(tmp_path, home):
    *paths, beside = write_files(tmp_path, {**shards("m"), "mmproj.gguf": projector()})
    opened = open_file(paths[2], beside)
    assert (opened.weights, opened.projector, opened.origin) == (tuple(paths), beside, "file")
    assert not home.exists()
    os.utime(paths[1], (1, 1))
    assert open_file(paths[0], beside).identity != opened.identity


def test_open_file_tells_a_projector_from_a_model(tmp_path):
    weights, beside = write_files(tmp_path, {"m.gguf": model(), "p.gguf": projector()})
    with pytest.raises(InputError, match=r"p\.gguf is a projector"):
        open_file(beside)
    with pytest.raises(InputError, match=r"m\.gguf is a model, not a projector"):
        open_file(weights, weights)


def test_finding_a_model_imports_nothing_heavy(add):
    add("m")
    script = PRELUDE + (
        "from stoker.fetch.pull import obtain\n"
        "obtain('m', settings, ignore_progress)\n"
        "heavy = {'numpy', 'gguf', 'huggingface_hub', 'httpx2', 'rich', 'xllamacpp', 'filelock'}\n"
        "print(sorted(heavy & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
