import datetime
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.templates.output import OutputParser, Parsed, ParsedCall
from stoker.templates.template import Template
from tests.templates.cases import ARGUMENTS, CALLS, FAMILIES, TOOLS, say

SOURCES = FAMILIES | {"list": "{{ range .Messages }}{{ if .ToolCalls }}[{}]{{ end }}{{ end }}"}
NOW, NOW_TEXT = ParsedCall("now", {}), '{"name": "now", "arguments": {}}'
OSLO = ParsedCall("get_weather", {"city": 'O"}\\'})
OSLO_TEXT = r'{"parameters": {"city": "O\"}\\"}, "name": "get_weather"}'


def parse(family, pieces, prompt="", tools=TOOLS, thinks=True):
    parser = OutputParser(Template(SOURCES[family]), prompt=prompt, tools=tools, thinks=thinks)
    parts = [*map(parser.feed, pieces), parser.finish()]
    return Parsed(
        "".join(part.thinking for part in parts),
        "".join(part.content for part in parts),
        tuple(call for part in parts for call in part.calls),
    )


def parse_both_ways(family, text, **options):
    whole = parse(family, [text], **options)
    assert parse(family, text, **options) == whole
    return whole


@pytest.mark.parametrize(
    ("prompt", "text", "thinking", "content"),
    [
        ("", " <think>\n a <b </think>\n\n c ", "a <b ", "c "),
        ("<think>\n", "\na</think>b</think>", "a", "b</think>"),
        ("<think>\n\n</think>\n", " a", "", " a"),
        ("", "a <think>b</think>", "", "a <think>b</think>"),
        ("", "<think>cut short </thi", "cut short </thi", ""),
        ("", " <thi", "", " <thi"),
        ("", f"<think><tool_call>{NOW_TEXT}</think>", f"<tool_call>{NOW_TEXT}", ""),
    ],
)
def test_thinking(prompt, text, thinking, content):
    assert parse_both_ways("qwen", text, prompt=prompt) == Parsed(thinking, content)


def test_nothing_is_parsed_that_was_not_asked_for():
    text = f"<think>a</think><tool_call>{NOW_TEXT}</tool_call>"
    assert parse_both_ways("qwen", text, tools=[], thinks=False) == Parsed(content=text)


@pytest.mark.parametrize(
    ("family", "before", "after"),
    [
        ("llama", "assistant<|end_header_id|>\n\n", None),
        ("qwen", "assistant\n", None),
        ("mistral", "[/INST]", "</s>"),
        ("deepseek", "Assistant\uff5c>", None),
        ("granite", "assistant<|end_of_role|>", "<|end_of_text|>"),
        ("command-r", "<|CHATBOT_TOKEN|>\n", "<|END_OF_TURN_TOKEN|>"),
    ],
)
def test_calls_are_read_as_their_template_writes_them(family, before, after):
    messages = [say("user", "?"), say("assistant", tool_calls=CALLS)]
    prompt = Template(FAMILIES[family]).render(messages, today=datetime.date.min)
    reply = prompt.partition(before)[2].split(after or "\0")[0]
    calls = ParsedCall("get_weather", ARGUMENTS), NOW
    assert parse_both_ways(family, reply) == Parsed(calls=calls)


@pytest.mark.parametrize(
    ("family", "text", "content", "calls"),
    [
        (
            "qwen",
            f"So: <tool_call>\n{OSLO_TEXT}\n</tool_call>\n<tool_call>{NOW_TEXT}",
            "So: ",
            [OSLO, NOW],
        ),
        ("qwen", f"<tool_call>{NOW_TEXT}</tool_call>\n[1] is next", "[1] is next", [NOW]),
        (
            "qwen",
            f"<tool_call>{NOW_TEXT}</tool_call>and now<tool_call>{OSLO_TEXT}",
            "and now",
            [NOW, OSLO],
        ),
        ("qwen", f'<tool_call>{{"a": 1</tool_call><tool_call>\n{NOW_TEXT}', '{"a": 1', [NOW]),
        ("qwen", '<tool_call>{"name": "now"}</tool_call>', "", [NOW]),
        ("qwen", '<tool_call>{"name": "now", "arguments": "{}"}', "", [NOW]),
        ("qwen", '<tool_call>{"now": {}}}', "", [NOW]),
        (
            "qwen",
            f'<tool_call>{{"calls": [{{"function": {NOW_TEXT}}}, {OSLO_TEXT}]}}',
            "",
            [NOW, OSLO],
        ),
        ("mistral", f"[TOOL_CALLS] [{NOW_TEXT}, {OSLO_TEXT}]", "", [NOW, OSLO]),
        (
            "mistral",
            '[TOOL_CALLS]get_weather[ARGS]{"name": "now"}',
            "",
            [ParsedCall("get_weather", {"name": "now"})],
        ),
        ("llama", f"{NOW_TEXT}; {OSLO_TEXT}", "", [NOW, OSLO]),
        ("llama", f"{NOW_TEXT} and now {OSLO_TEXT}", "and now", [NOW, OSLO]),
        ("list", f"[ {NOW_TEXT},\n{OSLO_TEXT}]", "", [NOW, OSLO]),
        ("command-r", f"Action: ```json\n[{NOW_TEXT}]```\nAction taken", "Action taken", [NOW]),
    ],
)
def test_calls(family, text, content, calls):
    assert parse_both_ways(family, text) == Parsed("", content, tuple(calls))


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen", "a <tool_ca"),
        ("qwen", "The <tool_call> tag is {not} used now."),
        ("qwen", '<tool_call>{"name": "other", "arguments": {"now": {}}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "now", "arguments": {"a": "cut'),
        ("qwen", NOW_TEXT),
        ("mistral", "[TOOL_CALLS]know[ARGS]{}"),
        ("llama", f"For example {NOW_TEXT}"),
        ("llama", f' {{"answer": "now"}} {NOW_TEXT}'),
        ("list", f"[1] {NOW_TEXT}"),
    ],
)
def test_what_is_not_a_call_stays_content(family, text):
    assert parse_both_ways(family, text) == Parsed(content=text)


def test_text_and_calls_are_passed_on_as_soon_as_they_are_certain():
    parser = OutputParser(Template(FAMILIES["qwen"]), prompt="", tools=TOOLS, thinks=True)
    assert parser.feed("<think>a</") == Parsed(thinking="a")
    assert parser.feed("think>b <") == Parsed(content="b ")
    assert parser.feed("i") == Parsed(content="<i")
    assert parser.feed(f"<tool_call>{NOW_TEXT}") == Parsed(calls=(NOW,))


PIECES = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "now"),
    *(NOW_TEXT, OSLO_TEXT, "{}", "é", *'{}[]"\\< \n,'),
]


@pytest.mark.parametrize("family", ["qwen", "mistral", "llama", "list"])
@given(st.lists(st.sampled_from(PIECES), max_size=12), st.lists(st.integers(0, 150)))
def test_any_split_gives_the_same_and_loses_nothing(family, pieces, cuts):
    text = "".join(pieces)
    bounds = itertools.pairwise([0, *sorted(cuts), None])
    whole = parse_both_ways(family, text)
    assert parse(family, [text[start:end] for start, end in bounds]) == whole
    assert (whole.thinking + whole.content).count("é") == text.count("é")
    if not whole.calls and "<think>" not in text:
        assert whole.content == text
