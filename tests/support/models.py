"""Real small models. Downloads are kept between runs; conversion is done again in each run."""

from pathlib import Path

import platformdirs
import pytest

from tests.support.commands import stoker

TEST_CACHE = platformdirs.user_cache_path("stoker-tests")
REPOSITORIES = {
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "vision": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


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


@pytest.fixture(scope="session")
def models_home(tmp_path_factory):
    """A STOKER_HOME with the models `chat`, `vision`, `embed` and `rerank`. Do not change them."""
    home = tmp_path_factory.mktemp("models")
    for name in REPOSITORIES:
        stoker("import", safetensors_folder(name), name, env={"STOKER_HOME": home})
    return home


@pytest.fixture(scope="session")
def models(models_home):
    """Each of those models' files, by name."""
    from stoker.settings import load_settings
    from stoker.store import Store

    store = Store(load_settings({"STOKER_HOME": str(models_home)}).paths)
    return {name: store.find(name) for name in REPOSITORIES}
