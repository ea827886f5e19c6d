"""Cuts, refusals, growth and setting the context, through the real engine."""

import re

import anthropic
import openai
import pytest

from tests.support.requests import user
from tests.support.server import serving, wait_until

SYSTEM = {"role": "system", "content": "Be brief."}
LONG = "Opening words go here. " + "word " * 600 + "The end."


def history(turns):
    messages = [SYSTEM]
    for number in range(turns):
        messages += [*user(f"Question {number}."), {"role": "assistant", "content": "Yes."}]
    return messages[:-1]


def dropped(reply):
    return int(reply.headers.get("X-Stoker-Truncated", 0))


def ollama(server, route, model, options=(), **fields):
    options = {"num_ctx": 256, "num_predict": 32, **dict(options)}
    body = {"model": model, "stream": False, "options": options, **fields}
    return server.call(f"/api/{route}", body)


def prompt_of(server, route, model, options=(), **fields):
    reply = ollama(server, route, model, options, _debug_render_only=True, **fields)
    assert reply.status == 200, reply.text
    return reply.json["_debug_info"]["rendered_template"], dropped(reply)


def count(server, text):
    return len(server.call("/tokenize", {"model": "chat", "content": text}).json["tokens"])


@pytest.mark.parametrize("model", ["chat", "go"])
def test_the_oldest_turns_go_and_the_loss_is_reported(instructed, model):
    whole, none = prompt_of(instructed, "chat", model, messages=history(30), truncate=False)
    prompt, lost = prompt_of(instructed, "chat", model, messages=history(30))
    assert prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n")
    assert ("Question 29." in prompt, "Question 0." in prompt) == (True, False)
    assert (none, lost) == (0, count(instructed, whole) - count(instructed, prompt))
    assert 256 // 4 < count(instructed, prompt) <= 256 - 32
    assert f"{model}: dropped {lost} tokens" in instructed.log


def test_a_growing_conversation_keeps_its_cache_between_steps(instructed):
    losses, cached = [], []
    for turns in range(20, 30):
        body = {"model": "cutting", "messages": history(turns), "max_tokens": 1, "num_ctx": 256}
        reply = instructed.call("/v1/chat/completions", body)
        timings = reply.json["timings"]
        losses.append(dropped(reply))
        cached.append(timings["cache_n"] > 3 * timings["prompt_n"])
    assert all(losses)
    assert len(set(losses)) <= 3
    assert sum(cached) >= 7


def test_a_tool_loop_keeps_its_task_and_whole_rounds(instructed):
    messages = [SYSTEM, *user("The task.")]
    for number in range(20):
        call = {"function": {"name": "step", "arguments": {"n": number}}}
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": f"result {number}"},
        ]
    prompt, _ = prompt_of(instructed, "chat", "go", messages=messages)
    assert "The task.<|im_end|>\n<|im_start|>assistant\n<tool_call>" in prompt
    calls = re.findall(r'"n":(\d+)', prompt)
    assert calls == re.findall(r"result (\d+)", prompt)
    assert ("19" in calls, "0" in calls) == (True, False)


@pytest.mark.parametrize("model", ["chat", "go"])
def test_a_long_message_loses_its_middle_inside_the_template(instructed, model):
    messages = [SYSTEM, *user(LONG)]
    prompt, lost = prompt_of(
        instructed, "chat", model, {"num_keep": 3}, messages=messages, truncate=True
    )
    assert "Be brief.<|im_end|>\n<|im_start|>user\nOpening words word" in prompt
    assert prompt.endswith("word The end.<|im_end|>\n<|im_start|>assistant\n")
    assert lost > 300
    assert 215 < count(instructed, prompt) <= 256 - 32


def test_a_cut_breaks_no_character(instructed):
    prompt, _ = prompt_of(instructed, "chat", "chat", messages=user("鬱🦜é" * 300), truncate=True)
    assert set(prompt.split("user\n")[1].split("<")[0]) == set("鬱🦜é")


def test_raw_prompts_suffixes_and_contexts_are_cut_too(instructed):
    raw, lost = prompt_of(instructed, "generate", "chat", prompt=LONG, raw=True, truncate=True)
    assert re.fullmatch(r"Opening words go( word)+ The end\.", raw)
    assert 128 <= count(instructed, raw) == count(instructed, LONG) - lost
    filled, _ = prompt_of(instructed, "generate", "infill", prompt=LONG, suffix=LONG, truncate=True)
    assert re.fullmatch(r"\[Opening words go here\.( word)+\] Opening.* The end\.", filled)
    context = instructed.call("/tokenize", {"model": "chat", "content": LONG}).json["tokens"]
    prompt, _ = prompt_of(instructed, "generate", "go", prompt="Hi there, you.", context=context)
    assert "The end.<|im_start|>user\nHi there, you." in prompt
    assert count(instructed, prompt) <= 256 - 32


def test_a_stream_has_the_header_and_a_prompt_that_fits_has_none(instructed):
    reply = ollama(
        instructed,
        "chat",
        "chat",
        {"num_predict": 1},
        messages=user(LONG),
        stream=True,
        truncate=True,
    )
    assert dropped(reply) > 300
    assert reply.lines[-1]["prompt_eval_count"] < 256
    assert not dropped(ollama(instructed, "chat", "chat", {"num_predict": 1}, messages=history(2)))


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat", {"messages": [*history(3)[:-1], *user(LONG)]}),
        ("chat", {"messages": [{"role": "system", "content": LONG}, *user("Hi")]}),
        ("generate", {"prompt": LONG}),
        ("generate", {"prompt": LONG, "raw": True}),
        ("generate", {"prompt": LONG, "context": [5] * 300}),
    ],
    ids=["message", "system", "prompt", "raw", "after a context"],
)
def test_no_message_is_cut_unasked(instructed, route, fields):
    reply = ollama(instructed, route, "chat", **fields)
    assert (reply.status, '"truncate": true' in reply.json["error"]) == (400, True)


def test_a_message_that_barely_fits_stays_whole_while_older_turns_go(instructed):
    text = "word " * 225
    prompt, lost = prompt_of(instructed, "chat", "chat", messages=[*history(9)[:-1], *user(text)])
    assert (text in prompt, "Question" in prompt, lost > 0) == (True, False, True)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/api/chat"])
def test_a_huge_prompt_is_refused_from_its_beginning(instructed, path):
    text = "word " * 20_000 + "1" * 200_000  # A token for each word, and for each digit.
    given = {"prompt": text} if path == "/v1/completions" else {"messages": user(text)}
    reply = instructed.call(path, {"model": "chat", **given})
    assert (reply.status, "is estimated" in reply.text) == (400, True)
    assert 55_000 < max(map(int, re.findall(r"(\d+) tokens", reply.text))) < 65_000


def test_a_large_prompt_of_few_tokens_is_not_refused(instructed):
    body = {"model": "chat", "messages": user(("-" * 64 + "\n") * 1100)}
    assert instructed.call("/v1/messages/count_tokens", body).json["input_tokens"] < 6000
    assert prompt_of(instructed, "chat", "chat", {"num_ctx": 0}, messages=body["messages"])[1] == 0


def test_what_no_cut_can_help_and_truncate_false_are_refused(instructed):
    tools = [{"type": "function", "function": {"name": "x" + "1" * 300}}]
    for fields in (
        {"messages": history(30), "truncate": False},
        {"tools": tools, "truncate": True},
    ):
        reply = ollama(instructed, "chat", "go", **{"messages": user("Hi")} | fields)
        assert reply.status == 400
        assert reply.json["error"].startswith("the input length exceeds the context length")


@pytest.mark.parametrize(("words", "num_ctx"), [(600, 256), (9000, 0)])
def test_other_dialects_refuse_in_their_own_words(ask, claude, instructed, words, num_ctx):
    messages, extra, window = user("word " * words), {"num_ctx": num_ctx}, num_ctx or 8192
    if not num_ctx:
        instructed.call("/stoker/stop", {"model": "chat"})
    with pytest.raises(openai.BadRequestError, match=f"context length is {window} tokens") as error:
        ask("chat", messages, extra, stream=True)
    assert error.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=rf"too long: \d+ tokens > {window} max"):
        claude.messages.create(model="chat", messages=messages, max_tokens=1, extra_body=extra)
    native = instructed.call("/completion", {"model": "chat", "prompt": [5] * words, **extra})
    assert native.json["error"].items() >= {"code": 400, "n_prompt_tokens": words}.items()
    assert native.json["error"]["type"] == "exceed_context_size_error"


def test_other_dialects_cut_when_asked(instructed):
    body = {"model": "chat", "input": LONG, "max_output_tokens": 1, "num_ctx": 64}
    assert dropped(instructed.call("/v1/responses", body | {"truncation": "auto"})) > 500
    body = {"model": "cutting", "prompt": LONG, "max_tokens": 1, "num_ctx": 64}
    assert dropped(instructed.call("/v1/completions", body)) > 500
    body |= {"model": "chat", "truncate": True}
    assert dropped(instructed.call("/completion", body)) > 500
    body = {"model": "cutting", "messages": user(LONG), "num_ctx": 64}
    assert instructed.call("/v1/messages/count_tokens", body).json["input_tokens"] > 600


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/embeddings", {"input": ["A cat.", "word " * 600]}),
        ("/v1/embeddings", {"input": [2000] * 602, "dimensions": 8}),
        ("/embedding", {"content": "word " * 600}),
        ("/api/embeddings", {"prompt": "word " * 600}),
    ],
    ids=["texts", "tokens", "native", "older"],
)
def test_an_embedder_that_is_set_to_cut_does_so_on_every_route(instructed, path, fields):
    reply = instructed.call(path, {"model": "cutting-embedder", **fields})
    assert (reply.status, dropped(reply)) == (200, 90)


def test_a_model_without_any_template_gets_the_bare_prompt_as_in_ollama(instructed):
    assert prompt_of(instructed, "generate", "base", prompt="Once upon")[0] == "Once upon"
    assert prompt_of(instructed, "chat", "base", messages=user("Once upon"))[0] == "Once upon"
    body = {"model": "base", "messages": user("Hi")}
    assert instructed.call("/apply-template", body).json["prompt"].startswith("<|im_start|>")


@pytest.mark.parametrize(
    ("fields", "headers", "window"),
    [
        ({"num_ctx": 64, "options": {"num_ctx": 96}}, {}, 64),
        ({"options": {"num_ctx": 96}}, {"X-Stoker-Num-Ctx": "128"}, 96),
        ({}, {"x-stoker-num-ctx": "128"}, 128),
    ],
)
def test_the_context_is_set_by_field_option_or_header(instructed, fields, headers, window):
    body = {"model": "chat", "messages": user(LONG), **fields}
    assert instructed.call("/v1/chat/completions", body, headers).json["error"]["n_ctx"] == window


@pytest.mark.parametrize(
    "fields",
    [
        {"num_ctx": -1},
        {"num_ctx": "8k"},
        {"options": []},
        {"options": {"num_ctx": "big"}},
        {"options": {"num_ctx": -5}},
        {"keep_alive": "soon"},
    ],
)
def test_bad_terms_are_refused_by_name(instructed, fields):
    reply = instructed.call("/v1/messages", {"model": "chat", "messages": user("Hi"), **fields})
    assert (reply.status, reply.json["error"]["param"]) == (400, next(iter(fields)))


def test_unknown_options_are_reported_safely(instructed):
    options = {"numctx": 1, "a\r\nb: é": 1, "num_predict": 1}
    body = {"model": "chat", "messages": user("Hi"), "options": options}
    ignored = instructed.call("/v1/chat/completions", body).headers["X-Stoker-Ignored"]
    assert ignored == "options.numctx, options.a%0D%0Ab%3A%20%C3%A9"


def test_a_cut_with_a_keep_alive_of_zero_loads_once(instructed):
    instructed.call("/stoker/stop", {"model": "chat"})
    before = instructed.log.count("Loading")
    body = {"model": "cutting", "messages": history(9), "max_tokens": 1, "num_ctx": 64}
    assert dropped(instructed.call("/v1/chat/completions", body | {"keep_alive": 0}))
    assert instructed.log.count("Loading") == before + 1
    wait_until(lambda: "cutting:latest" not in instructed.call("/api/ps").text)


def test_an_automatic_context_grows_before_anything_is_cut(instructed_env):
    with serving(env=instructed_env | {"STOKER_MAX_MEMORY": "720M"}) as server:

        def context():
            return server.call("/api/ps").json["models"][0]["context_length"]

        def lost(words):
            messages = user("word " * words)
            return prompt_of(
                server, "chat", "long", {"num_ctx": 0}, messages=messages, truncate=True
            )[1]

        assert not lost(10)
        automatic = context()
        body = {"model": "long", "messages": user("word " * 17000)}
        assert server.call("/v1/chat/completions", body).json["error"]["n_ctx"] > automatic
        assert context() == automatic
        assert not lost(automatic + 100)
        assert context() > automatic + 100
        assert lost(17000)
