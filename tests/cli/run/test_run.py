"""`stoker run` for one answer, on real models."""

import json
import math
import re

import pytest
from PIL import Image

from stoker import load
from tests.support.chatting import scripted_server
from tests.support.commands import stoker
from tests.support.server import serving

FRANCE = "What is the capital of France?"
GREEDY = ("--temperature", "0", "--max-tokens", "24")


@pytest.fixture(scope="module")
def server(models_home):
    env = {"STOKER_HOME": models_home, "STOKER_API_KEY": "secret"}
    # Otherwise every image is scaled up to 17 tiles.
    with serving("--image-max-tokens", 64, env=env) as running:
        yield running


@pytest.fixture
def joined(server, monkeypatch):
    """The test's own home is empty, so only the running server can answer for a name."""
    monkeypatch.setenv("STOKER_HOST", server.url)
    monkeypatch.setenv("STOKER_API_KEY", "secret")


def test_a_file_is_answered_by_a_private_server_and_continued_from_elsewhere(models, tmp_path):
    weights = models["chat"].weights[0]
    first = stoker("run", f"./{weights.name}", FRANCE, *GREEDY, "--verbose", cwd=weights.parent)
    assert "Paris" in first.stdout
    assert "eval rate" not in first.stdout
    second = stoker("run", "--continue", "And of Italy?", cwd=tmp_path)
    assert "Rome" in second.stdout
    assert re.search(r"load duration: .*prompt eval rate: .*\neval rate: ", second.stderr, re.S)


def test_another_program_at_the_address_gets_no_key_and_no_prompt(models_home):
    with scripted_server(signature="other") as other:
        env = {"STOKER_HOME": models_home, "STOKER_HOST": other.url, "STOKER_API_KEY": "secret"}
        assert "Paris" in stoker("run", "chat", FRANCE, *GREEDY, "--no-history", env=env).stdout
    assert (other.keys, other.requests) == ([None], [])


def test_a_running_server_answers_piped_input(joined):
    assert "Paris" in stoker("run", "Chat", *GREEDY, input=FRANCE).stdout


def test_a_wrong_key_is_an_error(joined):
    result = stoker("run", "chat", FRANCE, env={"STOKER_API_KEY": "wrong"}, status=1)
    assert "Set STOKER_API_KEY" in result.stderr


def test_a_model_that_cannot_be_pulled_is_an_error(joined):
    assert "127.0.0.1" in stoker("run", "absent", FRANCE, status=1).stderr


def test_an_empty_prompt_only_loads_the_model_on_the_terms_given(joined, server):
    def loaded():
        models = server.call("/api/ps", headers={"Authorization": "Bearer secret"}).json["models"]
        return [model for model in models if model["name"] == "chat:latest"]

    assert stoker("run", "chat", "", "--keepalive", "-1m").stdout == ""
    assert int(loaded()[0]["expires_at"][:4]) > 2200
    stoker("run", "chat", "--keepalive", "0")
    assert loaded() == []


def test_the_exact_prompt_is_shown_and_nothing_is_recorded(joined, home):
    flags = ("--show-prompt", "--system", "Be\x1bbrief.", "--think")
    result = stoker("run", "chat", "Hi", *flags)
    assert result.stdout == (
        "<|im_start|>system\nBe\x1bbrief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
        "<|im_start|>assistant\n"
    )
    assert "does not support thinking" in result.stderr
    assert not (home / "chats").exists()


def test_a_running_server_keeps_to_the_context_that_is_asked_for(joined):
    long = ("run", "chat", "apple " * 300, "--ctx-size", "256", "--max-tokens", "1")
    assert "was truncated" in stoker(*long, "--truncate").stderr
    result = stoker(*long, status=1)
    assert (result.stdout, "--truncate cuts it" in result.stderr) == ("", True)
    assert "the context holds 256. Send less, or give a larger --ctx-size." in result.stderr
    assert "in this process" not in result.stderr


def test_a_reply_cut_at_its_limit_is_said_so(joined):
    result = stoker("run", "chat", "Tell a long story.", "--temperature", "0", "--max-tokens", "3")
    assert "cut at the limit of 3 tokens" in result.stderr
    assert 1 <= len(result.stdout.split()) <= 3


def test_a_schema_constrains_the_reply(joined):
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    schema["additionalProperties"] = False
    result = stoker("run", "chat", FRANCE, *GREEDY, "--format", json.dumps(schema))
    assert json.loads(result.stdout) == {"city": "Oslo"}


def test_an_embedding_model_prints_its_vector(joined):
    vector = json.loads(stoker("run", "embed", "hello").stdout)
    assert (len(vector), math.hypot(*vector)) == (384, pytest.approx(1, abs=1e-3))


def test_a_long_text_is_embedded_with_a_warning_or_refused(joined):
    result = stoker("run", "embed", "--dimensions", "8", "--truncate", input="apple " * 600)
    assert (len(json.loads(result.stdout)), "was truncated" in result.stderr) == (8, True)
    result = stoker("run", "embed", "--truncate=false", input="apple " * 600, status=1)
    assert (result.stdout, "602 tokens, and the context holds 512" in result.stderr) == ("", True)


def test_a_reranker_is_refused(joined):
    assert "is a reranker" in stoker("run", "rerank", "hello", status=2).stderr


def test_a_vision_model_sees_the_image_and_another_refuses_it(joined, tmp_path):
    Image.new("RGB", (64, 64), "red").save(tmp_path / "a b.png")
    question = f"'{tmp_path}/a b.png' What color is this image?"
    assert "red" in stoker("run", "vision", question, *GREEDY).stdout.lower()
    assert "cannot see images" in stoker("run", "chat", question, status=2).stderr


def test_a_program_chats_streams_embeds_and_reranks_without_the_terminal(joined, capfd):
    options = {"temperature": 0, "max_tokens": 12}
    with load("chat") as chat, load("embed") as embedder, load("rerank") as ranker:
        assert "Paris" in chat.chat(FRANCE, **options).text
        pieces = list(stream := chat.stream(FRANCE, **options))
        assert "Paris" in "".join(pieces)
        assert len(pieces) <= stream.reply.completion_tokens <= 12
        assert list(map(len, embedder.embed(["a", "b"], dimensions=8))) == [8, 8]
        documents = ["Bananas are yellow.", "Paris is the capital of France."]
        wrong, right = ranker.rerank(FRANCE, documents)
        assert wrong < right
    assert capfd.readouterr().out == ""
