import asyncio
from functools import partial
from itertools import pairwise
from unittest.mock import Mock

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.client.endpoint import Endpoint
from stoker.client.http import MAX_EVENT_BYTES, Client, parse_refusal
from stoker.errors import ContextFullError, ServerError
from tests.support.chatting import DONE, done, ending, event, line, piece, said, scripted_server

UNOPENED = Client(Endpoint("http://127.0.0.1:0"))
STREAM = ': ping\n\ndata: {"a": "é"}\r\n\r\nevent: x\ndata:one\ndata: two\n\ndata: torn'.encode()


def read(stream, cuts, parse):
    """Returns what `parse` yields of a response whose bytes arrive in pieces."""

    async def receive():
        content = aiohttp.StreamReader(Mock(), 2**16, loop=asyncio.get_running_loop())

        async def collect():
            return [each async for each in parse(Mock(content=content))]

        collecting = asyncio.create_task(collect())
        for start, end in pairwise([0, *sorted(cuts), len(stream)]):
            content.feed_data(stream[start:end])
            await asyncio.sleep(0)
        content.feed_eof()
        return await collecting

    return asyncio.run(receive())


@given(st.lists(st.integers(0, len(STREAM))))
def test_events_are_the_same_wherever_the_bytes_are_cut(cuts):
    assert read(STREAM, cuts, UNOPENED.events) == ['{"a": "é"}'.encode(), b"one\ntwo"]


@given(st.lists(st.integers(0, 16)))
def test_lines_are_the_same_wherever_the_bytes_are_cut(cuts):
    stream = '{"a":"é"}\r\n\n{}\n'.encode()
    assert read(stream, cuts, partial(UNOPENED.lines, dict)) == [{"a": "é"}, {}]


def chat(reply, status=200, route=Client.chat):
    async def ask(url):
        pieces = []
        async with Client(Endpoint(url)) as client:
            return await route(client, {}, lambda *piece: pieces.append(piece)), pieces

    with scripted_server(reply, status=status) as server:
        return asyncio.run(ask(server.url))


@pytest.mark.parametrize(
    ("route", "part"),
    [
        (Client.chat, b"x"),
        (Client.chat, b"data:" + b"x" * 1024 + b"\n"),
        (Client.ollama_chat, b"x"),
    ],
    ids=["line of an event", "event", "line"],
)
def test_an_endless_line_or_event_is_refused(route, part):
    with pytest.raises(ServerError, match="event of over"):
        chat([part * (MAX_EVENT_BYTES // part.count(b"x") + 1)], route=route)


def test_thinking_is_told_from_the_answer_under_both_of_its_names():
    thinking = [piece("a", "reasoning_content"), piece("b", "reasoning")]
    end, pieces = chat([*thinking, piece(None), piece("c"), ending("length", completion_tokens=3)])
    assert pieces == [("a", True), ("b", True), ("c", False)]
    assert (end.reason, end.completion_tokens) == ("length", 3)


@pytest.mark.parametrize(
    ("reply", "status", "message"),
    [
        ([piece("a")], 200, "broke off"),
        ([piece("a"), ending().removesuffix(DONE)], 200, "broke off"),
        ([piece("a"), event(error={"message": "out of memory"})], 200, "out of memory"),
        ([b"data: <html>\n\n"], 200, "not a chat chunk"),
        ([b'{"error": "no such model"}'], 404, "no such model"),
        ([b"<h1>Bad\n gateway</h1>"], 502, "502: <h1>Bad gateway"),
        ([b"\xff" * 200_000], 500, "answered 500"),
    ],
)
def test_anything_but_a_whole_reply_is_an_error(reply, status, message):
    with pytest.raises(ServerError, match=message):
        chat(reply, status)


def test_drafted_tokens_are_counted_and_a_finish_reason_is_not_needed():
    end, _ = chat([piece("a"), event(timings={"draft_n": 9, "draft_n_accepted": 5}), DONE])
    assert (end.reason, end.drafted_tokens) == (None, 5)


def test_a_refusal_is_known_by_its_code_whatever_its_words():
    body = b'{"error": "reworded"}'
    assert parse_refusal(400, body, "no-thinking").code == "no-thinking"
    error = parse_refusal(400, body, "context-exceeded; tokens=9; context=8")
    assert isinstance(error, ContextFullError)
    assert str(error) == "This takes 9 tokens, and the context holds 8."
    from_ollama = b'{"error": "the input length exceeds the context length"}'
    assert isinstance(parse_refusal(400, from_ollama), ContextFullError)


def test_a_full_context_has_its_own_error():
    refusal = b'{"error": {"type": "exceed_context_size_error", "n_prompt_tokens": 9, "n_ctx": 8}}'
    with pytest.raises(ContextFullError, match="takes 9 tokens, and the context holds 8"):
        chat([refusal], 400)


def test_ollamas_stream_gives_its_pieces_and_counts_even_without_a_last_newline():
    reply = [said("a", "thinking"), said(""), said("b"), done("length", eval_count=2).strip()]
    summary, pieces = chat(reply, route=Client.ollama_chat)
    assert pieces == [("a", True), ("b", False)]
    assert (summary.done_reason, summary.eval_count) == ("length", 2)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ([said("a")], "broke off"),
        ([said("a"), line(error="out of memory")], "out of memory"),
        ([b"<html>\n"], "did not answer as a model server"),
    ],
)
def test_anything_but_a_whole_stream_of_ollamas_is_an_error(reply, message):
    with pytest.raises(ServerError, match=message):
        chat(reply, route=Client.ollama_chat)
