"""The reader of streamed replies, against a socket that says what each test wants."""

import asyncio
import contextlib
import itertools
import random
from types import SimpleNamespace

import aiohttp
import pytest

from stoker.engine.client import EngineClient, EngineLostError, EngineRefusalError
from stoker.engine.protocol import CHAT, Chunk

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
TEXT = b'data: {"choices": [{"delta": {"content": "caf\xc3\xa9"}}]}\n\n'
END = b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n'


def reply(*events):
    return HEAD + b"".join(b"%x\r\n%s\r\n" % (len(event), event) for event in (*events, b""))


def stream(pieces, texts):
    """Adds each chunk's text to `texts`. The engine counts as dead once anyone waits for that."""

    async def answer(reader, writer):
        await reader.readuntil(b"{}")
        for piece in pieces:
            writer.write(piece)
            await asyncio.sleep(0.001)
        writer.close()

    async def exited():
        process.has_exited = True

    symptoms = []
    watchdog = SimpleNamespace(expecting=contextlib.nullcontext, see_tokens=lambda: None)
    process = SimpleNamespace(
        has_exited=False,
        was_stopped=False,
        watchdog=watchdog,
        wait_for_exit=exited,
        describe_exit=lambda: "".join(symptoms),
        kill_as_broken=symptoms.append,
    )

    async def ask():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            async with aiohttp.ClientSession(url) as process.session:
                async for chunks in EngineClient(process).stream(CHAT, {}):
                    texts.extend(chunk.text for chunk in chunks)

    asyncio.run(ask())


@pytest.mark.parametrize("seed", range(10))
def test_the_chunks_are_the_same_however_the_bytes_are_split(seed):
    whole, texts = reply(TEXT, TEXT, END), []
    cuts = [0, *sorted(random.Random(seed).sample(range(1, len(whole)), 12)), len(whole)]
    stream([whole[start:end] for start, end in itertools.pairwise(cuts)], texts)
    assert texts == ["café", "café", ""]


@pytest.mark.parametrize("sent", [b"", HEAD[:20], HEAD, reply(TEXT), b"not HTTP\r\n\r\n"])
def test_a_reply_that_is_cut_off_is_an_error(sent):
    with pytest.raises(EngineLostError):
        stream([sent], [])


def test_an_error_in_the_stream_comes_after_the_text_before_it():
    texts = []
    with pytest.raises(EngineRefusalError, match="No room") as refusal:
        stream([reply(TEXT + b'data: {"error": {"code": 400, "message": "No room"}}\n\n')], texts)
    assert (texts, refusal.value.status) == (["café"], 400)


def test_an_engine_that_has_lost_its_gpu_is_killed_but_not_one_that_quotes_the_words():
    error = b'data: {"error": {"message": "%s: vk::Queue::submit: ErrorDeviceLost"}}\n\n'
    with pytest.raises(EngineLostError, match="lost its GPU"):
        stream([reply(error % b"decode() failed")], [])
    with pytest.raises(EngineRefusalError):
        stream([reply(error % b"Failed to parse input")], [])


@pytest.mark.parametrize(
    ("raw", "index", "text", "is_last"),
    [
        ({"content": "a", "stop": False, "index": 2}, 2, "a", False),
        ({"content": ""}, 0, "", True),
        ({"choices": [{"index": 1, "text": "a", "finish_reason": "length"}]}, 1, "a", True),
        ({"choices": [{"delta": {"role": "assistant", "content": None}}]}, 0, "", False),
        ({"choices": [], "usage": {}}, None, "", True),
    ],
)
def test_every_route_gives_the_same_chunk(raw, index, text, is_last):
    chunk = Chunk.of(raw)
    assert (chunk.index, chunk.text, chunk.is_last) == (index, text, is_last)
