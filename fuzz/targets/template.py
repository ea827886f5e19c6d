"""A Go template gives Unicode, the same each time, or an error at one of its own lines."""

import datetime
from typing import Any

from fuzz.mutators import text_mutator
from fuzz.samples import FAMILIES, MESSAGES, TOOLS
from fuzz.target import TESTS, Target
from stoker.templates.go import limits
from stoker.templates.go.functions import BUILT_IN
from stoker.templates.output import OutputParser
from stoker.templates.template import Template, TemplateError

_LANGUAGE = (TESTS / "templates/language.txt").read_bytes().splitlines()
_SEEDS = [*(source.encode() for source in FAMILIES.values()), *_LANGUAGE]
_FIELDS = (
    "Messages Tools System Prompt Response Suffix Think Role Content Thinking Images ToolCalls "
    "Function Arguments Parameters Properties Type Enum Items AnyOf All ToMap Len String "
    "MarshalJSON"
)
_WORDS = [
    *(f" {name} " for name in (*BUILT_IN, "json", "toTypeScriptType", "and", "or", "nil", "$")),
    *(f"{{{{ {word} " for word in ("if", "else", "range", "with", "define", "template", "block")),
    *(f".{name}" for name in _FIELDS.split()),
    *(f"%{verb}" for verb in (*"vTtbcdoOqxXUeEfgGs*[", "+v", "#v", "#x", ".9", "09")),
    *("{{ end }}", "{{ break }}", "{{ continue }}", "{{- ", " -}}", "{{/*", "*/}}", " $x := "),
    *(" (index .Tools 0)", " (index .Messages 2)", " 1e308 ", " 2i ", ' "\\xff" ', *"()|\"`'"),
]
_REQUESTS: list[dict[str, Any]] = [
    {"messages": [*MESSAGES, {"role": "user", "images": ["AQI="]}], "tools": TOOLS, "think": True},
    {"messages": [], "prompt": "a", "suffix": "b"},
]

limits.STEPS = 50_000  # Sooner than the clock, whose verdict would vary.


def _check(data: bytes) -> None:
    source = data.decode(errors="surrogateescape")
    try:
        template = Template(source)
        OutputParser(template, prompt="", tools=TOOLS, thinks=True).feed(source)
        for request in _REQUESTS:
            first, second = (template.render(**request, today=datetime.date.max) for _ in "12")
            assert first.encode() == second.encode()
    except TemplateError as error:
        assert 1 <= error.line <= source.count("\n") + 1
        str(error).encode()


TARGET = Target(_check, _SEEDS, _WORDS, text_mutator(_SEEDS, _WORDS))
