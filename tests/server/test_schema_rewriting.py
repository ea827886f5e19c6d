"""What the engine is given of a schema, and the check of the reply, without an engine."""

import asyncio
import json
import re
from unittest.mock import AsyncMock, Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.inference.errors import ApiError
from stoker.inference.request import ChatRequest, Tool
from stoker.inference.schemas import for_chat, for_chat_route, native_fields, validate
from stoker.inference.schemas.patterns import PatternError, compiled, for_grammar
from stoker.inference.schemas.validation import departure

ANY_LENGTH = (0, None)


@pytest.mark.parametrize(
    ("pattern", "held"),
    [
        (r"^\d{3}$", "^[0-9]{3}$"),
        (r"\d{3}", "^[0-9]{3}$"),
        (r"^good day\!$", "^good[ ]day[!]$"),
        (r"^a$|^\w+?$", "^(a|[0-9A-Z_a-z]+)$"),
        (r"^(?<year>\d{4})(?!0)\b$", "^[0-9]{4}$"),
        (r"^(a*b?)*$", "^(a|b)*$"),
        (r"^x{2,5000}$", "^[x]{2,}$"),
        (r'^"\u{e9}$', r'^(\\["])[\u00E9]$'),
    ],
)
def test_a_pattern_takes_the_grammars_form(pattern, held):
    assert for_grammar(pattern, ANY_LENGTH, escapes=True) == held


ATOMS = st.sampled_from(["a", ".", r"\d", r"\s", r"\W", "[^a]", '"', r"\\", r"[\d\-]", "é"])
REPEATS = st.sampled_from(["", "", "*", "+", "?", "{2}", "{0,2}"])
PATTERNS = st.recursive(
    st.builds("{}{}".format, ATOMS, REPEATS),
    lambda inner: (
        st.builds("{}{}".format, inner, inner)
        | st.builds("({}|{}){}".format, inner, inner, REPEATS)
    ),
    max_leaves=4,
)


@given(PATTERNS, st.lists(st.text('a1 "\\\n-é', max_size=4), min_size=20))
def test_the_grammar_takes_the_json_of_the_texts_that_match(pattern, texts):
    escaping = for_grammar(f"^{pattern}$", ANY_LENGTH, escapes=True)
    plain = for_grammar(f"^{pattern}$", ANY_LENGTH, escapes=False)
    for text in texts:
        written = json.dumps(text, ensure_ascii=False)[1:-1]
        matches = bool(re.fullmatch(pattern, text, re.ASCII))
        assert bool(re.fullmatch(escaping, written)) == matches
        if plain:
            assert bool(re.fullmatch(plain, written)) == (matches and written == text)


@pytest.mark.parametrize(
    ("pattern", "text"),
    [("@", "a@b"), (r"\.py$", "a.py"), ("^http", "http://a"), ("ab?:", "a:b"), (r"\S", " a b")],
)
def test_a_pattern_without_an_anchor_leaves_room(pattern, text):
    held = for_grammar(pattern, ANY_LENGTH, escapes=True)
    assert re.fullmatch(held, text)
    assert not re.fullmatch(held, " ")


def test_a_repeated_class_takes_the_strings_lengths():
    assert for_grammar("^[a-z]+$", (3, 8), escapes=True) == "^[a-z]{3,8}$"


@pytest.mark.parametrize("pattern", ["(", "a)", "[a", "*", "\\", "[z-a]", "((a{999}){999}){999}"])
def test_an_unusable_pattern(pattern):
    with pytest.raises(PatternError):
        compiled(pattern)


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "text"}, "type"),
        ({"pattern": "("}, "pattern"),
        ({"enum": []}, "enum"),
        ({"minimum": 2, "maximum": 1}, "minimum"),
        ({"maxItems": -1}, "maxItems"),
        ({"$ref": "http://127.0.0.1:0/schema"}, "$ref"),
        ({"anyOf": [{"$ref": "#/properties/a"}]}, "$ref"),
    ],
)
def test_an_invalid_keyword_is_refused_by_name(schema, keyword):
    with pytest.raises(ApiError, match=re.escape(f"`{keyword}`")):
        asyncio.run(validate({"properties": {"a": schema}}, None))


def test_an_ordinary_tool_reaches_the_prompt_as_it_is():
    parameters = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$defs": {"Unused": {}, "Mail": {"type": "string", "format": "email"}},
        "type": "object",
        "properties": {"to": {"$ref": "#/$defs/Mail"}, "n": {"maximum": 1, "type": "number"}},
        "required": ["to"],
    }
    (tool,) = asyncio.run(for_chat_route(None, [Tool("f", None, parameters)])).tools
    assert json.dumps(tool.parameters) == json.dumps(parameters)


@pytest.mark.parametrize(
    ("keyword", "schema", "fits", "departs"),
    [
        ("maximum", {"maximum": 1}, 0.5, 85),
        ("exclusiveMinimum", {"minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ("multipleOf", {"multipleOf": 0.01}, 19.99, 0.001),
        ("uniqueItems", {"uniqueItems": True}, [1, True, {"a": [1]}], [{"a": 1}, {"a": 1}]),
        ("pattern", {"pattern": r"^(?!x)\p{L}+$"}, "été", "xy"),
        ("format", {"format": "date-time"}, "2024-02-29T00:00:00Z", "2023-02-29T00:00:00Z"),
        ("not", {"not": {"const": 1}}, 2, 1),
        ("required", {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {}, {"a": 1}),
        ("minProperties", {"minProperties": 1, "required": True}, {"a": 1}, {}),
        ("maxLength", {"maxLength": 3000}, "a", "a" * 3001),
        ("type", {"items": [{"type": "null"}]}, [None, 1], [1]),
        ("maxItems", {"$schema": "x", "maxItems": 1, "items": {"$ref": "#"}}, [[]], [[1, 2]]),
        (
            "additionalProperties",
            {"patternProperties": {"^a": {}}, "additionalProperties": False},
            {"ab": 1},
            {"b": 1},
        ),
    ],
)
def test_a_departure_is_named(keyword, schema, fits, departs):
    assert departure(fits, schema) is None
    assert departure(departs, schema).startswith(f"`{keyword}`")


def test_a_check_that_would_never_end_is_stopped(monkeypatch):
    monkeypatch.setattr("stoker.inference.schemas.validation._MOST_SECONDS", 0.05)
    assert "too involved" in departure("a" * 60 + "!", {"pattern": "^(a|aa)+$"})
    twice = {"allOf": [{"items": {"$ref": "#"}}] * 2}
    assert "too involved" in departure(json.loads("[" * 40 + "]" * 40), twice)


def test_an_installed_wheel_gets_the_embedded_engines_grammar():
    instance = Mock(call=AsyncMock(return_value={"tokens": [{"piece": " a"}]}))
    instance.launch.plan.engine = Mock(kind="installed", is_wheel=True)
    assert "no_forcing" in asyncio.run(native_fields({"type": "object"}, instance))["grammar"]


def test_tools_are_rewritten_once_for_an_owner_who_repeats_them():
    def rewritten(owner, most):
        parameters = {"type": "object", "properties": {"a": {"enum": [0, most]}}}
        chat = ChatRequest([], tools=[Tool("f", None, parameters)])
        return asyncio.run(for_chat(chat, chat, owner))

    first = rewritten("a", 1)
    assert rewritten("a", 1) is first
    assert rewritten("b", 1) == first and rewritten("b", 1) is not first
    assert rewritten("a", True).tools[0].parameters["properties"]["a"]["enum"][1] is True
