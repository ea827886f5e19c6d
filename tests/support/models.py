"""Real small models. Downloads are kept between runs; conversion is done again in each run."""

import json
from pathlib import Path

import platformdirs
import pytest
from filelock import FileLock

from tests.support.commands import stoker

TEST_CACHE = platformdirs.user_cache_path("stoker-tests")
REPOSITORIES = {
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "vision": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


def filling_cache(name):
    """Held while one of the test processes makes `name` in the cache."""
    TEST_CACHE.mkdir(parents=True, exist_ok=True)
    return FileLock(TEST_CACHE / f"{name}.lock")


def safetensors_folder(name):
    from huggingface_hub import snapshot_download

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


@pytest.fixture(scope="session")
def models_home(tmp_path_factory):
    """A STOKER_HOME with the models `chat`, `vision`, `embed` and `rerank`. Do not change them."""
    home = tmp_path_factory.mktemp("models")
    for name in REPOSITORIES:
        folder = safetensors_folder(name)
        if name == "vision":
            folder = _with_one_tile(folder, tmp_path_factory.mktemp("vision"))
        stoker("import", folder, name, env={"STOKER_HOME": home})
    return home


@pytest.fixture(scope="session")
def models(models_home):
    """Each of those models' files, by name."""
    from stoker.settings import load_settings
    from stoker.store import Store

    store = Store(load_settings({"STOKER_HOME": str(models_home)}).paths)
    return {name: store.find(name) for name in REPOSITORIES}
