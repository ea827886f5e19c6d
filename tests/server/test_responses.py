import json

import openai
import pytest

from tests.support.requests import CAPITAL, CITY_SCHEMA, COLOUR, PARAMETERS, user

TOOLS = [{"type": "function", "name": name, "parameters": p} for name, p in PARAMETERS.items()]
DEFAULTS = {"model": "chat", "input": CAPITAL, "temperature": 0, "max_output_tokens": 60}


@pytest.fixture
def ask(server, openai_for):
    return lambda running=server, **fields: openai_for(running).responses.create(
        **DEFAULTS | fields
    )


def test_reply_and_token_count(ask, server, openai_for):
    reply = ask(instructions="Be brief.")
    assert "Paris" in reply.output_text
    assert reply.usage.input_tokens_details.cached_tokens == reply.timings["cache_n"]
    count = openai_for(server).responses.input_tokens.count
    assert (
        count(model="chat", input=CAPITAL, instructions="Be brief.").input_tokens
        == reply.usage.input_tokens
    )


def test_stream_of_a_reply_that_follows_a_schema(server, openai_for):
    text = {"format": {"type": "json_schema", "name": "city", "schema": CITY_SCHEMA}}
    with openai_for(server).responses.stream(**DEFAULTS, text=text) as stream:
        events = list(stream)
        final = stream.get_final_response()
    deltas = "".join(e.delta for e in events if e.type == "response.output_text.delta")
    assert json.loads(deltas) == {"city": "Paris"}
    assert final.output_text == deltas
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_a_cut_reply_is_incomplete_and_has_logprobs(ask):
    reply = ask(max_output_tokens=2, top_logprobs=2, include=["message.output_text.logprobs"])
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [len(token.top_logprobs) for token in reply.output[0].content[0].logprobs] == [2, 2]


def test_tool_round_trip(ask, tool_server, openai_for):
    choice = {"type": "function", "name": "get_time"}
    with openai_for(tool_server).responses.stream(**DEFAULTS, tools=TOOLS, tool_choice=choice) as s:
        (call,) = (called := s.get_final_response()).output
    assert (call.name, json.loads(call.arguments)) == ("get_time", {"zone": "UTC"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "noon " * 50}
    before = ask(tool_server, tools=TOOLS, max_output_tokens=1)
    after = ask(tool_server, input=[*user(CAPITAL), call, result], tools=TOOLS, max_output_tokens=1)
    assert after.usage.input_tokens > before.usage.input_tokens + 50
    stored = {"previous_response_id": called.id, "input": [result]}
    again = ask(tool_server, **stored, tools=TOOLS, max_output_tokens=1).usage
    assert again.input_tokens_details.cached_tokens == after.usage.input_tokens - 1


def test_thinking(ask, tool_server):
    reply = ask(tool_server, reasoning={"effort": "low"}, extra_body={"thinking_budget_tokens": 4})
    assert reply.output[0].type == "reasoning"
    assert reply.output[0].content[0].text


def test_image(ask, red_png):
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{red_png}"}
    reply = ask(model="vision", input=user([image, {"type": "input_text", "text": COLOUR}]))
    assert "red" in reply.output_text.lower()


@pytest.mark.parametrize(
    "fields",
    [
        {"previous_response_id": 1},
        {"conversation": "conv_1"},
        {"background": True},
        {"truncation": "middle"},
        {"tool_choice": {"type": "web_search"}, "tools": [{"type": "web_search"}]},
        {"tools": TOOLS},
        {"input": [{"type": "item_reference"}]},
        {"input": user([{"type": "input_file", "file_id": "f"}])},
    ],
)
def test_refused_by_name(ask, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(**fields)
    assert refusal.value.param == next(iter(fields))
