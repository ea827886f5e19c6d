import asyncio
import gzip
import sys
import tracemalloc

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from stoker.server.bodies import read_payload

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

LIMIT = 16 * 2**20


def post(body, encoding="gzip"):
    async def read_twice(request):
        sizes = [len(await read_payload(request, LIMIT)) for _ in range(2)]
        return web.json_response(sizes)

    async def send():
        app = web.Application(client_max_size=LIMIT)
        app.router.add_post("/", read_twice)
        async with TestClient(TestServer(app)) as client:
            reply = await client.post("/", data=body, headers={"Content-Encoding": encoding})
            return await reply.json() if reply.ok else reply.status

    return asyncio.run(send())


@pytest.mark.parametrize(("size", "answer"), [(0, [0, 0]), (LIMIT, [LIMIT] * 2), (LIMIT + 1, 413)])
def test_a_body_up_to_the_limit_can_be_read_again(size, answer):
    assert post(gzip.compress(bytes(size), 1)) == answer


@pytest.mark.parametrize(("encoding", "codec"), [("gzip", gzip), ("zstd", zstd)])
def test_a_compressed_body_is_inflated_little_further_than_the_limit(encoding, codec):
    body = codec.compress(bytes(8 * LIMIT), 1)
    tracemalloc.start()
    try:
        assert post(body, encoding) == 413
        assert tracemalloc.get_traced_memory()[1] < 2 * LIMIT
    finally:
        tracemalloc.stop()
