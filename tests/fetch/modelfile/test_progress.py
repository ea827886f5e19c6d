import asyncio
import json
import threading
import time

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from stoker.errors import StokerError
from stoker.notes import Progress
from stoker.server.ollama.ndjson import report_work
from stoker.server.services import RECORD
from stoker.telemetry.requests import RequestRecord


def call(work, read):
    async def handle(request):
        request[RECORD] = RequestRecord.unreported()
        return await report_work(request, work, stream=True)

    async def run():
        app = web.Application()
        app.router.add_post("/", handle)
        async with TestClient(TestServer(app)) as client:
            return await read(await client.post("/"))

    return asyncio.run(run())


def test_progress_is_thinned_and_a_failure_is_the_last_line():
    def work(on_progress):
        for done in range(10_001):
            on_progress(Progress("pulling", done, 10_000, digest="d"))
        raise StokerError("broken")

    lines = [json.loads(line) for line in call(work, lambda r: r.text()).splitlines()]
    assert len(lines) < 1000
    first = {"status": "pulling", "digest": "d", "total": 10_000}
    assert [lines[0], *lines[-2:]] == [first, first | {"completed": 10_000}, {"error": "broken"}]


def test_the_work_stops_when_the_client_leaves():
    stopped = threading.Event()

    def work(on_progress):
        try:
            for done in range(12_000):
                on_progress(Progress("pulling", done, 10**9))
                time.sleep(0.01)
        finally:
            stopped.set()

    async def leave(response):
        await response.content.readline()
        response.close()
        return await asyncio.to_thread(stopped.wait, 60)

    assert call(work, leave)
