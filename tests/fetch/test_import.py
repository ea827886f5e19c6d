import os
import shutil
from types import SimpleNamespace

import pytest

from stoker.errors import InputError, NotFoundError, StokerError
from stoker.fetch.importing import import_model
from stoker.fetch.pull import obtain
from stoker.models.store import Store
from stoker.notes import Progress, ignore_progress
from stoker.settings import load_settings
from tests.support.ggufs import model, projector, shards, write_files
from tests.support.ollama_stores import snapshot


def add(path, name="m", on_progress=ignore_progress, **options):
    return import_model(path, name, load_settings(), on_progress, **options)


def store():
    return Store(load_settings().paths)


@pytest.fixture
def original(tmp_path):
    return write_files(tmp_path / "mine", {"m.gguf": model()})[0]


@pytest.fixture
def no_clones(monkeypatch):
    monkeypatch.setattr("stoker.models.staging.clone", lambda *_: False)


def test_a_file_is_copied_and_left_as_it_was(original, no_clones):
    original.chmod(0o440)
    before, reports = snapshot(original.parent), []
    assert not add(original, on_progress=reports.append).weights[0].samefile(original)
    assert reports == [Progress("Copying m.gguf", len(model()), len(model()))]
    store().remove("m")
    assert snapshot(original.parent) == before


def test_the_model_outlives_its_original_and_a_link_to_it(original, tmp_path):
    (tmp_path / "link.gguf").symlink_to(original)
    add(tmp_path / "link.gguf")
    original.unlink()
    assert store().find("m").weights[0].read_bytes() == model()


def test_a_clone_is_tried_first(original, monkeypatch):
    def clone(target, request, source):
        target.write(source_bytes := os.read(source, 10_000))
        assert source_bytes == model()

    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("fcntl.ioctl", clone)
    add(original)
    original.write_bytes(model(1))
    assert store().find("m").weights[0].read_bytes() == model()


def test_a_file_is_copied_only_if_it_fits_and_only_once(original, no_clones, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
        with pytest.raises(StokerError, match=r"Copying m\.gguf needs"):
            add(original)
    first = add(original)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    assert add(original, "twin").weights == first.weights


def test_overwriting_the_original_leaves_the_model(original, no_clones):
    add(original)
    original.write_bytes(model(1))
    assert store().find("m").weights[0].read_bytes() == model()


def test_a_file_that_is_still_being_written_is_refused(original):
    with pytest.raises(StokerError, match="changed while it was read"):
        add(original, on_progress=lambda _: os.utime(original, (5, 5)))
    assert store().models() == []


def test_any_shard_or_the_folder_gives_the_same_model(tmp_path):
    *paths, beside = write_files(tmp_path / "m", {**shards("sub/m"), "mmproj.gguf": projector()})
    from_folder = add(tmp_path / "m")
    assert (len(from_folder.weights), from_folder.projector.read_bytes()) == (3, projector())
    assert add(paths[2], projector=beside).identity == from_folder.identity
    assert add(paths[1]).projector is None


def test_a_folder_of_several_models_needs_a_choice(tmp_path):
    write_files(tmp_path / "m", {"m-Q4_0.gguf": model(1), "m-Q8_0.gguf": model(2)})
    with pytest.raises(InputError, match="several models: it has Q4_0, Q8_0"):
        add(tmp_path / "m")
    assert add(tmp_path / "m", quantization="q8_0").weights[0].read_bytes() == model(2)


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"notes.txt": b""}, "holds no GGUF model and no safetensors"),
        (dict(list(shards("m").items())[1:]), "Missing shard: .*m-00001-of-00003"),
        ({"m.gguf": model(), "mmproj.gguf": b""}, "mmproj.gguf is empty"),
    ],
)
def test_a_bad_folder_stores_nothing(tmp_path, home, files, named):
    write_files(tmp_path / "m", files)
    with pytest.raises(InputError, match=named):
        add(tmp_path / "m")
    assert not home.exists()


def test_a_gguf_is_not_quantised_again(original):
    with pytest.raises(InputError, match=r"already a GGUF \(F32\)"):
        add(original, quantization="Q4_0")


def test_a_file_name_need_not_be_unicode(tmp_path):
    [path] = write_files(tmp_path, {os.fsdecode(b"caf\xe9.gguf"): model()})
    assert add(path) == store().find("m")


def test_obtain_prefers_a_stored_name_unless_a_path_is_meant(original, tmp_path, monkeypatch):
    def get(reference):
        return obtain(reference, load_settings(), ignore_progress)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert get("mine").weights == get("~/mine/m.gguf").weights == (original,)
    add(original, "mine")
    assert (get("mine").origin, get("./mine").origin) == ("store", "file")
    with pytest.raises(InputError, match="No such file"):
        get("absent.gguf")
    for name in ("absent", ""):
        with pytest.raises(NotFoundError):
            get(name)
