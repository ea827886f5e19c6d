"""Real small models. Downloads are kept, and conversions until the converter changes."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import platformdirs
import pytest
from filelock import FileLock

import stoker as stoker_package
from tests.support.commands import stoker
from tests.support.pure import skip_in_a_pure_run

TEST_CACHE = platformdirs.user_cache_path("stoker-tests")
REPOSITORIES = {
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "vision": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


def filling_cache(name):
    """Returns the lock to hold while making `name` in the cache, which test processes share."""
    skip_in_a_pure_run()
    TEST_CACHE.mkdir(parents=True, exist_ok=True)
    return FileLock(TEST_CACHE / f"{name}.lock")


def safetensors_folder(name):
    from huggingface_hub import snapshot_download

    skip_in_a_pure_run()
    return Path(
        snapshot_download(
            REPOSITORIES[name],
            cache_dir=TEST_CACHE / "hub",
            allow_patterns=["*.json", "*.txt", "*.jinja", "*.safetensors"],
            ignore_patterns=["onnx/*", "openvino/*"],
        )
    )


def _with_one_tile(original, copy):
    """The published size enlarges every picture to 17 tiles, which takes a minute on two cores."""
    settings = json.loads((original / "preprocessor_config.json").read_text())
    settings["size"]["longest_edge"] = 512
    (copy / "preprocessor_config.json").write_text(json.dumps(settings))
    for path in original.iterdir():
        if not (copy / path.name).exists():
            (copy / path.name).symlink_to(path)
    return copy


def _converter_digest():
    sources = sorted(Path(stoker_package.__file__).with_name("convert").rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


def _converted():
    """A STOKER_HOME in the cache with the models imported."""
    folder = TEST_CACHE / "converted" / _converter_digest()
    with filling_cache(f"converted-{folder.name}"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=TEST_CACHE) as scratch:
                _convert_into(Path(scratch))
                folder.parent.mkdir(exist_ok=True)
                Path(scratch, "home").rename(folder)
    return folder


def _convert_into(scratch):
    for name in REPOSITORIES:
        folder = safetensors_folder(name)
        if name == "vision":
            folder = _with_one_tile(folder, Path(tempfile.mkdtemp(dir=scratch)))
        stoker("import", folder, name, env={"STOKER_HOME": scratch / "home"})


@pytest.fixture(scope="session")
def models_home(tmp_path_factory):
    """A STOKER_HOME with the models `chat`, `vision`, `embed` and `rerank`. Do not change them."""
    return shutil.copytree(_converted(), tmp_path_factory.mktemp("models"), dirs_exist_ok=True)


@pytest.fixture(scope="session")
def models(models_home):
    """Each of those models' files, by name."""
    from stoker.models.store import Store
    from stoker.settings import load_settings

    store = Store(load_settings({"STOKER_HOME": str(models_home)}).paths)
    return {name: store.find(name) for name in REPOSITORIES}
