"""What agents and their frameworks send, on every dialect."""

import json
import sys

import pytest

from tests.support.requests import CAPITAL, CITY_SCHEMA, user

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHAT, RESPONSES, MESSAGES, OLLAMA = (
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/api/chat",
)
WEATHER = {"name": "get_weather", "parameters": CITY_SCHEMA}
TOOL = {"type": "function", "function": WEATHER}
HERON = {"const": "heron"}
FORMAT = {"type": "json_schema", "json_schema": {"schema": HERON}}
NOTES = {"type": "namespace", "name": "mcp__notes", "tools": [{"type": "function", **WEATHER}]}
PARIS = '{"city": "Paris"}'
# After these the small model answers in prose.
HELLO = {"role": "assistant", "content": "<think>\n\n</think>\n\nHello, how are you?"}
IN_PROSE = [*user("Hi"), HELLO] * 2 + user("Hi")


def said(call):
    return {"role": "assistant", "content": "", "tool_calls": [{"id": "c1", **call}]}


def ask(server, path, **fields):
    asked = {"input": CAPITAL} if path == RESPONSES else {"messages": user(CAPITAL)}
    limit = fields.pop("limit", 1)
    if path == OLLAMA:
        asked |= {"options": {"temperature": 0, "num_predict": limit}, "stream": False}
    else:
        asked |= {
            "temperature": 0,
            "max_output_tokens" if path == RESPONSES else "max_tokens": limit,
        }
    reply = server.call(path, {"model": "chat"} | asked | fields)
    assert reply.status == 200, reply.text
    return reply


def prompt(server, messages, **fields):
    return ask(server, "/apply-template", messages=messages, **fields).json["prompt"]


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"store": True, "verbosity": "low"}, "store, verbosity"),
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (RESPONSES, {"user": "u", "text": {"verbosity": "low"}}, "user, text.verbosity"),
        (RESPONSES, {"reasoning": {"effort": "low"}}, "reasoning.effort"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools.web_search"),
        (RESPONSES, {"input": [{"type": "web_search_call"}, *user("Hi")]}, "input.web_search_call"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "thinking"),
        (MESSAGES, {"tools": [{"type": "web_search_1", "name": "s"}]}, "tools.web_search_1"),
        ("/v1/completions", {"prompt": "Hi", "best_of": 2}, "best_of"),
    ],
)
def test_a_hint_is_named_and_the_request_answered(server, path, fields, named):
    assert ask(server, path, **fields).headers["X-Stoker-Ignored"] == named


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"stop": ["", "zzz"]}),
        (CHAT, {"stop": ""}),
        (MESSAGES, {"stop_sequences": [""]}),
        (RESPONSES, {"extra_params": {"stop": [""]}}),
        ("/v1/completions", {"prompt": "The capital of France is", "stop": [""]}),
        ("/completion", {"prompt": "The capital of France is", "stop": [""]}),
    ],
)
def test_an_empty_stop_string_is_passed_over(server, path, fields):
    assert "Paris" in ask(server, path, limit=8, **fields).text


def test_llama_servers_flat_schema_holds(server):
    reply = ask(server, CHAT, limit=12, response_format={"type": "json_schema", "schema": HERON})
    assert json.loads(reply.json["choices"][0]["message"]["content"]) == "heron"


def test_echo_puts_each_prompt_before_its_replies(server):
    reply = ask(server, "/v1/completions", prompt=["The capital of France is", "1 2"], echo=True)
    first, second = (choice["text"] for choice in reply.json["choices"])
    assert (first, second[:3]) == ("The capital of France is Paris", "1 2")


def test_a_zstd_body(server):
    body = json.dumps({"model": "chat", "input": "Hi", "max_output_tokens": 1}).encode()
    assert server.call(RESPONSES, zstd.compress(body), {"Content-Encoding": "zstd"}).status == 200


def test_a_new_conversation_of_claude_code_finds_the_cache(server):
    def usage(stamp):
        line = f"x-anthropic-billing-header: cc_version=2.1.0.{stamp}; cch={stamp};"
        system = [{"type": "text", "text": text} for text in (line, "Keep files tidy. " * 10)]
        return ask(server, MESSAGES, system=system).json["usage"]

    usage("aaa")
    assert usage("b2b")["input_tokens"] <= 1


def test_empty_arguments_of_an_earlier_call_mean_none(tool_server):
    call = {"type": "function", "function": {"name": "now", "arguments": ""}}
    messages = [*user("Time?"), said(call), {"role": "tool", "content": "noon"}]
    assert '"arguments": {}' in prompt(tool_server, messages)


def test_a_model_without_vision_is_told_of_a_tools_image(tool_server, red_png):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{red_png}"}}
    call = {"type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "c1", "content": [image]}
    assert "gave an image" in prompt(tool_server, [*user("Look."), said(call), result])


def test_a_model_with_vision_sees_a_tools_image(server, red_png):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{red_png}"}}
    messages = [*user("Look."), {"role": "tool", "content": [image]}]
    assert "gave an image" not in prompt(server, messages, model="vision")


@pytest.mark.parametrize("stream", [False, True])
def test_older_functions_get_the_older_reply(tool_server, stream):
    fields = {"functions": [WEATHER], "function_call": {"name": "get_weather"}, "stream": stream}
    reply = ask(tool_server, CHAT, limit=40, **fields)
    choices = [c for event in (reply.events if stream else [reply.json]) for c in event["choices"]]
    calls = [c.get("message", c.get("delta")).get("function_call", {}) for c in choices]
    assert "".join(call.get("name", "") for call in calls) == "get_weather"
    assert list(json.loads("".join(call.get("arguments", "") for call in calls))) == ["city"]
    assert choices[-1]["finish_reason"] == "function_call"
    assert "tool_calls" not in reply.text


def test_older_and_custom_calls_in_the_history_reach_the_model(tool_server):
    messages = [
        *user("Go."),
        {"role": "assistant", "function_call": {"name": "get_weather", "arguments": PARIS}},
        {"role": "function", "name": "get_weather", "content": "sunny"},
        said({"type": "custom", "custom": {"name": "note", "input": "a hat"}}),
        {"role": "tool", "tool_call_id": "c1", "content": "saved"},
    ]
    text = prompt(tool_server, messages, tools=[{"type": "custom", "custom": {"name": "note"}}])
    assert f'"get_weather", "arguments": {PARIS}' in text
    assert "tool\nsunny" in text
    assert '"note", "arguments": {"input": "a hat"}' in text


def test_a_call_comes_back_with_its_namespace(tool_server):
    reply = ask(tool_server, RESPONSES, limit=40, tools=[NOTES], tool_choice="required")
    (call,) = reply.json["output"]
    assert (call["namespace"], call["name"]) == ("mcp__notes", "get_weather")


def test_a_custom_call_streams_to_openais_client(tool_server, openai_for):
    tools = [{"type": "custom", "name": "say"}]
    fields = {"input": "Say hi.", "max_output_tokens": 40, "temperature": 0, "tools": tools}
    create = openai_for(tool_server).responses.create
    events = list(create(model="chat", tool_choice=tools[0], stream=True, **fields))
    (call,) = events[-1].response.output
    deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    assert (call.type, call.name, call.input) == ("custom_tool_call", "say", "".join(deltas))
    assert call.input


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"tools": [TOOL], "response_format": FORMAT}),
        (CHAT, {"tools": [TOOL], "grammar": 'root ::= "heron"'}),
        (OLLAMA, {"tools": [TOOL], "format": HERON, "think": False}),
        (
            RESPONSES,
            {"tools": [NOTES], "text": {"format": {"type": "json_schema", "schema": HERON}}},
        ),
        (
            MESSAGES,
            {
                "tools": [{"name": "get_weather", "input_schema": CITY_SCHEMA}],
                "output_config": {"format": {"type": "json_schema", "schema": HERON}},
            },
        ),
    ],
)
def test_beside_tools_an_answer_fits_the_format(tool_server, path, fields, stream):
    history = {"input" if path == RESPONSES else "messages": IN_PROSE}
    reply = ask(tool_server, path, limit=14, stream=stream, **fields | history)
    if path == OLLAMA:
        text = "".join(line["message"]["content"] for line in reply.lines)
    elif path == RESPONSES:
        response = reply.events[-1]["response"] if stream else reply.json
        text = response["output"][0]["content"][0]["text"]
    elif path == MESSAGES:
        parts = [e.get("delta", {}) for e in reply.events] if stream else reply.json["content"]
        text = "".join(part.get("text", "") for part in parts)
    else:
        choices = [e["choices"][0] for e in (reply.events if stream else [reply.json])]
        text = "".join(c.get("message", c.get("delta")).get("content") or "" for c in choices)
    assert text.strip().strip('"') == "heron"


def test_beside_a_format_the_model_may_call_a_tool(tool_server):
    call = {"type": "function", "function": {"name": "get_weather", "arguments": PARIS}}
    example = [*user("Weather in Paris?"), said(call) | {"reasoning_content": " "}]
    fields = {"tools": [TOOL], "response_format": FORMAT, "parallel_tool_calls": False}
    reply = ask(tool_server, CHAT, limit=40, messages=example * 4 + example[:1], **fields)
    (choice,) = reply.json["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["name"] == "get_weather"
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "tool_calls")


def test_several_choices_with_logprobs_beside_tools_and_a_format(tool_server):
    fields = {"tools": [TOOL], "response_format": FORMAT, "n": 2, "logprobs": True}
    choices = ask(tool_server, CHAT, limit=14, messages=IN_PROSE, **fields).json["choices"]
    assert [json.loads(choice["message"]["content"]) for choice in choices] == ["heron"] * 2
    assert all(choice["logprobs"]["content"] for choice in choices)


def test_a_level_of_effort_that_the_template_lacks_is_passed_over(tool_server):
    reply = ask(tool_server, CHAT, reasoning_effort="ultra")
    assert reply.headers["X-Stoker-Ignored"] == "reasoning_effort"
