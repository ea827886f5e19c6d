"""Past a limit a request is refused by name, in its dialect's shape, before a model loads."""

import gzip
import hashlib
import http.client
import json
import socket
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.errors import InputError
from stoker.inference import limits
from stoker.inference.errors import ApiError
from stoker.inference.schemas.cost import check_cost
from stoker.server.bodies import decode_json
from tests.support.access import CHATS, bearer, chat_for, refusal
from tests.support.server import Reply


def connect(server):
    return socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 60)


def head(path, length):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def reply_on(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return Reply(response.status, response.headers, response.read().decode())


def nested(depth, wrap=lambda inner: [inner], inner=0):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


@pytest.mark.parametrize("path", [*CHATS, "/v1/audio/transcriptions", "/api/create"])
def test_a_large_body_is_refused_before_it_is_sent(unloaded, path):
    with connect(unloaded) as client:
        client.sendall(head(path, limits.BODY_BYTES + 1))
        assert "100.0 MiB" in refusal(reply_on(client), path, 413)


@pytest.mark.full
def test_a_compressed_body_counts_as_it_unpacks(unloaded):
    zipped, path = {"Content-Encoding": "gzip"}, "/api/show"
    assert unloaded.call(path, gzip.compress(b'{"model": "chat"}'), zipped).status == 200
    large = gzip.compress(b" " * (limits.BODY_BYTES + 1), 1)
    assert "100.0 MiB" in refusal(unloaded.call(path, large, zipped), path, 413)
    assert "not encoded as" in refusal(unloaded.call(path, b"{} and more", zipped), path)


@pytest.mark.full
def test_a_blob_may_be_larger(team, keys):
    data = bytes(limits.BODY_BYTES + 1)
    path = f"/api/blobs/sha256:{hashlib.sha256(data).hexdigest()}"
    assert team.call(path, data, bearer(keys["admin"])).status == 201


def test_clients_that_stop_sending_are_let_go(unloaded):
    with connect(unloaded) as silent, connect(unloaded) as unfinished, connect(unloaded) as slow:
        unfinished.sendall(head("/api/chat", 10)[:-4])
        slow.sendall(head("/v1/messages", 10) + b"{")
        assert "slower than" in refusal(reply_on(slow), "/v1/messages", 408)
        assert silent.recv(1) == unfinished.recv(1) == b""


@pytest.mark.full
def test_a_client_that_keeps_sending_may_take_longer(unloaded):
    piece, body = b" " * limits.SLOWEST_BODY_BYTES, b'{"model": "chat"}'
    with connect(unloaded) as client:
        client.sendall(head("/api/show", 50 * len(piece) + len(body)))
        for _ in range(50):
            client.sendall(piece)
            time.sleep(0.05)
        client.sendall(body)
        assert reply_on(client).status == 200


@pytest.mark.parametrize("path", CHATS)
def test_deep_or_crowded_json(unloaded, path):
    deep = chat_for(path, extra=nested(limits.JSON_DEPTH))
    assert "128 levels" in refusal(unloaded.call(path, deep), path)
    crowded = b'{"a": [' + b"[]," * limits.JSON_CONTAINERS + b"0]}"
    assert "1,000,000 objects" in refusal(unloaded.call(path, crowded), path)
    numbers = b'{"a": [' + b"0," * limits.JSON_VALUES + b"0, 0]}"
    assert "4,194,304 values" in refusal(unloaded.call(path, numbers), path)
    keys = b"{" + b'"a":0,' * limits.JSON_KEYS + b'"a":0}'
    assert "1,000,000 keys" in refusal(unloaded.call(path, keys), path)
    marks = b'{"a": "' + b"[" * limits.JSON_MARKS + b'"}'
    assert "8,388,608 brackets" in refusal(unloaded.call(path, marks), path)


def test_many_fields(unloaded):
    body = {"model": "chat", "prompt": "Hi"} | {f"f{n}": n for n in range(limits.FIELDS)}
    assert "256 fields" in refusal(unloaded.call("/completion", body), "/completion")


@given(st.lists(st.text('[]{}"\\ a≛', max_size=12)), st.sampled_from(["utf-8", "utf-16"]))
def test_what_is_in_strings_is_not_nesting(texts, encoding):
    def of_depth(depth):
        value = [*texts, "[" * limits.JSON_DEPTH, nested(depth - 1), *texts]
        return json.dumps(value, ensure_ascii=False).encode(encoding)

    decode_json(of_depth(limits.JSON_DEPTH))
    with pytest.raises(InputError, match="nested too deeply"):
        decode_json(of_depth(limits.JSON_DEPTH + 1))


@pytest.mark.parametrize(
    ("path", "model", "field"),
    [
        ("/v1/embeddings", "embed", "input"),
        ("/api/embed", "embed", "input"),
        ("/embedding", "embed", "content"),
        ("/v1/rerank", "rerank", "documents"),
        ("/v1/completions", "chat", "prompt"),
    ],
)
def test_a_large_batch(unloaded, path, model, field):
    body = {"model": model, "query": "a", field: ["a"] * (limits.BATCH + 1)}
    assert f"`{field}` is over the limit of 32,768" in refusal(unloaded.call(path, body), path)


def test_a_long_text_to_tokenize(unloaded):
    body = {"model": "chat", "content": "a" * limits.PROMPT_BYTES}
    assert "`content`" in refusal(unloaded.call("/tokenize", body), "/tokenize", 413)


def doubling(keyword):
    """Thirty short definitions that stand for a billion."""
    definitions = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(30)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {"d30": {"type": "object"}}}


def with_properties(count, kind):
    return {"type": "object", "properties": {f"p{n}": kind for n in range(count)}}


DEEP = nested(limits.SCHEMA_DEPTH, lambda inner: {"type": "array", "items": inner}, {})


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHATS[0], {"response_format": {"type": "json_schema", "json_schema": {"schema": DEEP}}}),
        (
            CHATS[0],
            {"tools": [{"type": "function", "function": {"name": "f", "parameters": DEEP}}]},
        ),
        (CHATS[1], {"text": {"format": {"type": "json_schema", "name": "f", "schema": DEEP}}}),
        (CHATS[2], {"tools": [{"name": "f", "input_schema": DEEP}]}),
        (CHATS[2], {"extra_params": {"json_schema": DEEP}}),
        (CHATS[3], {"format": DEEP}),
        ("/completion", {"prompt": "Hi", "json_schema": DEEP}),
    ],
)
def test_a_deep_schema_wherever_it_is(unloaded, path, fields):
    assert "50 levels" in refusal(unloaded.call(path, chat_for(path, **fields)), path)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"json_schema": doubling("allOf")}, "levels|parts"),
        ({"json_schema": doubling("anyOf")}, "levels|parts"),
        ({"json_schema": {"enum": list(range(limits.SCHEMA_PARTS + 1))}}, "50,000 parts"),
        ({"json_schema": with_properties(501, {})}, "500 optional properties"),
        ({"json_schema": {"type": "array", "minItems": 10**9}}, "repetitions"),
        ({"json_schema": {"type": "string", "pattern": "^a{1000000000}$"}}, "repetitions"),
        ({"grammar": 'root ::= "a"{1000000000}'}, "repetitions"),
        ({"grammar": "#" * (limits.GRAMMAR_BYTES + 1)}, "1.0 MiB"),
    ],
)
def test_schemas_and_grammars_that_would_keep_the_engine_busy(body, cause):
    with pytest.raises(ApiError, match=cause):
        check_cost([body.get("json_schema")], body.get("grammar"))


def test_large_real_schemas_pass():
    """A recursive type, and an agent's hundreds of tools."""
    value = {"$ref": "#/$defs/value"}
    kinds = [{"type": "array", "items": value}, {"additionalProperties": value}, {"type": "number"}]
    text = {"anyOf": [{"type": "string", "maxLength": 100_000}, {"type": "null"}]}
    schema = value | {"$defs": {"value": {"anyOf": kinds}}}
    assert check_cost([schema, *[with_properties(20, text)] * 400]) is None
