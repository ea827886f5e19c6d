import asyncio
import json

from hypothesis import given
from hypothesis import strategies as st

from stoker.inference.events import End, TextDelta
from stoker.inference.messages import repaired
from stoker.inference.request import Message, TextPart
from stoker.inference.tools import as_forced_call
from stoker.server.anthropic import parse_messages
from stoker.server.openai.responses_request import Toolbox, parse_input
from stoker.server.openai.tools import CallShapes, custom_input

CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}


def as_json(messages):
    return [message.to_json() for message in messages]


def test_anthropic_blocks_become_chat_messages():
    turns = [
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": ""},
                {"type": "tool_use", "id": "c1", "name": "f", "input": {"a": 1}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "c1", "content": "no", "is_error": True},
                {"type": "document", "title": "T", "source": {"type": "text", "data": "Body"}},
            ],
        },
    ]
    assert as_json(parse_messages("Be brief.", turns, [].append)) == [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [CALL]},
        {"role": "tool", "content": "Error:\nno", "tool_call_id": "c1"},
        {"role": "user", "content": "T\nBody"},
    ]


def test_response_items_of_one_turn_become_one_message():
    given_items = [
        {"role": "developer", "content": "Two."},
        {"type": "reasoning", "summary": [], "content": [{"text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "c1", "name": "f", "arguments": '{"a":1}'},
        {"type": "function_call_output", "call_id": "c1", "output": "ok"},
    ]
    assert as_json(parse_input("One.", given_items, Toolbox([].append))) == [
        {"role": "system", "content": "One.\n\nTwo."},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [CALL]},
        {"role": "tool", "content": "ok", "tool_call_id": "c1"},
    ]


VALUES = st.recursive(
    st.text(' }{"a\\') | st.integers(),
    lambda inner: st.dictionaries(st.text("k}"), inner),
    max_leaves=4,
)


@given(
    st.dictionaries(st.text("k} "), VALUES, max_size=3),
    st.sampled_from([None, 2]),
    st.integers(1, 9),
)
def test_a_forced_call_is_the_same_however_its_text_is_split(arguments, indent, size):
    text = json.dumps({"name": 'a"b', "arguments": arguments}, indent=indent) + "\n"

    async def batches():
        for start in range(0, len(text), size):
            yield [TextDelta(text[start : start + size])]
        yield [End("stop")]

    async def read():
        return [event async for events in as_forced_call(batches()) for event in events]

    *deltas, end = asyncio.run(read())
    assert deltas[0].name == 'a"b'
    assert json.loads("".join(delta.text for delta in deltas)) == arguments
    assert end.reason == "tool_calls"


def test_the_billing_line_goes_however_it_is_sent():
    line = "x-anthropic-billing-header: cc_version=2.1.3.79a; cc_entrypoint=sdk-cli;"
    rules = TextPart("Be brief.")
    for content, left in [
        (f"{line}\nBe brief.", "Be brief."),
        (f"{line} cch=a5;Be brief.", "Be brief."),
        ([TextPart(line), rules], [rules]),
    ]:
        assert repaired([Message("system", content)])[0].content == left
    assert repaired([Message("system", line)]) == []


def test_hosted_blocks_are_named_and_a_tools_pdf_is_told_of():
    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    found = {"type": "search_result", "title": "T", "content": [{"type": "text", "text": "Body"}]}
    hosted = [{"type": "server_tool_use"}, {"type": "web_search_tool_result"}]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [pdf, found]}
    turns = [
        {"role": "assistant", "content": [*hosted, {"type": "text", "text": "Found."}]},
        {"role": "user", "content": [result]},
        {"role": "system", "content": "Late."},
    ]
    ignored = []
    read = parse_messages("", turns, ignored.append)
    assert [(each.role, each.content) for each in read] == [
        ("assistant", "Found."),
        ("tool", "[The tool gave a document, which you cannot see.]\nT\nBody"),
        ("system", "Late."),
    ]
    assert ignored == ["messages.server_tool_use", "messages.web_search_tool_result"]


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "tools": list(tools)}


def test_each_tool_has_a_name_of_its_own_and_its_call_goes_back_as_it_came():
    find, tools = {"type": "function", "name": "find"}, Toolbox([].append)
    given_tools = [find, namespace("a", find), namespace("b", find), find | {"name": "a__find"}]
    names = tools.add(given_tools, "tools")
    calls = [tools.call_item(name, "{}") for name in names]
    assert [(call.get("namespace"), call["name"]) for call in calls] == [
        (None, "find"),
        ("a", "find"),
        ("b", "find"),
        (None, "a__find"),
    ]
    assert [tools.flat_name(call["name"], call.get("namespace")) for call in calls] == names


def test_items_bring_tools_and_earlier_calls_use_their_flat_names():
    tools = Toolbox([].append)
    tools.add([{"type": "tool_search", "execution": "client"}], "tools")
    found = namespace("notes", {"type": "function", "name": "find"})
    given_items = [
        {
            "type": "additional_tools",
            "tools": [namespace("functions", {"type": "custom", "name": "run"})],
        },
        {"type": "tool_search_call", "call_id": "1", "arguments": {"query": "notes"}},
        {"type": "tool_search_output", "call_id": "1", "tools": [found]},
        {"type": "function_call", "call_id": "2", "name": "find", "namespace": "notes"},
        {"type": "custom_tool_call", "call_id": "3", "name": "run", "input": "ls"},
        {"type": "custom_tool_call_output", "call_id": "3", "output": "a.txt"},
    ]
    searched, listed, called, result = as_json(parse_input("", given_items, tools))
    assert [f.name for f in tools.functions] == ["tool_search", "run", "notes__find"]
    assert searched["tool_calls"][0]["function"]["name"] == "tool_search"
    assert listed["content"] == "Tools found: notes__find"
    assert [call["function"] for call in called["tool_calls"]] == [
        {"name": "notes__find", "arguments": ""},
        {"name": "run", "arguments": '{"input":"ls"}'},
    ]
    assert result == {"role": "tool", "content": "a.txt", "tool_call_id": "3"}
    assert tools.call_item("tool_search", '{"query": "x"}')["arguments"] == {"query": "x"}


@given(st.text('a"\\\n}\U0001f600', max_size=6), st.integers(0, 80))
def test_a_custom_call_that_is_cut_keeps_the_start_of_its_input(text, length):
    arguments = json.dumps({"input": text})
    assert custom_input(arguments) == text
    assert text.startswith(custom_input(arguments[:length]))


def test_a_chats_custom_call_is_sent_whole_and_in_its_place():
    shapes = CallShapes({"tools": [{"type": "custom", "custom": {"name": "run"}}]})
    deltas = [
        {"index": 0, "id": "c0", "type": "function", "function": {"name": "run", "arguments": "{"}},
        {"index": 0, "function": {"arguments": '"input": "ls"}'}},
        {"index": 1, **CALL},
    ]
    choices = [{"delta": {"tool_calls": [delta]}} for delta in deltas]
    for choice in choices:
        shapes.restore(choice)
    assert [call for choice in choices for call in choice["delta"].get("tool_calls", [])] == [
        {"index": 0, "id": "c0", "type": "custom", "custom": {"name": "run", "input": "ls"}},
        {"index": 1, **CALL},
    ]
