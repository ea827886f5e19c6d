"""Random templates and chats. The templates are typed, so that most of them run to their end."""

import random

from tests.templates.cases import CALLS, TOOLS, say

TEXTS = ["", "a", "é", "日本語", "😀 <b>", " \n", 'q"\\', "user", "100%", "\u2028", "a\tb"]
SPACES = ["", "", " ", "\n", " x ", "\t\n"]
FORMS = {
    "text": [
        '"é<"', '""', "`r\\n`", '"user"', "$.System", "$text", "$m.Role", "$m.Content",
        "$m.Thinking", "$m.ToolName", "(print {any} {any})", "(println {any} {any})",
        "(json {any})", "(html {any})", "(js {text})", "(urlquery {text})", "(or {text} {text})",
        "(and {text} {text})", "({any} | printf {format})", "(printf {format} {any} {any})",
        '(slice (print {text} "éé") 1 4)',
    ],
    "int": ["0", "1", "-2", "0x2A", "'é'", "$int", "(len {text})", "(len $.Messages)",
            "(len $m.ToolCalls)", "(len (slice $.Messages 1))"],
    "bool": ["true", "$.Think", "$.IsThinkSet", "(not {any})", "(eq {text} {text} {text})",
             "(ne {int} {int})", "(lt {text} {text})", "(ge {int} {int})", "(and {bool} {bool})"],
    "any": ["{text}", "{text}", "{int}", "{bool}", "1.5", "1e7", "-0.00001", "$.Nothing",
            "$m.ToolCalls", "$value", "(or {any} {any})"],
    "action": ["{any}", "{text}", "$text = {text}", "$text := {text}", "$int = {int}"],
}  # fmt: skip


def chat(rng):
    messages = []
    for _ in range(rng.randint(1, 7)):
        role = rng.choice(["system", "user", "user", "assistant", "assistant", "tool", "other"])
        message = say(role, rng.choice(TEXTS))
        if role == "assistant":
            message |= {"thinking": rng.choice(TEXTS), "tool_calls": CALLS[: rng.randint(0, 2)]}
        if role == "tool":
            message["tool_name"] = rng.choice(TEXTS)
        messages.append(message)
    think = rng.choice([{}, {"think": True}, {"think": False}, {"think": "low"}])
    tools = rng.choice([{}, {"tools": TOOLS}, {"tools": TOOLS[:1]}])
    return {"messages": messages, **think, **tools}


def template(rng):
    start = '{{ $text := "" }}{{ $int := 0 }}{{ $value := 1 }}{{ $m := index .Messages 0 }}'
    return start + "".join(_body(rng, 3, in_loop=False) for _ in range(4)) + "."


def _expression(rng, kind, depth=3):
    if kind == "format":
        flags = rng.choice(["", "", "-", "+", "0", " "]) + rng.choice(["", "", "7", ".2", "6.1"])
        return f'"%{flags}{rng.choice("vvssddqxXfegtc")}|%v"'
    forms = [form for form in FORMS[kind] if depth > 0 or "{" not in form]
    first, *holes = rng.choice(forms).split("{")
    parts = (hole.split("}") for hole in holes)
    return first + "".join(_expression(rng, inner, depth - 1) + rest for inner, rest in parts)


def _action(rng, text):
    opening, closing = rng.choice(["{{", "{{ ", "{{- "]), rng.choice(["}}", " }}", " -}}"])
    return rng.choice(SPACES) + opening + text + closing + rng.choice(SPACES)


def _body(rng, depth, in_loop):
    return "".join(_node(rng, depth, in_loop) for _ in range(rng.randint(1, 3)))


def _node(rng, depth, in_loop):
    kind = rng.choice(["action", "action", "if", "with", "range"]) if depth else "action"
    if kind == "action":
        jumps = in_loop and rng.random() < 0.1
        return _action(rng, rng.choice(["break", "continue"]) if jumps else _expression(rng, kind))
    if kind == "range":
        heads = ["$int, $m := $.Messages", "$int := 3", "$m := slice $.Messages 1", "$.Nothing"]
        head = rng.choice([*heads, "$m.ToolCalls"])
        body = _body(rng, depth - 1, in_loop=True)
        if head == "$m.ToolCalls":
            body = "{{ range $text, $value := .Function.Arguments }}" + body + "{{ end }}"
        return _action(rng, f"range {head}") + body + "{{ else }}none" + _action(rng, "end")
    heads = [f"{kind} {_expression(rng, 'any')}", f"else {kind} {_expression(rng, 'bool')}", "else"]
    arms = (
        _action(rng, head) + _body(rng, depth - 1, in_loop) for head in heads[: rng.randint(1, 3)]
    )
    return "".join(arms) + _action(rng, "end")


def seeded(seed):
    rng = random.Random(seed)
    return template(rng), [chat(rng) for _ in range(2)]
