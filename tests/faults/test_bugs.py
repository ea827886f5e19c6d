"""A stream ends with an error even when stoker itself is at fault."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from benchmarks.dialects import DIALECTS
from stoker.server.ollama.ndjson import stream_lines
from stoker.server.replies import Writer, respond


async def generation(request):
    async def stream(send):
        await send([{"stop": False}])
        raise KeyError("secret")

    return await respond(
        SimpleNamespace(request=request), SimpleNamespace(stream=stream), Writer("tiny"), True
    )


async def progress(request):
    async with stream_lines(request) as lines:
        await lines.send({"status": "pulling"})
        raise KeyError("secret")
    return lines.response


@pytest.mark.parametrize("handler", [generation, progress])
def test_an_unexpected_exception_is_the_last_event(handler, caplog):
    async def fetch():
        app = web.Application()
        app.router.add_get("/", handler)
        async with TestClient(TestServer(app, host="127.0.0.1")) as client:
            return await (await client.get("/")).text()

    ending = DIALECTS["llama-server"].ending(asyncio.run(fetch()))
    assert ending == "stoker failed; its log has the details."
    assert caplog.records[0].exc_info[0] is KeyError
