import json

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from stoker.api.anthropic import messages as anthropic_messages
from stoker.api.forced_call import ForcedCallWriter
from stoker.api.replies import Writer
from stoker.api.responses import items

CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}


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
    system = "x-anthropic-billing-header: v=1; cch=a5145;Be brief."
    converted = anthropic_messages.to_messages(
        system, msgspec.convert(turns, list[anthropic_messages.Message])
    )
    assert converted == [
        {"role": "system", "content": "x-anthropic-billing-header: v=1; cch=0;Be brief."},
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
    assert items.to_messages("One.", given_items) == [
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
    writer = ForcedCallWriter(Writer("m"))
    choices = [{"delta": {"content": text[i : i + size]}} for i in range(0, len(text), size)]
    choices.append({"delta": {}, "finish_reason": "stop"})
    sent = [event["choices"][0] for c in choices for event in writer.events({"choices": [c]})]
    functions = [call["function"] for c in sent for call in c["delta"].get("tool_calls", [])]
    assert functions[0]["name"] == 'a"b'
    assert json.loads("".join(function["arguments"] for function in functions)) == arguments
    assert sent[-1]["finish_reason"] == "tool_calls"
