"""A checkpoint's settings that change answers are carried over, named or refused."""

import json
import math

import pytest

from stoker.convert import convert, inspect_config, wanted_files
from stoker.errors import InputError
from stoker.gguf.header import read_header
from stoker.notes import ignore_progress
from tests.support.checkpoints import checkpoint_files, write_checkpoint
from tests.support.converted import engine
from tests.support.models import safetensors_folder

SLIDES = {"use_sliding_window": True, "sliding_window": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
MODEL_SETTINGS, INPUT_SETTINGS = "config_sentence_transformers.json", "sentence_bert_config.json"


def outcome(tmp_path, files, name="model"):
    """The file, its metadata, and what the user was told."""
    reports = []
    folder = write_checkpoint(tmp_path / name, files)
    weights = convert(folder, tmp_path / "out", "F16", reports.append).weights
    said = " ".join(report.task for report in reports if report.total is None)
    return weights, read_header(weights).metadata, said


def token_ids(files):
    return {token["content"]: token["id"] for token in files["tokenizer.json"]["added_tokens"]}


def embedder(more, **pooling):
    return (
        checkpoint_files("qwen3")
        | more
        | {
            "modules.json": [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}],
            "1_Pooling/config.json": {"pooling_mode": "mean", **pooling},
        }
    )


@pytest.mark.parametrize(
    ("case", "changes", "context"),
    [
        ("mistral", {"sliding_window": 64}, 64),
        ("mistral", {"max_position_embeddings": 8192}, 4096),
        ("mistral", {"max_position_embeddings": 8192, "sliding_window": None}, None),
        ("mistral", {"sliding_window": 512}, None),
        ("llama3", SLIDES, None),
        ("qwen3", SLIDES | {"max_window_layers": 1}, 64),
        ("qwen3", SLIDES | {"layer_types": ["sliding_attention", "full_attention"]}, 64),
        ("qwen3", SLIDES | {"max_window_layers": 0, "layer_types": ["full_attention"] * 2}, None),
        ("qwen3", SLIDES | {"max_window_layers": 2}, None),
        ("qwen3", SLIDES | {"max_window_layers": 0, "use_sliding_window": False}, None),
    ],
)
def test_the_context_ends_where_a_sliding_window_would_act(tmp_path, case, changes, context):
    files = checkpoint_files(case, **changes)
    _, values, said = outcome(tmp_path, files)
    written = values[f"{values['general.architecture']}.context_length"]
    assert written == (context or files["config.json"]["max_position_embeddings"])
    assert f"window, {context} tokens" in said if context else not said


def test_yarn_settings_outside_the_usual_ones(tmp_path):
    rope = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
    files = checkpoint_files("qwen3", rope_parameters=rope, original_max_position_embeddings=100)
    _, values, _ = outcome(tmp_path, files)
    assert values["qwen3.rope.scaling.attn_factor"] == pytest.approx(1 / (1 + 0.1 * math.log(4)))
    assert values["qwen3.rope.scaling.original_context_length"] == 100


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": ["linear_attention", "full_attention"]}, "linear_attention"),
        ({"rope_parameters": {"full_attention": YARN}}, "each type of layer"),
        ({"rope_parameters": YARN | {"truncate": False}}, "truncate"),
        ({"per_layer_config": {"1": {"sliding_window": 8}}}, "settings of their own"),
        ({"architectures": ["BertModel"], "is_decoder": True}, "decoder"),
    ],
)
def test_a_config_that_the_engine_cannot_follow_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        inspect_config(checkpoint_files("qwen3")["config.json"] | changes)


def test_the_engine_stops_at_each_of_five_tokens_and_avoids_suppressed_ones(tmp_path):
    files = checkpoint_files("llama3")
    ids = token_ids(files)
    stops = [ids["<|eot_id|>"], ids["<|end_of_text|>"], ids["<|eom_id|>"], 70, 71]
    banned = {"suppress_tokens": [72], "bad_words_ids": [[73]]}
    weights, _, _ = outcome(
        tmp_path, files | {"generation_config.json": {"eos_token_id": stops, **banned}}
    )
    with engine(weights) as post:

        def pushed_to(token):
            bias = [[token, 200], [74, 100]]
            return post("/completion", prompt="a", n_predict=2, logit_bias=bias, return_tokens=True)

        assert [pushed_to(token)["stop_type"] for token in (*stops, 75)] == ["eos"] * 5 + ["limit"]
        assert [pushed_to(token)["tokens"] for token in (72, 73)] == [[74, 74]] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eos_token_id": [70, 71, 72]}, "so many stop tokens"),
        ({"stop_strings": ["User:"]}, "stop_strings"),
        ({"forced_bos_token_id": 0}, "forced_bos_token_id"),
        ({"bad_words_ids": [[70, 71]]}, "several tokens"),
    ],
)
def test_a_rule_for_replies_that_gguf_cannot_hold_is_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        outcome(tmp_path, checkpoint_files("llama3") | {"generation_config.json": settings})


def test_defaults_that_gguf_cannot_hold_are_named(tmp_path):
    settings = {"do_sample": False, "no_repeat_ngram_size": 3, "num_beams": 1, "top_k": 5}
    _, _, said = outcome(
        tmp_path, checkpoint_files("llama3") | {"generation_config.json": settings}
    )
    assert said.endswith(": no_repeat_ngram_size=3, do_sample=false.")


def test_rules_for_spaces_that_the_engine_lacks_are_named(tmp_path):
    files = checkpoint_files("mistral")
    files["tokenizer_config.json"]["added_tokens_decoder"]["3"]["rstrip"] = True
    files["tokenizer.json"]["pre_tokenizer"] = {"type": "Metaspace", "prepend_scheme": "first"}
    _, _, said = outcome(tmp_path, files)
    assert "spaces beside '[INST]'" in said
    assert "space after each special token" in said


def test_an_embedders_prompts_length_and_width_are_named(tmp_path):
    more = {
        MODEL_SETTINGS: {"prompts": {"query": "Query: ", "document": ""}, "truncate_dim": 32},
        INPUT_SETTINGS: {"max_seq_length": 128},
    }
    _, _, said = outcome(tmp_path, embedder(more), "for-rerank-and-search")
    assert all(words in said for words in ('"Query: "', "first 128 tokens", "32 `dimensions`"))
    assert "document" not in said
    assert wanted_files(more) == sorted(more)


@pytest.mark.parametrize(
    ("more", "pooling", "message"),
    [
        ({MODEL_SETTINGS: {"prompts": {"q": "Q: "}, "default_prompt_name": "q"}}, {}, '"Q: "'),
        ({MODEL_SETTINGS: {"prompts": {"q": "Q: "}}}, {"include_prompt": False}, "prompt out"),
        ({INPUT_SETTINGS: {"do_lower_case": True}}, {}, "lowercases"),
    ],
)
def test_an_embedder_whose_vectors_would_differ_is_refused(tmp_path, more, pooling, message):
    with pytest.raises(InputError, match=message):
        outcome(tmp_path, embedder(more, **pooling))


@pytest.mark.parametrize(
    ("name", "changes", "card"),
    [
        ("qwen3-reranker-0.6b", {}, b""),
        ("models--Qwen--Qwen3-Reranker-4B/snapshots/0a1b", {}, b""),
        ("model", {"_name_or_path": "Qwen/Qwen3-Reranker-8B"}, b""),
        ("model", {}, b"---\nlicense: mit\n---\n# Qwen3-Reranker-0.6B\n"),
        ("model", {}, b"---\npipeline_tag: text-ranking\n---\n# Judge\n"),
    ],
)
def test_a_decoder_that_reranks_does_not_become_a_chat_model(tmp_path, name, changes, card):
    with pytest.raises(InputError, match=r"decoder that reranks.*Use a GGUF"):
        outcome(tmp_path, checkpoint_files("qwen3", **changes) | {"README.md": card}, name)


def test_a_chat_model_may_mention_rerankers(tmp_path):
    files = checkpoint_files("qwen3") | {"README.md": b"# Chat\nSee also:\n# Our reranker\n"}
    assert outcome(tmp_path, files, "rerankers/chat")[1]["general.architecture"] == "qwen3"


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("tokenizer_config.json", {"word_tokenizer_type": "mecab"}),
        ("tokenizer.json", {"pre_tokenizer": {"type": "WhitespaceSplit"}}),
        (
            "tokenizer.json",
            {"normalizer": {"type": "BertNormalizer", "handle_chinese_chars": False}},
        ),
    ],
)
def test_a_wordpiece_tokenizer_with_other_rules_is_refused(tmp_path, name, changes):
    for path in safetensors_folder("embed").iterdir():
        if path.name == name:
            (tmp_path / name).write_text(json.dumps(json.loads(path.read_bytes()) | changes))
        else:
            (tmp_path / path.name).symlink_to(path)
    with pytest.raises(InputError, match="another way than BERT's"):
        convert(tmp_path, tmp_path / "out", None, ignore_progress)
