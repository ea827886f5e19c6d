"""Real checkpoints on the real engine, against what transformers computes from them."""

import base64
import io
import json

import pytest
from PIL import Image

from stoker.convert import convert
from stoker.models.compatibility import marked_query, tokenize_request
from stoker.notes import ignore_progress
from tests.support.converted import DOCUMENTS, QUERIES, REFERENCE, TEXTS, converted, engine
from tests.support.models import safetensors_folder

EXPECTED = json.loads(REFERENCE.read_text())["real"]


def numbers(text):
    return [float(number) for number in text.split()]


def tokenised(post):
    replies = [post("/tokenize", content=text, add_special=True) for text in TEXTS]
    return [" ".join(map(str, reply["tokens"])) for reply in replies]


def marked(post, query):
    return marked_query(query, post("/tokenize", **tokenize_request(query))["tokens"])


def answer(post, content):
    messages = [{"role": "user", "content": content}]
    reply = post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=200)
    assert reply["choices"][0]["finish_reason"] == "stop"
    return reply["choices"][0]["message"]["content"]


def linked_copy(name, folder, *left_out):
    folder.mkdir()
    for path in safetensors_folder(name).iterdir():
        if path.name not in left_out:
            (folder / path.name).symlink_to(path)
    return folder


def test_a_chat_model_answers_and_stops(tmp_path):
    result = convert(safetensors_folder("chat"), tmp_path, None, ignore_progress)
    assert (result.quantization, result.projector) == ("Q8_0", None)
    with engine(result.weights, "-c", 512) as post:
        assert tokenised(post) == EXPECTED["tokens"]["chat"]
        assert "Paris" in answer(post, "What is the capital of France?")
        assert marked(post, QUERIES[0]) == QUERIES[0]


@pytest.mark.full
def test_a_vision_model_sees(tmp_path):
    # The published size enlarges every picture to 17 tiles, which takes a minute or two.
    folder = linked_copy("vision", tmp_path / "vision", "preprocessor_config.json")
    settings = json.loads((safetensors_folder("vision") / "preprocessor_config.json").read_text())
    settings["size"]["longest_edge"] = 512
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    result = converted(folder, None)
    picture = io.BytesIO()
    Image.new("RGB", (64, 64), "green").save(picture, "PNG")
    url = "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
    question = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What colour is this? Answer in one word."},
    ]
    with engine(result.weights, "--mmproj", result.projector, "-c", 2048) as post:
        assert tokenised(post) == EXPECTED["tokens"]["vision"]
        assert "green" in answer(post, question).lower()


def test_an_embedder_gives_the_original_vectors(tmp_path):
    result = convert(safetensors_folder("embed"), tmp_path, None, ignore_progress)
    assert result.quantization == "F16"
    with engine(result.weights, "--embeddings") as post:
        assert tokenised(post) == EXPECTED["tokens"]["embed"]
        vectors = post("/v1/embeddings", input=DOCUMENTS)["data"]
        assert marked(post, QUERIES[0]) == QUERIES[0]
    for vector, start in zip(vectors, EXPECTED["vector_starts"], strict=True):
        assert vector["embedding"][:16] == pytest.approx(numbers(start), abs=0.001)


def test_a_reranker_gives_the_original_scores(tmp_path):
    result = convert(safetensors_folder("rerank"), tmp_path, None, ignore_progress)
    with engine(result.weights, "--reranking") as post:
        assert tokenised(post) == EXPECTED["tokens"]["rerank"]
        for query, expected in zip(QUERIES, EXPECTED["scores"], strict=True):
            results = post("/rerank", query=marked(post, query), documents=DOCUMENTS)["results"]
            scores = [r["relevance_score"] for r in sorted(results, key=lambda r: r["index"])]
            assert scores == pytest.approx(numbers(expected), abs=0.05)


def test_a_word_list_stands_in_for_tokenizer_json(tmp_path):
    old = linked_copy("embed", tmp_path / "old", "tokenizer.json", "vocab.txt")
    words = (safetensors_folder("embed") / "vocab.txt").read_text("utf-8")
    (old / "vocab.txt").write_bytes(words.replace("\n", "\r\n").encode("utf-8-sig"))
    new = linked_copy("embed", tmp_path / "new")
    assert converted(old).weights.read_bytes() == converted(new).weights.read_bytes()
