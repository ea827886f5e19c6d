"""A reply fits its schema or fails by the keyword's name, on both of the engine's routes."""

import json
import re

import pytest

from tests.support.requests import user

CHAT = "/v1/chat/completions"
# A Go template and a plain prompt take the native route, where the embedded engine has llguidance.
WAYS = [("chat", CHAT), ("go", CHAT), ("chat", "/completion")]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def text(pattern, **more):
    return {"type": "string", "pattern": pattern, **more}


def request(model, path, schema, **fields):
    body = {"model": model, "temperature": 0, "max_tokens": 120, **fields}
    if path != CHAT:
        return body | {"prompt": "A cat, as JSON: ", "json_schema": schema}
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    return body | {"messages": user("Describe a cat as JSON"), "response_format": wanted}


def written(reply):
    assert reply.status == 200, reply.text
    said = reply.json["choices"][0]["message"] if "choices" in reply.json else reply.json
    return json.loads(said["content"])


@pytest.mark.parametrize(("model", "path"), WAYS)
def test_patterns_and_formats_hold(instructed, model, path):
    schema = record(
        a=text(r"^\d{3}$"),
        b=text(r"^good day\!$"),
        c=text(r"^(y?){2}$|^y$", maxLength=2**53),
        d=text(r"^\d+$", minLength=2, maxLength=2),
        e={"type": "string", "format": "ipv4"},
        f={"type": "string", "allOf": [{"pattern": "^[XY]$"}, {"minLength": 1}]},
    )
    value = written(instructed.call(path, request(model, path, schema)))
    fitting = r"\d{3},good day!,y{0,2},\d\d,(\d+\.){3}\d+,[XY]"
    assert re.fullmatch(fitting, ",".join(value.values()))


def test_a_pattern_is_of_the_text_and_not_of_its_json(instructed):
    schema = record(a=text(r'^"\\\n$'))
    assert written(instructed.call(CHAT, request("chat", CHAT, schema))) == {"a": '"\\\n'}


@pytest.mark.parametrize(("model", "path"), WAYS[:2])
def test_valid_schemas_that_llama_cpp_fails_on_or_misreads(instructed, model, path):
    schema = record(
        name={"properties": {"first": {"const": "Tom"}}, "anyOf": [{"required": ["first"]}]},
        colors={"type": "array", "prefixItems": [{"const": "red"}], "items": False, "minItems": 1},
    )
    schema["properties"]["mother"] = {"type": "array", "items": {"$ref": "#"}, "maxItems": 0}
    value = written(instructed.call(path, request(model, path, schema)))
    assert (value["name"], value["colors"]) == ({"first": "Tom"}, ["red"])


@pytest.mark.parametrize(("model", "path"), WAYS)
def test_what_no_grammar_holds_fails_by_name(instructed, model, path):
    twice = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    schema = record(a=twice | {"uniqueItems": True})
    reply = instructed.call(path, request(model, path, schema))
    assert reply.status == 400
    assert "`uniqueItems` does not hold at $.a" in reply.error
    assert json.loads(reply.json["error"]["failed_generation"]) == {"a": [1, 1]}
    *_, last = instructed.call(path, request(model, path, schema, stream=True)).events
    assert "`uniqueItems`" in last["error"]["message"]
    assert instructed.call(path, request(model, path, schema, max_tokens=2)).status == 200


ODD = [
    {"type": "dict"},
    {"type": ["string", {}]},
    {"type": "array", "items": True},
    {"type": "array", "maxItems": 2**53 - 1, "minItems": 0.5},
    {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "maximum": 1e300},
    {"type": "integer", "minimum": 2, "maximum": 1},
    {"enum": []},
    {"anyOf": []},
    {"$ref": "#/$defs/absent"},
    {"$ref": "#"},
    {"$ref": "http://127.0.0.1:0/schema"},
    *map(text, ["^(a$", "^(a*)*$", "^a{3000}$", r"^(?=\d)\p{L}+$", "^(a{1,1500}b{1,1500})+$"]),
    "string",
    True,
]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_tools_odd_schema_fails_nothing_and_its_pattern_holds(instructed, choice):
    properties = {"name": text(r"^\d{3}$")} | {f"p{n}": odd for n, odd in enumerate(ODD)}
    parameters = {"type": "object", "properties": properties, "required": ["name"]}
    tool = {"type": "function", "function": {"name": "look", "parameters": parameters}}
    body = {"model": "tooled", "messages": user("Look up Tom"), "temperature": 0}
    limit = 30 if choice == "required" else 1
    reply = instructed.call(
        CHAT, body | {"tools": [tool], "tool_choice": choice, "max_tokens": limit}
    )
    assert reply.status == 200, reply.text
    if choice == "required":
        (call,) = reply.json["choices"][0]["message"]["tool_calls"]
        assert re.match(r'\{\s*"name"\s*:\s*"\d{3}"', call["function"]["arguments"])
