"""A stream ends with an error even when stoker itself is at fault."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from benchmarks.dialects import DIALECTS
from stoker.engine.protocol import Chunk
from stoker.notes import Progress
from stoker.server.ollama.ndjson import report_work
from stoker.server.replies import ChunkWriter, respond
from stoker.server.services import RECORD
from stoker.telemetry.requests import RequestRecord


async def generation(request):
    async def chunks():
        yield []
        yield [Chunk.of({"stop": False})]
        raise KeyError("secret")

    request[RECORD] = RequestRecord.unreported()
    return await respond(request, chunks(), ChunkWriter("tiny"), streams=True)


async def progress(request):
    def work(on_progress):
        on_progress(Progress("pulling"))
        raise KeyError("secret")

    request[RECORD] = RequestRecord.unreported()
    return await report_work(request, work, stream=True)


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
