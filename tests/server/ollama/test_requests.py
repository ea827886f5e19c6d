"""Reading Ollama's requests."""

import base64
import io
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from stoker.errors import InputError
from stoker.inference.messages import with_call_ids
from stoker.server.ollama.generation import parse_message
from stoker.server.ollama.requests import ChatBody, decode
from tests.support.ollama_cases import picture

BODY = {"model": "m", "messages": [{"role": "user", "content": "é"}], "options": {"Top_K": None}}
NAMES = [*ChatBody.__struct_encode_fields__, "role", "content", "tool_calls", "function", "Name"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES), inner),
    max_leaves=8,
)


def read(**fields):
    return decode(json.dumps(fields).encode(), ChatBody)[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_body_reads_alike_however_it_was_saved(encoding):
    text = "\r\n" + json.dumps(BODY, indent=1, ensure_ascii=False).replace("\n", "\r\n") + "\r\n"
    assert decode(text.encode(encoding), ChatBody) == (read(**BODY), [])


def test_field_names_match_in_any_case_but_the_callers_own_keys_are_kept():
    call = {"Function": {"NAME": "f", "Arguments": {"Name": None, "b": 1}}}
    body = {"MODEL": "m", "Messages": [{"Tool_Calls": [call], "images": None}], "Extra": 1}
    request, unknown = decode(json.dumps(body).encode() + b" and more", ChatBody)
    function = request.messages[0].tool_calls[0].function
    assert (request.model, function.name, unknown) == ("m", "f", ["Extra"])
    assert function.arguments == {"Name": None, "b": 1}


def test_broken_characters_are_replaced():
    request, _ = decode(b'{"model": "\\ud83d \xff \\ud83d\\ude00"}', ChatBody)
    assert request.model == "\ufffd \ufffd \U0001f600"


@pytest.mark.parametrize("data", [b"[" * 100_000, b'{"keep_alive": NaN}', b'{"a": 1e999}', b"\0"])
def test_what_is_not_json_is_refused(data):
    with pytest.raises(InputError):
        decode(data, ChatBody)


@given(st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=3))
def test_any_json_is_read_or_refused(body):
    try:
        request = read(**body)
        seconds = request.seconds_to_stay()
    except InputError:
        return
    assert seconds is None or seconds >= 0
    assert len(request.messages) == len(body.get("messages") or ())


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        *[(None, None), (0, 0), (1.5, 1.5), (-1, math.inf), ("0", 0), ("0s", 0)],
        *[("5m0s", 300), ("+1h30m", 5400), ("-1m", math.inf), ("500µs", 0.0005)],
    ],
)
def test_keep_alive(given, seconds):
    assert read(keep_alive=given).seconds_to_stay() == seconds


@pytest.mark.parametrize("given", ["300", "-1", "", "5 m", "1d"])
def test_keep_alive_as_a_string_needs_a_unit(given):
    with pytest.raises(InputError, match="duration"):
        read(keep_alive=given).seconds_to_stay()


def test_calls_and_results_are_linked_alike_on_every_turn():
    calls = [{"function": {"name": name}} for name in ("weather", "time")]
    turn = [
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_name": "time"},
        {"role": "tool"},
    ]
    once, twice = (
        with_call_ids(map(parse_message, read(messages=turn * n).messages)) for n in (1, 2)
    )
    weather, time = (call.id for call in once[0].tool_calls)
    assert [(m.tool_call_id, m.name) for m in once[1:]] == [
        (time, "time"),
        (weather, "weather"),
    ]
    assert twice[:3] == once
    assert len({message.tool_call_id for message in twice} - {""}) == 4


def image_url(encoded):
    message = parse_message(read(messages=[{"images": [encoded]}]).messages[0])
    return message.media[0].fields["image_url"]["url"]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "BMP", "WEBP"])
def test_a_picture_gets_its_type_even_in_wrapped_base64(kind):
    wrapped = base64.encodebytes(base64.b64decode(picture(kind))).decode().replace("\n", "\r\n")
    opening, _, data = image_url(wrapped).partition(",")
    image = Image.open(io.BytesIO(base64.b64decode(data, validate=True)))
    assert image.format == kind
    assert opening == f"data:{image.get_format_mimetype()};base64"
    assert image.convert("RGB").getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=3)
