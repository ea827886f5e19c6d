import json

import anthropic
import pytest

from tests.support.requests import CAPITAL, CITY_SCHEMA, COLOUR, PARAMETERS, user

TOOLS = [{"name": name, "input_schema": schema} for name, schema in PARAMETERS.items()]
DEFAULTS = {
    "model": "chat",
    "messages": user(CAPITAL),
    "max_tokens": 60,
    "extra_body": {"temperature": 0},
}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server, anthropic_for):
    def ask(running=server, **fields):
        messages = anthropic_for(running).messages
        if request.param == "whole":
            return messages.create(**DEFAULTS | fields)
        with messages.stream(**DEFAULTS | fields) as stream:
            return stream.get_final_message()

    return ask


def test_reply_usage_and_token_count(ask, server, anthropic_for):
    ask(system="Be brief.", max_tokens=1)
    reply = ask(system="Be brief.", max_tokens=10)
    assert "Paris" in reply.content[0].text
    count = anthropic_for(server).messages.count_tokens
    total = count(model="chat", system="Be brief.", messages=user(CAPITAL)).input_tokens
    assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens) == (1, total - 1)


def test_stop_reasons(ask):
    assert ask(max_tokens=1).stop_reason == "max_tokens"
    stopped = ask(stop_sequences=["Paris"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Paris")


def test_output_format(ask):
    reply = ask(output_config={"format": {"type": "json_schema", "schema": CITY_SCHEMA}})
    assert (json.loads(reply.content[0].text), reply.stop_reason) == ({"city": "Paris"}, "end_turn")


def test_named_tool_choice_is_enforced(ask, tool_server):
    reply = ask(tool_server, tools=TOOLS, tool_choice={"type": "tool", "name": "get_time"})
    (use,) = reply.content
    assert (reply.stop_reason, use.name, use.input) == ("tool_use", "get_time", {"zone": "UTC"})


def test_thinking_can_be_switched_on_and_off(ask, tool_server):
    reply = ask(tool_server, thinking={"type": "enabled", "budget_tokens": 4}, max_tokens=12)
    assert [block.type for block in reply.content] == ["thinking", "text"]
    reply = ask(tool_server, thinking={"type": "disabled"}, max_tokens=3)
    assert [block.type for block in reply.content] == ["text"]


def test_image(server, anthropic_for, red_png):
    source = {"type": "base64", "media_type": "image/png", "data": red_png}
    messages = user([{"type": "image", "source": source}, {"type": "text", "text": COLOUR}])
    reply = anthropic_for(server).messages.create(
        **DEFAULTS | {"model": "vision", "messages": messages}
    )
    assert "red" in reply.content[0].text.lower()
    assert reply.timings["predicted_n"] == reply.usage.output_tokens


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS},
        {
            "tool_choice": {"type": "tool", "name": "web_search"},
            "tools": [{"type": "web_search_20250305", "name": "web_search"}],
        },
        {"messages": user([{"type": "document", "source": {"type": "base64", "data": "AAAA"}}])},
        {"messages": user([{"type": "search_result"}])},
    ],
)
def test_refused_by_name_in_anthropics_shape(ask, fields):
    with pytest.raises(anthropic.BadRequestError, match=f"`{next(iter(fields))}`") as refusal:
        ask(**fields)
    assert refusal.value.body["type"] == "error"
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
