import pytest

from stoker.describe import metadata_of
from stoker.errors import InputError
from stoker.gguf.model import find_shards, model_facts
from tests.support.ggufs import gguf, shards, write_files


def facts_of(folder, metadata, tensors=(("weight", 0),)):
    return model_facts(write_files(folder, {"model.gguf": gguf(metadata, tensors)}))


def test_reads_the_facts(tmp_path):
    metadata = {
        "general.architecture": "qwen3",
        "general.file_type": 15,
        "qwen3.context_length": 40960,
        "qwen3.attention.head_count_kv": [8, 0],
        "qwen3moe.block_count": 1,
        "tokenizer.chat_template": "{{ messages }}",
    }
    facts = facts_of(tmp_path, metadata, [("a", 0), ("b", 0)])
    assert (facts.architecture, facts.quantization, facts.parameters) == ("qwen3", "Q4_K_M", 128)
    assert (facts.context_length, facts.chat_template) == (40960, "{{ messages }}")
    assert facts.hparams == {"context_length": 40960, "attention.head_count_kv": (8, 0)}


def test_without_a_file_type_the_commonest_tensor_type_is_the_quantisation(tmp_path):
    facts = facts_of(tmp_path, {"general.architecture": "llama"}, [("a", 0), ("b", 8), ("c", 8)])
    assert (facts.quantization, facts.context_length, facts.chat_template) == ("Q8_0", 0, None)


@pytest.mark.parametrize(
    ("architecture", "keys", "tensor", "kind"),
    [
        ("llama", {}, "output.weight", "generation"),
        ("llama", {"pooling_type": 0, "attention.causal": True}, "weight", "generation"),
        ("dream", {"attention.causal": False}, "weight", "generation"),
        ("qwen3", {"pooling_type": 3}, "weight", "embedding"),
        ("new-encoder", {"attention.causal": False}, "weight", "embedding"),
        ("nomic-bert", {}, "weight", "embedding"),
        ("qwen3", {"pooling_type": 4}, "weight", "rerank"),
        ("bert", {"attention.causal": False}, "cls.output.weight", "rerank"),
        ("jina-bert-v2", {"pooling_type": 1}, "cls.weight", "rerank"),
    ],
)
def test_kind(tmp_path, architecture, keys, tensor, kind):
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    metadata["general.architecture"] = architecture
    assert facts_of(tmp_path, metadata, [(tensor, 0)]).kind == kind


def test_kinds_of_real_models(models):
    kinds = {name: model_facts(model.weights).kind for name, model in models.items()}
    assert kinds == {
        "chat": "generation",
        "vision": "generation",
        "embed": "embedding",
        "rerank": "rerank",
    }


@pytest.mark.parametrize(
    ("metadata", "tensors", "named"),
    [
        ({"general.architecture": "llama"}, [], "holds no tensors"),
        ({"general.type": "imatrix"}, [("a", 0)], "names no architecture"),
        ({"general.architecture": "llama", "general.type": "adapter"}, [("a", 0)], "LoRA adapter"),
    ],
)
def test_names_a_gguf_that_is_not_a_model(tmp_path, metadata, tensors, named):
    with pytest.raises(InputError, match=named):
        facts_of(tmp_path, metadata, tensors)


def test_any_shard_leads_to_all(tmp_path):
    paths = write_files(tmp_path, shards("m"))
    assert {find_shards(path) for path in paths} == {tuple(paths)}
    assert model_facts(paths).parameters == 3 * 64


def test_names_a_missing_shard(tmp_path):
    paths = write_files(tmp_path, shards("m"))
    paths[1].unlink()
    with pytest.raises(InputError, match=r"Missing shard: .*m-00002-of-00003\.gguf"):
        find_shards(paths[0])
    with pytest.raises(InputError, match="Missing shard"):
        model_facts(paths[:1])


def test_names_a_renamed_shard(tmp_path):
    renamed = write_files(tmp_path, shards("m"))[0].rename(tmp_path / "model.gguf")
    with pytest.raises(InputError, match="is shard 1 of 3, but its name does not say so"):
        find_shards(renamed)


def test_every_shard_is_checked(tmp_path):
    paths = write_files(tmp_path, shards("m"))
    last = paths[2].read_bytes()
    for data, named in (
        (last[:-5], "00003-of-00003.gguf is truncated"),
        (paths[1].read_bytes(), "should be shard 3 of 3"),
        (gguf({"split.no": 2, "split.count": 3}, [("a", 0), ("b", 0)]), "do not belong together"),
    ):
        paths[2].write_bytes(data)
        with pytest.raises(InputError, match=named):
            model_facts(paths)


def test_the_limit_on_tensors_is_for_all_shards_together(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.gguf.model.MAX_TENSORS", 2)
    with pytest.raises(InputError, match="over the limit of 2 tensors"):
        model_facts(write_files(tmp_path, shards("model")))


def test_long_arrays_are_shown_only_up_to_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.describe.MAX_SHOWN", 9000)
    files = tuple(write_files(tmp_path, {"m.gguf": gguf({"a": [0] * 5000, "b": [0] * 5000})}))
    assert metadata_of("m", files, verbose=False)["a"] is None
    with pytest.raises(InputError, match="over the limit of 9,000 values"):
        metadata_of("m", files, verbose=True)
