"""Requests that each fit the context but together overfill it, on the real engine."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.requests import user
from tests.support.server import serving

CHAT = "/v1/chat/completions"
COUNT = "Count on: " + ", ".join(map(str, range(10, 24))) + ","
LONG = {"temperature": 0, "ignore_eos": True, "max_tokens": 200}


@pytest.fixture(scope="module")
def small(models_home):
    with serving("-m", "chat", "-c", 512, env={"STOKER_HOME": models_home}) as server:
        assert server.call("/props").json["total_slots"] == 4
        yield server


def together(server, *calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(lambda call: server.call(*call), calls))


def counts_on(text):
    numbers = [int(part) for part in text.split(",")[:-1]]
    return len(numbers) > 30 and numbers == list(range(24, 24 + len(numbers)))


def test_paused_replies_go_on_where_they_stopped(small):
    begun = [*user("Count."), {"role": "assistant", "content": COUNT}]
    chat = LONG | {"messages": begun}
    streamed, whole, completion, native = together(
        small,
        (CHAT, chat | {"stream": True, "stream_options": {"include_usage": True}}),
        (CHAT, chat),
        ("/v1/completions", LONG | {"prompt": COUNT}),
        ("/completion", LONG | {"prompt": COUNT}),
    )
    assert "cancel task" in small.engine_log, "nothing was paused"
    assert "Context size has been exceeded" not in small.engine_log
    events = streamed.events
    deltas = [event["choices"][0]["delta"] for event in events if event["choices"]]
    assert counts_on("".join(delta.get("content") or "" for delta in deltas))
    assert (len({event["id"] for event in events}), sum("role" in d for d in deltas)) == (1, 1)
    assert ["timings" in event for event in events[:-2]] == [False] * (len(events) - 2)
    assert counts_on(whole.json["choices"][0]["message"]["content"])
    assert counts_on(completion.json["choices"][0]["text"])
    assert counts_on(native.json["content"])
    prompt = small.call(f"{CHAT}/input_tokens", chat).json["input_tokens"]
    for reply in (events[-1], whole.json):
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (
            prompt,
            200,
        )
        assert reply["timings"]["predicted_n"] == 200
    assert (native.json["tokens_predicted"], native.json["prompt"]) == (200, COUNT)


@pytest.mark.full
def test_drafted_replies_are_paused_in_time(small):
    line = "The ferry leaves the north pier at seven and returns before dark. "
    body = LONG | {"prompt": (line * 4).rstrip(), "max_tokens": 280}
    before = len(small.engine_log)
    replies = [reply.json for reply in together(small, *[("/completion", body)] * 3)]
    log = small.engine_log[before:]
    assert "cancel task" in log, "nothing was paused"
    # The cache may fill, but only while an idle slot holds cells that the engine can take.
    assert log.count("failed to find free space") == log.count("purging slot")
    for reply in replies:
        assert reply["content"].split() == (line * 30).split()[: len(reply["content"].split())]
        assert reply["tokens_predicted"] == reply["timings"]["predicted_n"] == 280
        assert reply["timings"]["draft_n_accepted"] > 200


@pytest.mark.full
def test_constrained_replies_survive_a_full_context(small):
    item = {"enum": ["one two three four five six seven eight"]}
    schema = {"type": "array", "items": item, "minItems": 14, "maxItems": 14}
    body = {"messages": user("List."), "json_schema": schema, "stream": True, "temperature": 0}
    for reply in together(small, *[(CHAT, body)] * 4):
        text = "".join(e["choices"][0]["delta"].get("content") or "" for e in reply.events)
        assert json.loads(text) == item["enum"] * 14


def test_long_prompts_take_turns(small):
    bodies = [
        {"messages": user(f"{word} " * 300), "max_tokens": 4} for word in ("cat", "dog", "sun")
    ]
    bodies[2] |= {"logprobs": True}
    assert [reply.status for reply in together(small, *((CHAT, b) for b in bodies))] == [200] * 3


@pytest.mark.full
def test_each_prompt_of_a_batch_takes_its_own_turn(small):
    reply = small.call("/v1/completions", LONG | {"prompt": [COUNT] * 3}).json
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2]
    assert all(counts_on(choice["text"]) for choice in reply["choices"])
    assert reply["usage"]["completion_tokens"] == 3 * 200


def test_choices_that_would_overfill_the_context_end_with_length(small):
    reply = small.call(CHAT, LONG | {"messages": user("Hi"), "n": 4}).json
    assert [choice["finish_reason"] for choice in reply["choices"]] == ["length"] * 4
    assert 480 < reply["usage"]["total_tokens"] <= 512


def test_a_long_whole_reply_keeps_its_logprobs(small):
    body = {
        "messages": [*user("Count."), {"role": "assistant", "content": COUNT}],
        "logprobs": True,
    }
    (choice,) = small.call(CHAT, LONG | body | {"max_tokens": 70}).json["choices"]
    assert (
        "".join(t["token"] for t in choice["logprobs"]["content"]) == choice["message"]["content"]
    )


def test_short_requests_without_a_limit_run_side_by_side(small):
    body = {"messages": user("Hi"), "ignore_eos": True, "stream": True}
    streams = [small.open(CHAT, body) for _ in range(3)]
    try:
        assert sum(slot["is_processing"] for slot in small.call("/slots").json) == 3
    finally:
        for stream in streams:
            stream.close()
