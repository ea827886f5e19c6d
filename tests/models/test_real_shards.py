"""The engine itself must find a model's other shards, wherever stoker keeps them."""

import gguf
import pytest

from tests.support.commands import stoker
from tests.support.hub import fill_cache

PROMPT = "What is the capital of France? Answer in one word."


@pytest.fixture(scope="module")
def shards(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    reader = gguf.GGUFReader(models["chat"].weights[0])
    writer = gguf.GGUFWriter(folder / "chat-Q8_0.gguf", "llama", split_max_tensors=100)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    paths = sorted(folder.iterdir())
    assert len(paths) == 3
    return paths


@pytest.mark.full
def test_imported_shards_answer(shards):
    stoker("import", shards[1], "split")
    assert stoker("run", "split", PROMPT).stdout.strip()


@pytest.mark.full
def test_shards_in_the_hub_cache_answer(shards, tmp_path):
    fill_cache(tmp_path / "hub", "Org/Repo", {path.name: path.read_bytes() for path in shards})
    env = {"HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_OFFLINE": 1}
    assert stoker("run", "hf.co/Org/Repo:Q8_0", PROMPT, env=env).stdout.strip()
