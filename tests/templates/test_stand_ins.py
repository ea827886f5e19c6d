"""The Go templates that stand in for Ollama's renderers."""

# ruff: noqa: RUF001

import datetime

import pytest

from stoker.templates.choice import STAND_INS
from stoker.templates.output import OutputParser
from stoker.templates.template import Template
from tests.templates.cases import say

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]


def render(name, messages, **fields):
    return Template(STAND_INS[name]).render(messages, today=datetime.date(2024, 3, 1), **fields)


@pytest.mark.parametrize("name", STAND_INS)
def test_every_message_stays_in_its_place(name):
    roles = ("system", "user", "assistant", "system", "user")
    prompt = render(name, [say(role, f"text{n}") for n, role in enumerate(roles)])
    places = [prompt.index(f"text{n}") for n in range(len(roles))]
    assert places == sorted(places)


def test_olmo_opens_its_thought():
    assert render("olmo3-32b-think", [say("user", "Hi")], think=True) == (
        "<|im_start|>system\nYou are a helpful AI assistant.<|im_end|>\n"
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>"
    )


def test_cogito_reads_a_call_back_as_it_renders_it():
    written = (
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>look\n"
        '```json\n{"at":"it"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>'
    )
    call = {"function": {"name": "look", "arguments": {"at": "it"}}}
    chat = [say("user", "Go"), say("assistant", "") | {"tool_calls": [call]}, say("tool", "Seen")]
    prompt = render("cogito", chat, tools=TOOLS, think=True)
    assert prompt.endswith(
        f"<｜User｜>Go<｜Assistant｜>{written}<｜end▁of▁sentence｜><｜tool▁outputs▁begin｜>"
        "<｜tool▁output▁begin｜>Seen<｜tool▁output▁end｜><｜tool▁outputs▁end｜>"
        "<｜Assistant｜><think>\n"
    )
    parser = OutputParser(Template(STAND_INS["cogito"]), prompt=prompt, tools=TOOLS, thinks=True)
    parsed, rest = parser.feed(f"Hm.</think>{written}"), parser.finish()
    assert (parsed.thinking, parsed.content + rest.content) == ("Hm.", "")
    assert [(each.name, each.arguments) for each in parsed.calls] == [("look", {"at": "it"})]
