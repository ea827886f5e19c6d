"""A model's reply gives the same thinking, content and calls however it is split."""

from collections.abc import Iterable

import msgspec

from fuzz.mutators import text_mutator
from fuzz.samples import FAMILIES, TOOLS
from fuzz.target import Target
from stoker.templates.output import OutputParser, Parsed
from stoker.templates.template import Template

_BARE_LIST = "{{ range .Messages }}{{ if .ToolCalls }}[{}]{{ end }}{{ end }}"
_TEMPLATES = [Template(source) for source in (*FAMILIES.values(), _BARE_LIST)]
_CALLS = [
    '{"name": "weather", "arguments": {"city": "O\\"}\\\\"}}',
    '{"tool_name": "now", "parameters": "{}"}',
    'now[ARGS]{"a": [1]}',
    '{"calls": [{"now": {}}]}',
]
_WORDS = [
    *sorted({text for t in _TEMPLATES for text in (t.tool_prefix, *t.tool_markup)}),
    *(*_CALLS, "<think>", "</think>", "</tool_call>", "now", '"id"', *'{}[]"\\<:, \n\r'),
]
_SEEDS = [
    f"{chr(number)}{thought}{template.tool_prefix.rstrip('{')}{call}\n, {call}] So".encode()
    for number, template in enumerate(_TEMPLATES, 9 * 8)
    for thought, call in zip(("", " <think> a </think>\n", "", "Well "), _CALLS, strict=True)
]


def _check(data: bytes) -> None:
    """The first byte chooses the template, and whether the prompt has begun the thinking."""
    if not data:
        return
    template, text = _TEMPLATES[data[0] % len(_TEMPLATES)], data[1:].decode(errors="replace")
    prompt = "<think>\n" if data[0] >= 96 else ""

    def parsed(pieces: Iterable[str]) -> Parsed:
        parser = OutputParser(template, prompt=prompt, tools=TOOLS, thinks=True)
        parts = [*map(parser.feed, pieces), parser.finish()]
        thinking, content = ("".join(p.thinking for p in parts), "".join(p.content for p in parts))
        return Parsed(thinking, content, tuple(call for part in parts for call in part.calls))

    whole = parsed([text])
    for size in (1, 2 + len(text) % 13):
        assert parsed(text[at : at + size] for at in range(0, len(text), size)) == whole
    assert {call.name for call in whole.calls} <= {"weather", "now"}
    msgspec.json.encode(whole)
    if not (whole.calls or prompt or "<think>" in text):
        assert whole.content == text


TARGET = Target(_check, _SEEDS, _WORDS, text_mutator(_SEEDS, _WORDS))
