"""Real small models. Downloads are kept, and conversions until the converter changes."""

import hashlib
import json
import math
import shutil
import tempfile
from pathlib import Path

import numpy as np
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


def _with_one_small_tile(original, copy):
    """Makes a copy of the vision model that sees a picture as one tile of 256 pixels.

    The published one enlarges it to 17 tiles of 512, which takes a minute on two cores.
    """
    size = {"longest_edge": 256}
    settings = json.loads((original / "preprocessor_config.json").read_text())
    (copy / "preprocessor_config.json").write_text(
        json.dumps(settings | {"size": size, "max_image_size": size})
    )
    config = json.loads((original / "config.json").read_text())
    config["vision_config"]["image_size"] = size["longest_edge"]
    (copy / "config.json").write_text(json.dumps(config))
    _halve_patch_grid(original / "model.safetensors", copy / "model.safetensors")
    for path in original.iterdir():
        if not (copy / path.name).exists():
            (copy / path.name).symlink_to(path)
    return copy


def _halve_patch_grid(original, copy):
    """Keeps every second row and column of the patches' position embeddings."""
    data = memoryview(original.read_bytes())
    header_end = 8 + int.from_bytes(data[:8], "little")
    header, tensors, offset = json.loads(bytes(data[8:header_end])), [], 0
    del header["__metadata__"]
    for name, entry in header.items():
        tensor = data[header_end:][slice(*entry["data_offsets"])]
        if name.endswith("position_embedding.weight"):
            side = math.isqrt(entry["shape"][0])
            tensor = np.frombuffer(tensor, np.uint8).reshape(side, side, -1)[::2, ::2].tobytes()
            entry["shape"][0] //= 4
        entry["data_offsets"] = [offset, offset := offset + len(tensor)]
        tensors.append(tensor)
    encoded = json.dumps(header).encode()
    with copy.open("wb") as file:
        file.writelines([len(encoded).to_bytes(8, "little"), encoded, *tensors])


def _converter_digest():
    converter = Path(stoker_package.__file__).with_name("convert")
    sources = [Path(__file__), *sorted(converter.rglob("*.py"))]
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
            folder = _with_one_small_tile(folder, Path(tempfile.mkdtemp(dir=scratch)))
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
