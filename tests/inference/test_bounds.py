"""No size or count in a request makes the engine allocate without bound."""

import pytest

from stoker.errors import InputError
from stoker.inference.sampling import bounded
from tests.support.ollama_cases import picture
from tests.support.requests import user

PROMPT = {"model": "chat", "prompt": "The capital of France is", "n_predict": 1, "temperature": 0}


@pytest.mark.parametrize("size", [100_000_000, 1e8, -1, -(2**32) + 10**8])
def test_a_window_is_at_most_the_context(size):
    body = {"repeat_last_n": size, "dry_penalty_last_n": size}
    assert bounded(body, 512) == dict.fromkeys(body, 512)


def test_what_is_within_bounds_stays():
    body = {"repeat_last_n": 0, "logprobs": True, "n_probs": 262_144, "n_predict": 1, "stop": ["a"]}
    assert bounded(body, 512) == body


@pytest.mark.parametrize(
    "body",
    [
        {"stop": ["a"] * 1025},
        {"stop": "a" * 70_000},
        {"samplers": "d" * 33},
        {"dry_sequence_breakers": list(map(str, range(65)))},
        {"n_probs": 1000},
        {"top_logprobs": -1},
    ],
)
def test_too_much_is_refused_by_name(body):
    with pytest.raises(InputError, match=f"`{next(iter(body))}`"):
        bounded(body, 512)


def test_the_engine_gets_the_bounded_request(instructed):
    asked = {"repeat_last_n": 10**8, "dry_penalty_last_n": 10**8, "stop": ["", "x"]}
    reply = instructed.call("/completion", PROMPT | asked).json
    used = reply["generation_settings"]
    assert (reply["content"], used["stop"]) == (" Paris", ["x"])
    assert used["repeat_last_n"] == used["dry_penalty_last_n"] <= 8192


def test_an_empty_prompt_tells_nothing_of_the_slot(instructed):
    assert instructed.call("/completion", PROMPT).json["tokens_cached"] > 0
    empty = PROMPT | {"prompt": ""}
    assert instructed.call("/completion", empty).json["tokens_cached"] == 0
    assert instructed.call("/completion", empty | {"stream": True}).events[-1]["tokens_cached"] == 0
    verbose = instructed.call("/v1/completions", empty | {"verbose": True}).json["__verbose"]
    assert verbose["tokens_cached"] == 0
    chosen = {"response_fields": ["tokens_cached"]}
    assert instructed.call("/completion", empty | chosen).json == {"tokens_cached": 0}
    assert instructed.call("/completion", PROMPT | chosen).json["tokens_cached"] > 0


def test_several_choices_for_an_empty_prompt_are_refused(instructed):
    assert "`n` must be 1" in instructed.call("/completion", PROMPT | {"prompt": "", "n": 2}).error


def test_pictures_past_the_context_are_refused_before_they_are_unpacked(instructed):
    data = picture("PNG")
    prompt = {"prompt_string": "Describe them", "multimodal_data": [data] * 500}
    assert (
        "tokens of media"
        in instructed.call("/completion", {"model": "vision", "prompt": prompt}).error
    )
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    chat = {"model": "vision", "messages": user([part] * 500)}
    assert instructed.call("/v1/chat/completions", chat).status == 400
    assert "exceeds the available context" not in instructed.engine_log
