"""The many ways in which a valid model is laid out."""

import json
import tracemalloc

import pytest

from stoker.convert import convert, wanted_files, writer
from tests.support.checkpoints import CASES, checkpoint_files, write_case, write_checkpoint
from tests.support.converted import converted, engine, metadata, tensor_summary
from tests.support.vocabularies import template_processor


def metadata_of(tmp_path, files):
    return metadata(converted(write_checkpoint(tmp_path / "model", files)).weights)


def token(values, key):
    return values["tokenizer.ggml.tokens"][values[f"tokenizer.ggml.{key}_token_id"]]


def embedder_files(pooling):
    files = checkpoint_files("qwen3", architectures=["Qwen3Model"], tie_word_embeddings=True)
    files["weights"] = {k.removeprefix("model."): v for k, v in files["weights"].items()}
    pipeline = files["tokenizer.json"]
    pipeline["post_processor"] = template_processor(pipeline["added_tokens"], after="<|endoftext|>")
    files["modules.json"] = [
        {"type": "sentence_transformers.models.Transformer", "path": ""},
        {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"},
    ]
    return files | {"1_Pooling/config.json": pooling}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_may_be_saved_by_any_editor(tmp_path, encoding):
    clean, edited = (write_case(tmp_path / name, "llama3") for name in ("clean", "edited"))
    for path in [*edited.glob("*.json"), edited / "chat_template.jinja"]:
        text = path.read_text()
        if path.suffix == ".json":
            text = json.dumps(json.loads(text), indent=1, ensure_ascii=False) + "\n\n"
        path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert converted(edited).weights.read_bytes() == converted(clean).weights.read_bytes()


def test_shards_need_no_index_and_other_weights_are_left_alone(tmp_path):
    files = checkpoint_files("qwen3")
    single = write_checkpoint(tmp_path / "single", files)
    sharded = write_checkpoint(
        tmp_path / "sharded", files | {"consolidated.safetensors": b"x"}, shards=3
    )
    (sharded / "model.safetensors.index.json").unlink()
    assert converted(sharded).weights.read_bytes() == converted(single).weights.read_bytes()


def test_numbers_as_python_writes_them(tmp_path):
    files = checkpoint_files("qwen3", time_limit=float("inf"), max_position_embeddings=300.0)
    assert metadata_of(tmp_path, files)["qwen3.context_length"] == 300


def test_every_stop_token_of_the_generation_config_is_kept(tmp_path):
    files = checkpoint_files("llama3")
    ids = {entry["content"]: entry["id"] for entry in files["tokenizer.json"]["added_tokens"]}
    stops = ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"]
    files["generation_config.json"] = {"eos_token_id": [10**6, *(ids[stop] for stop in stops)]}
    values = metadata_of(tmp_path, files)
    assert [token(values, key) for key in ("eot", "eom", "eos")] == stops


def test_the_engine_finds_the_infill_tokens(tmp_path):
    with engine(converted(write_case(tmp_path / "model", "qwen2")).weights) as post:
        reply = post("/infill", input_prefix="a", input_suffix="b", n_predict=0)
    assert reply["prompt"] == "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"chat_template.json": {"chat_template": "J"}}, {"": "J"}),
        (
            {
                "chat_template.json": {"chat_template": "J"},
                "chat_template.jinja": b"D",
                "additional_chat_templates/tool-use.jinja": b"T",
            },
            {"": "D", "s": ["tool_use"], ".tool_use": "T"},
        ),
    ],
)
def test_template_files_win_over_the_tokenizer_settings(tmp_path, more, expected):
    values = metadata_of(tmp_path, checkpoint_files("qwen3") | more)
    key = "tokenizer.chat_template"
    assert {k.removeprefix(key): v for k, v in values.items() if k.startswith(key)} == expected


@pytest.mark.parametrize(
    ("pooling", "number"),
    [
        ({"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, 3),
        ({"pooling_mode": "cls"}, 2),
    ],
)
def test_a_qwen_embedder_keeps_its_pooling_and_its_closing_token(tmp_path, pooling, number):
    values = metadata_of(tmp_path, embedder_files(pooling))
    assert values["qwen3.pooling_type"] == number
    assert values["tokenizer.ggml.add_eos_token"]
    assert token(values, "eos") == "<|endoftext|>"


def test_a_token_that_occurs_twice_is_kept_once(tmp_path):
    files = checkpoint_files("qwen3") | {"added_tokens.json": {"<think>": 447}}
    assert metadata_of(tmp_path, files)["tokenizer.ggml.tokens"].count("<think>") == 1


def test_the_default_quantisation_follows_size_and_task(tmp_path, monkeypatch):
    chat = write_case(tmp_path / "chat", "qwen3")
    embedder = write_checkpoint(tmp_path / "embedder", embedder_files({"pooling_mode": "mean"}))
    assert converted(chat, None).quantization == "Q8_0"
    monkeypatch.setattr(writer, "_SMALL_MODEL_PARAMETERS", 1000)
    assert converted(chat, None).quantization == "Q4_K_M"
    assert converted(embedder, None).quantization == "Q8_0"
    assert converted(chat, "q4_0").quantization == "Q4_0"


def test_80_layer_models_get_more_bits_for_their_values(tmp_path):
    files = checkpoint_files("llama3", num_hidden_layers=80, head_dim=2, intermediate_size=1)
    summary = tensor_summary(converted(write_checkpoint(tmp_path / "m", files), "Q4_K_M").weights)
    types = summary["attn_v.weight"].split()[1].split(",")
    assert (types.count("Q5_K"), types.count("Q6_K")) == (40, 40)


def test_progress_rises_to_its_total(tmp_path):
    reports = []
    result = convert(write_case(tmp_path / "m", "qwen3"), tmp_path / "out", "Q8_0", reports.append)
    done = [report.completed for report in reports]
    assert done == sorted(done)
    assert (done[0], done[-1]) == (0, reports[0].total)
    assert done[-1] == pytest.approx(result.weights.stat().st_size, rel=0.02)
    assert list((tmp_path / "out").iterdir()) == [result.weights]


def test_memory_does_not_grow_with_a_tensor(tmp_path, monkeypatch):
    files = checkpoint_files("qwen3", intermediate_size=2**15, num_hidden_layers=1)
    folder = write_checkpoint(tmp_path / "model", files)
    monkeypatch.setattr(writer, "usable_cores", lambda: 1)
    try:
        convert(folder, tmp_path / "out", "Q8_0", lambda p: p.completed or tracemalloc.start())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0 < peak < files["weights"]["model.layers.0.mlp.up_proj.weight"].nbytes / 2


@pytest.mark.parametrize("case", CASES)
def test_the_wanted_files_are_all_that_a_model_has_and_no_more(tmp_path, case):
    needed = [path.name for path in write_case(tmp_path / case, case).iterdir()]
    needed += ["modules.json", "1_Pooling/config.json"]
    others = ["README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"]
    others += ["original/tokenizer.model", "checkpoint-5/model.safetensors", "run.py"]
    assert sorted(wanted_files(needed + others)) == sorted(needed)
