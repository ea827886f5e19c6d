"""What stoker and Ollama are both asked to render: each case is a template and a request."""

import datetime
from pathlib import Path

from stoker.templates.template import Template, TemplateError

HERE = Path(__file__).parent
FAMILIES = {path.stem: path.read_text("utf-8") for path in sorted(HERE.glob("families/*.gotmpl"))}

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": 'Wetter <heute> & "morgen"',
        "parameters": {
            "type": "object",
            "required": ["city"],
            "additionalProperties": False,
            "$defs": {"z": {"maximum": 1e6}, "a": [1, None]},
            "properties": {
                "unit": {"type": ["string", "null"], "enum": ["°C", 1, None], "default": "°C"},
                "city": {"type": "string", "description": "Zürich, 東京"},
                "days": {"type": "array", "items": {"type": "integer", "minimum": 0}},
                "either": {"anyOf": [{"type": "number"}, {"type": "boolean"}]},
                "Odd": {"type": None, "items": {}, "enum": []},
                "window": {
                    "type": "object",
                    "required": ["to"],
                    "properties": {"to": {"type": "string"}, "from": {"type": "string"}},
                },
            },
        },
    },
}
TOOLS = [WEATHER, {"type": "function", "function": {"name": "now"}}]
ARGUMENTS = {"days": [1, 2.5, 1234567], "city": "<Köln>", "Z": {"b": None, "a": True}, "n": 3}


def say(role, content="", **fields):
    return {"role": role, "content": content, **fields}


CALLS = [
    {"id": "c1", "function": {"name": "get_weather", "arguments": ARGUMENTS}},
    {"function": {"index": 1, "name": "now", "arguments": {}}},
]
CHATS = {
    "plain": {"messages": [say("user", "Hi")]},
    "odd": {
        "messages": [
            say("assistant", "Moin"),
            say("USER", "¿Qué?"),
            say("user", " 😀\n"),
            say("system", "One"),
            say("system", "Two"),
            say("document a", "Text"),
            say("control", "brief"),
            say("user"),
            say("assistant", "Well", thinking="Hm"),
            say("assistant", "then"),
        ],
        "think": False,
    },
    "tools": {
        "messages": [
            say("system", "Be exact."),
            say("user", "Weather?"),
            say("assistant", thinking="Ask.", tool_calls=CALLS),
            say("tool", '{"°C": 3}', tool_name="get_weather", tool_call_id="c1"),
            say("tool", "noon", tool_name="now"),
        ],
        "tools": TOOLS,
    },
    "asked again": {
        "messages": [say("user", "A"), say("assistant", "B"), say("user", "C")],
        "tools": TOOLS[1:],
        "think": "high",
    },
}

PER_TURN = [
    "{{ .Prompt }}",
    "{{ .System }} U:{{ .Prompt }} A:",
    "{{ .Prompt }}{{ if .Response }}[{{ .Response }}]{{ end }}.",
    "{{ .Prompt }}[{{ $.Response }}]{{ .Tools }}",
    '{{ .Prompt }}{{ if .System }}s{{ else }}({{ print "a" .Response "b" }}){{ end }}.',
    '{{ .Prompt }}<{{ .Response | printf "%q" }}>',
    "{{ .Prompt }}<{{ print (print 1 .Response 2) 3 }}>",
    "{{ with .Prompt }}{{ . }}{{ end }}{{ $r := .Response }}<{{ $r }}>",
    "{{ (.).Messages }}{{ .Prompt }}|",
]


def language():
    """A line is a template. Those that fail stand alone, since the first failure ends a run."""
    lines = (HERE / "language.txt").read_text("utf-8").splitlines()
    return {line: "{{ if and .Messages .Tools }}{{ end }}" + line for line in lines}


def cases():
    """By name."""
    found = {line: (source, CHATS["tools"]) for line, source in language().items()}
    for name, source in (FAMILIES | {source: source for source in PER_TURN}).items():
        found |= {f"{name}: {title}": (source, chat) for title, chat in CHATS.items()}
    found["qwen: infill"] = FAMILIES["qwen"], {"prompt": "def é(", "suffix": "):"}
    return found


def suited(source, request):
    """As Ollama's routes hand it to the template, less what they would refuse."""
    try:
        able = Template(source).capabilities
    except TemplateError:
        return request
    request = {"think": True} | request if "thinking" in able else request
    needs = {"think": "thinking", "tools": "tools"}
    return {key: v for key, v in request.items() if key not in needs or not v or needs[key] in able}


def rendered(source, request):
    """None if it fails."""
    request = {"messages": [], **suited(source, request)}
    try:
        return Template(source).render(**request, today=datetime.date.today())
    except TemplateError:
        return None
