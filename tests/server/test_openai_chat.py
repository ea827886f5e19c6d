import json

import openai
import pytest

from tests.support.requests import CAPITAL, CITY_SCHEMA, COLOUR, PARAMETERS, user

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema}}
    for name, schema in PARAMETERS.items()
]
BEGUN = [*user(CAPITAL), {"role": "assistant", "content": "The capital of France is"}]
SCHEMA_FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY_SCHEMA}}


@pytest.fixture
def ask(server, openai_for):
    def ask(running=server, **fields):
        defaults = {"model": "chat", "messages": user(CAPITAL), "temperature": 0, "max_tokens": 40}
        return openai_for(running).chat.completions.create(**defaults | fields)

    return ask


def named(name):
    return {"type": "function", "function": {"name": name}}


def test_reply_keeps_timings_and_cached_tokens(ask):
    ask(max_tokens=1)
    reply = ask(max_tokens=12)
    assert "Paris" in reply.choices[0].message.content
    assert reply.model == "chat"
    assert reply.usage.prompt_tokens_details.cached_tokens == reply.usage.prompt_tokens - 1
    assert reply.timings["cache_n"] == reply.usage.prompt_tokens - 1


def test_stream_has_the_text_then_usage_and_timings(ask):
    chunks = list(ask(stream=True, max_tokens=12, stream_options={"include_usage": True}))
    assert "Paris" in "".join(c.choices[0].delta.content or "" for c in chunks if c.choices)
    assert {chunk.model for chunk in chunks} == {"chat"}
    assert chunks[-1].usage.completion_tokens == chunks[-1].timings["predicted_n"]


def test_max_completion_tokens_and_n(ask):
    reply = ask(max_tokens=None, max_completion_tokens=2, n=2)
    assert [choice.finish_reason for choice in reply.choices] == ["length", "length"]


def test_json_schema(ask):
    assert json.loads(ask(response_format=SCHEMA_FORMAT).choices[0].message.content) == {
        "city": "Paris"
    }


@pytest.mark.parametrize("alternatives", [0, 3])
def test_logprobs(ask, alternatives):
    tokens = ask(logprobs=True, top_logprobs=alternatives, max_tokens=2).choices[0].logprobs.content
    assert [len(token.top_logprobs) for token in tokens] == [alternatives] * 2
    assert all(token.logprob < 0 for token in tokens)


def test_logprobs_with_tools_and_room_for_a_long_reply(ask, tool_server):
    fields = {"logprobs": True, "top_logprobs": 2, "max_tokens": 100, "stop": " "}
    choice = ask(tool_server, tools=TOOLS, **fields).choices[0]
    assert "".join(token.token for token in choice.logprobs.content) == choice.message.content
    assert len(choice.logprobs.content[0].top_logprobs) == 2


def test_image(ask, red_png):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{red_png}"}}
    reply = ask(model="vision", messages=user([image, {"type": "text", "text": COLOUR}]))
    assert "red" in reply.choices[0].message.content.lower()
    with pytest.raises(openai.BadRequestError, match="needs vision input"):
        ask(messages=user([image]))


def test_a_damaged_image_is_the_callers_fault(ask):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(openai.BadRequestError, match="image"):
        ask(model="vision", messages=user([image]))


def test_tools_are_refused_when_the_template_has_no_place_for_them(ask):
    with pytest.raises(openai.BadRequestError, match="`tools` has no place") as refusal:
        ask(tools=TOOLS)
    assert refusal.value.param == "tools"
    assert ask(tools=TOOLS, tool_choice="none", max_tokens=1).choices[0].message.content


def test_named_tool_choice_is_enforced(ask, tool_server):
    choice = ask(tool_server, tools=TOOLS, tool_choice=named("get_time")).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_time")
    assert json.loads(call.function.arguments) == {"zone": "UTC"}
    assert not choice.message.content


def test_required_is_enforced_with_parallel_calls_too(ask, tool_server):
    reply = ask(tool_server, tools=TOOLS, tool_choice="required", parallel_tool_calls=True)
    assert reply.choices[0].finish_reason == "tool_calls"
    assert "index" not in reply.choices[0].message.tool_calls[0].model_dump()


@pytest.mark.parametrize("logprobs", [False, True])
def test_a_begun_reply_is_continued_and_not_repeated(ask, logprobs):
    assert (
        ask(messages=BEGUN, logprobs=logprobs, max_tokens=1).choices[0].message.content == " Paris"
    )


def test_a_limit_of_zero_writes_nothing_and_may_be_spelled_as_a_float(ask):
    assert ask(max_tokens=0.0).choices[0].message.content == ""


def test_usage_counts_every_prompt(server):
    body = {"model": "chat", "prompt": [[10, 11], [10, 11, 12]], "max_tokens": 1}
    assert server.call("/v1/completions", body).json["usage"]["prompt_tokens"] == 5


def test_required_call_streams(tool_server, openai_for):
    with openai_for(tool_server).chat.completions.stream(
        model="any", messages=user(CAPITAL), tools=TOOLS, tool_choice="required", max_tokens=60
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert list(json.loads(call.function.arguments)) == PARAMETERS[call.function.name]["required"]


def test_a_call_that_the_model_chooses_is_parsed_by_the_engine(ask, tool_server):
    opening = '<tool_call>\n{"name": "get_time", "arguments":'
    messages = [*user("What time is it?"), {"role": "assistant", "content": opening}]
    reply = ask(tool_server, messages=messages, tools=TOOLS, parallel_tool_calls=False)
    assert reply.choices[0].message.tool_calls[0].function.name == "get_time"


def test_thinking(ask, tool_server):
    reply = ask(tool_server, reasoning_effort="low", extra_body={"thinking_budget_tokens": 4})
    assert reply.choices[0].message.reasoning_content
    assert "think>" not in reply.choices[0].message.content


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"tools": TOOLS, "tool_choice": named("other")}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "required", "tools": TOOLS, "messages": BEGUN}, "tool_choice"),
        ({"tools": [{"type": "custom"}]}, "tools"),
        ({"functions": [{}]}, "functions"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": -5}, "max_tokens"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format"),
        ({"messages": []}, "messages"),
        ({"messages": "hello"}, "messages"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(ask, fields, name):
    with pytest.raises(openai.BadRequestError, match=f"`{name}`") as refusal:
        ask(**fields)
    assert refusal.value.param == name


def test_hints_are_reported_as_ignored(server):
    body = {"model": "chat", "messages": user("Hi"), "max_tokens": 1, "store": False, "user": "u"}
    body["messages"][0]["name"] = "ann"
    ignored = server.call("/chat/completions", body).headers["X-Stoker-Ignored"]
    assert ignored == "user, messages.name"


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_over_the_context_is_refused_with_a_status(ask, tool_server, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(tool_server, messages=user("word " * 3000), stream=stream)
    assert refusal.value.type == "exceed_context_size_error"


def test_an_unknown_model_and_one_of_the_wrong_kind(ask, models):
    for name in ("nothing", str(models["chat"].weights[0])):
        with pytest.raises(openai.NotFoundError):
            ask(model=name)
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
        ask(model="embed")


def test_completions_with_logprobs(server, openai_for):
    prompt = "The capital of France is"
    create = openai_for(server).completions.create
    reply = create(model="chat", prompt=prompt, max_tokens=2, temperature=0, logprobs=2)
    logprobs = reply.choices[0].logprobs
    assert logprobs.tokens[0] == " Paris"
    assert logprobs.text_offset == [len(prompt), len(prompt) + 6]
    assert logprobs.top_logprobs[0][" Paris"] == logprobs.token_logprobs[0]
    chunks = create(model="chat", prompt=prompt, max_tokens=2, temperature=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[0].text
    with pytest.raises(openai.BadRequestError, match="`suffix`"):
        create(model="chat", prompt=prompt, suffix=".")


def test_models(server, openai_for, anthropic_for):
    names = {"chat:latest", "embed:latest", "rerank:latest", "vision:latest"}
    assert {model.id for model in openai_for(server).models.list()} == names
    assert {model.id for model in anthropic_for(server).models.list()} == names
    assert openai_for(server).models.retrieve("embed").id == "embed"


def test_audio_routes_say_that_the_model_has_no_audio(server, openai_for):
    audio = openai_for(server).audio
    with pytest.raises(openai.APIStatusError, match="audio") as refusal:
        audio.transcriptions.create(model="chat", file=("a.wav", b"RIFF\0\0\0\0WAVE"))
    assert refusal.value.status_code == 501
    with pytest.raises(openai.APIStatusError) as refusal:
        audio.speech.create(model="chat", input="Hello", voice="alloy")
    assert refusal.value.status_code in (400, 501)
