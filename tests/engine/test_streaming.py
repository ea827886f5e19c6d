"""The reader of streamed replies, against a socket that says what each test wants."""

import asyncio
import itertools
import random

import pytest

from stoker.engine.process import Stream

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
REPLY = HEAD + b"5\r\ndata:\r\n6\r\n \r\n0\r\n\r\n0\r\n\r\n"


def exchange(pieces, body=b"{}"):
    """The status and body that were read, and the request that was sent."""
    requests = []

    async def answer(reader, writer):
        requests.append(await reader.readuntil(b"\r\n\r\n") + await reader.readexactly(len(body)))
        for piece in pieces:
            writer.write(piece)
            await asyncio.sleep(0.001)
        writer.close()

    async def ask():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            with Stream(server.sockets[0].getsockname(), {"Authorization": "Bearer k"}) as stream:
                status = await stream.post("/completion", body)
                return status, b"".join([part async for part in stream]), requests[0]

    return asyncio.run(ask())


@pytest.mark.parametrize("seed", range(10))
def test_the_body_is_the_same_however_it_is_split(seed):
    cuts = [0, *sorted(random.Random(seed).sample(range(1, len(REPLY)), 12)), len(REPLY)]
    pieces = [REPLY[start:end] for start, end in itertools.pairwise(cuts)]
    assert exchange(pieces)[:2] == (200, b"data: \r\n0\r\n")


def test_a_large_request_is_sent_whole_and_an_error_is_read():
    body = b"x" * 5_000_000
    status, reply, request = exchange([b"HTTP/1.1 400 Bad\r\nContent-Length: 2\r\n\r\nno"], body)
    assert (status, reply) == (400, b"no")
    assert request.endswith(b"\r\n\r\n" + body)
    assert b"\r\nAuthorization: Bearer k\r\n" in request


@pytest.mark.parametrize("reply", [b"", HEAD[:20], HEAD, REPLY[:-5], b"not HTTP\r\n\r\n"])
def test_a_reply_that_is_cut_off_is_an_error(reply):
    with pytest.raises(ConnectionError):
        exchange([reply])
