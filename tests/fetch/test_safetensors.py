import json
import os
import shutil
from types import SimpleNamespace

import pytest

from stoker.errors import InputError, StokerError
from stoker.fetch.importing import import_model
from stoker.fetch.pull import find_local, obtain, pull_model
from stoker.gguf.model import model_facts
from stoker.models.in_place import list_files
from stoker.models.store import Store
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from tests.support.commands import stoker
from tests.support.hub import contents, fill_cache
from tests.support.models import REPOSITORIES, safetensors_folder


@pytest.fixture(scope="module")
def source():
    return safetensors_folder("embed")


@pytest.fixture(scope="module")
def files(source):
    return {name: (source / name).read_bytes() for name in list_files(source)}


def pull(tag="", reports=None):
    on_progress = ignore_progress if reports is None else reports.append
    return pull_model(f"hf.co/Org/Repo{tag}", load_settings(), on_progress)


def has_converted(reports):
    return any(report.task.startswith("Converting") for report in reports)


def test_a_real_pull(home, cache):
    name = f"hf.co/{REPOSITORIES['embed']}"
    assert "Downloading model.safetensors" in stoker("pull", f"{name}:q8_0").stderr
    shown = json.loads(stoker("show", "--json", f"{name}:Q8_0", env={"HF_HUB_OFFLINE": 1}).stdout)
    assert (shown["kind"], shown["quantization"], shown["source"]) == ("embedding", "Q8_0", name)
    assert list(home.rglob("*.safetensors*")) == []


def test_converts_once_and_keeps_no_download(hub, files, home):
    hub.push("Org/Repo", {**files, "pytorch_model.bin": b"x", "onnx/model.safetensors": b"x"})
    first = pull()
    assert [name for name in hub.downloaded if "model." in name] == ["model.safetensors"]
    assert list((home / "models/work").iterdir()) == []

    hub.requests.clear()
    hub.push("Org/Repo", {**files, "README.md": b"new"})
    reports = []
    same = [pull(tag, reports) for tag in ("", f":{model_facts(first.weights).quantization}")]
    assert {found.identity for found in same} == {first.identity}
    assert (hub.downloaded, has_converted(reports)) == ([], False)


def test_the_hub_cache_saves_the_download(hub, files, cache):
    hub.push("Org/Repo", files)
    fill_cache(cache, "Org/Repo", files, commit="0" * 40)
    before = contents(cache)
    assert model_facts(pull(":Q8_0").weights).quantization == "Q8_0"
    assert (hub.downloaded, contents(cache)) == ([], before)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (b'{"architectures": ["MambaForCausalLM"]}', "MambaForCausalLM.*GGUF"),
        (b"[", r"hf\.co/Org/Repo/config\.json is not a JSON object"),
    ],
)
def test_the_config_is_checked_before_the_weights_download(hub, config, named):
    hub.push("Org/Repo", {"config.json": config, "model.safetensors": b"x"})
    with pytest.raises(StokerError, match=named):
        pull()
    assert hub.downloaded == ["config.json"]


def test_an_unknown_type_lists_the_known_ones(hub):
    hub.push("Org/Repo", {"config.json": b"{}", "model.safetensors": b"x"})
    with pytest.raises(InputError, match=r"Q4_K_M.*not to IQ2_XS"):
        pull(":IQ2_XS")
    assert hub.downloaded == []


def test_the_space_check_counts_the_result(hub, files, monkeypatch):
    hub.push("Org/Repo", files)
    free = sum(map(len, files.values()))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    with pytest.raises(StokerError, match="Free some space"):
        pull()
    assert hub.downloaded == ["config.json"]


def test_a_folder_is_converted_again_only_when_it_changes(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "my model")
    settings = load_settings()
    with pytest.raises(InputError, match="stoker import"):
        find_local(str(folder), settings)
    first = obtain(str(folder), settings, ignore_progress)

    reports = []
    (folder / "notes.md").write_text("unrelated")
    assert obtain(str(folder), settings, reports.append).weights == first.weights
    assert find_local(str(folder), settings).weights == first.weights
    assert import_model(folder, "named", settings, reports.append).weights == first.weights
    assert not has_converted(reports)

    with (folder / "model.safetensors").open("r+b") as weights:
        weights.seek(-(2**20), os.SEEK_END)
        weights.write(bytes(2**20))
    changed = obtain(str(folder), settings, ignore_progress)
    assert changed.identity != first.identity
    assert [found.name for found in Store(settings.paths).models()] == [first.name, "named:latest"]


def test_import_quantises_and_leaves_the_folder_alone(source):
    before = contents(source)
    stoker("import", source, "small", "-q", "q4_0")
    assert json.loads(stoker("show", "small", "--json").stdout)["quantization"] == "Q4_0"
    assert contents(source) == before
