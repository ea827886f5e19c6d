"""Generated checkpoints against what llama.cpp's tools and transformers made of them."""

import json
import platform

import pytest

from stoker.convert import QUANTIZATIONS, writer
from stoker.errors import StokerError
from tests.support.checkpoints import CASES, write_case
from tests.support.converted import (
    REFERENCE,
    TEXTS,
    converted,
    engine,
    metadata_summary,
    tensor_summary,
)

EXPECTED = json.loads(REFERENCE.read_text())
# The engine assumes the same.
NOT_WRITTEN = {"tokenizer.ggml.add_sep_token": "BOOL false"}

every_case = pytest.mark.parametrize("case", CASES)


def without_digests(summary):
    return {kind: line.rpartition(" ")[0] for kind, line in summary.items()}


@every_case
@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_tensors_are_those_of_llama_cpp(tmp_path, case, quantization):
    summary = tensor_summary(converted(write_case(tmp_path / case, case), quantization).weights)
    expected = EXPECTED[case]["tensors"][quantization]
    assert without_digests(summary) == without_digests(expected)
    # Other processors fuse multiplications and additions, which moves some roundings.
    if platform.machine() == "x86_64" or quantization == "F16":
        assert summary == expected


@every_case
def test_metadata_is_that_of_llama_cpp(tmp_path, case):
    summary = metadata_summary(converted(write_case(tmp_path / case, case)).weights)
    expected = EXPECTED[case]["metadata"]
    assert {key: (NOT_WRITTEN | summary).get(key) for key in expected} == expected


@every_case
def test_the_engine_tokenises_and_predicts_as_transformers_does(tmp_path, case):
    expected = EXPECTED[case]
    with engine(converted(write_case(tmp_path / case, case)).weights) as post:
        tokens = [post("/tokenize", content=text, add_special=True)["tokens"] for text in TEXTS]
        reply = post("/completion", prompt=tokens[0], n_predict=1, n_probs=20, temperature=0)
    assert [" ".join(map(str, ids)) for ids in tokens] == expected["tokens"]
    best = reply["completion_probabilities"][0]["top_logprobs"]
    logprobs = {str(entry["id"]): entry["logprob"] for entry in best}
    assert {token: logprobs.get(token) for token in expected["logprobs"]} == pytest.approx(
        expected["logprobs"], abs=0.02
    )


def test_sentencepiece_scores_are_recovered_from_merges(tmp_path):
    folder = write_case(tmp_path / "model", "mistral")
    (folder / "tokenizer.model").unlink()
    with engine(converted(folder).weights) as post:
        tokens = [post("/tokenize", content=text, add_special=True)["tokens"] for text in TEXTS]
    assert [" ".join(map(str, ids)) for ids in tokens] == EXPECTED["mistral"]["tokens"]


@pytest.mark.parametrize("chunk_values", [1, 40_000])
def test_the_chunk_size_changes_nothing(tmp_path, monkeypatch, chunk_values):
    folder = write_case(tmp_path / "model", "llama3")
    whole = converted(folder, "Q4_0").weights.read_bytes()
    monkeypatch.setattr(writer, "CHUNK_VALUES", chunk_values)
    assert converted(folder, "Q4_0").weights.read_bytes() == whole


def test_numpy_stands_in_where_ggml_exports_no_quantiser(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_ggml_quantizer", lambda: None)
    folder = write_case(tmp_path / "model", "qwen3")
    expected = EXPECTED["qwen3"]["tensors"]
    assert tensor_summary(converted(folder, "Q8_0").weights) == expected["Q8_0"]
    head = {"output.weight": expected["Q8_0"]["output.weight"]}
    assert tensor_summary(converted(folder, "Q4_0").weights) == expected["Q4_0"] | head
    with pytest.raises(StokerError, match="Choose Q4_0, Q8_0 or F16"):
        converted(folder, "Q4_K_M")
