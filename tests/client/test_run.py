"""`stoker run` for one answer, on real models."""

import json
import math

import pytest
from PIL import Image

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
    assert "eval rate" in second.stderr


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


def test_an_unknown_model_is_an_error(joined):
    assert "absent" in stoker("run", "absent", FRANCE, status=1).stderr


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


def test_a_reranker_is_refused_by_either_server(joined, models):
    for model in ("rerank", models["rerank"].weights[0]):
        assert "is a reranker" in stoker("run", model, "hello", status=2).stderr


def test_a_vision_model_sees_the_image_and_another_refuses_it(joined, tmp_path):
    Image.new("RGB", (64, 64), "red").save(tmp_path / "a b.png")
    question = f"'{tmp_path}/a b.png' What color is this image?"
    assert "red" in stoker("run", "vision", question, *GREEDY).stdout.lower()
    assert "cannot see images" in stoker("run", "chat", question, status=2).stderr
