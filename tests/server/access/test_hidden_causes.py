"""The engine's log and the server's paths reach only a caller who may manage."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from stoker.engine.client import EngineLostError, EngineRefusalError
from stoker.engine.protocol import Chunk
from stoker.errors import DoesNotFitError, EngineError, InputError, NotFoundError
from stoker.inference.errors import ApiError, refuse
from stoker.launch.failures import stock_kernels_note
from stoker.models.layers import DamagedModelError
from stoker.notes import Note
from stoker.server.errors import notes_for, render_errors
from stoker.server.keys import KeyOwner
from stoker.server.replies import ChunkWriter, respond
from stoker.server.route_table import PREFIX
from stoker.server.services import HOLDER, RECORD
from stoker.telemetry.requests import RequestRecord

EXIT = "The engine exited with status 1.\n  E secret\nIts log is /home/secret/launch-1.log"
HIDDEN = [
    (EngineError(f"Cannot load a. {EXIT}"), "Cannot load a."),
    (EngineError("Cannot load a. The engine says secret."), "Cannot load a."),
    (EngineLostError(f"The reply was cut off; try again. {EXIT}"), "cut off; try again."),
    (DamagedModelError("The model a cannot be used: secret.gguf is gone."), "a cannot be used."),
    (InputError("/secret.gguf is not a GGUF file. Check it."), "A file"),
    (InputError("Cannot read '/home/Application Support/secret': denied."), "A file"),
    (InputError(r"Cannot read C:\secret\a.gguf: denied."), "A file"),
    (DoesNotFitError("It needs 9 GiB. Leave out --mmproj /srv/secret."), "It needs 9 GiB."),
    (ApiError(500, "/models/secret.gguf is cut short."), "A file"),
    (EngineRefusalError("cannot open /srv/secret"), "A file"),
]
SHOWN = [
    InputError("a is not loaded. Load it with POST /models/load, or add ?autoload=true to it."),
    InputError("There is no such model. See GET /v1/models."),
    NotFoundError("'/models/a.gguf' is not a valid model name. Use hf.co/ORG/REPO."),
    refuse("image", "names '/a/b.png', which is no file in --media-path."),
    DoesNotFitError("It needs 9 GiB. Use --ctx-size 512."),
]


def answers(error, path, manages):
    """Returns the status and the text of a whole reply, and the text of a stream."""

    async def chunks():
        yield []
        yield [Chunk.of({"stop": False})]
        raise error

    async def handle(request):
        request[RECORD] = RequestRecord.unreported()
        request[HOLDER] = KeyOwner("a", manages=manages)
        return await respond(request, chunks(), ChunkWriter("a"), "stream" in request.query)

    async def fetch():
        app = web.Application(middlewares=[render_errors])
        app[PREFIX] = ""
        app.router.add_get(path, handle)
        async with TestClient(TestServer(app, host="127.0.0.1")) as client:
            whole, stream = await client.get(path), await client.get(f"{path}?stream")
            return whole.status, await whole.text(), await stream.text()

    return asyncio.run(fetch())


@pytest.mark.parametrize("path", ["/completion", "/api/chat", "/v1/messages"])
@pytest.mark.parametrize(("error", "kept"), HIDDEN)
def test_others_get_the_status_and_what_failed_but_not_the_cause(error, kept, path):
    status, *whole = answers(error, path, manages=True)
    same_status, *hidden = answers(error, path, manages=False)
    assert status == same_status
    assert all("secret" in text for text in whole)
    assert all(kept in text and "secret" not in text for text in hidden)


@pytest.mark.parametrize("error", SHOWN)
def test_a_route_or_a_path_of_the_callers_own_hides_nothing(error):
    assert answers(error, "/completion", False) == answers(error, "/completion", True)


def test_a_note_keeps_its_code_but_not_the_failure_that_it_quotes():
    quoting, plain = stock_kernels_note(EXIT), Note("slow", "It is slow. Use -t 2.")
    assert notes_for(True, [quoting, plain]) == (quoting, plain)
    hidden, same = notes_for(False, [quoting, plain])
    assert (hidden.code, same) == (quoting.code, plain)
    assert "stock kernels" in hidden.text
    assert "secret" not in hidden.text
