"""What `stoker plan` and `stoker doctor` print, as routes."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from stoker.errors import UnavailableError
from stoker.files import decode_text
from stoker.server import state
from stoker.server.errors import ApiError
from stoker.server.limits import LOG_BYTES
from stoker.server.payload import read_payload
from stoker.server.route_table import Route, add_routes
from stoker.server.services import SERVICES, Call, json_response
from stoker.units import format_bytes

_MOST_PATIENTS = 4


class _Doctor:
    """Sees one patient at a time, in a thread that no request for a model waits for."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._places = asyncio.Semaphore(_MOST_PATIENTS)

    async def examine(self, work: Callable[[], object]) -> web.Response:
        if self._places.locked():
            raise UnavailableError("The doctor is busy with other requests. Try again.")
        async with self._places:
            return json_response(await asyncio.wrap_future(self._thread.submit(work)))


_DOCTOR = web.AppKey("doctor", _Doctor)


def add_reports(app: web.Application) -> None:
    app[_DOCTOR] = _Doctor()
    rows = (
        Route("GET", ("/stoker/plan",), _plan),
        Route("POST", ("/stoker/doctor/log",), _diagnose_log),
        Route("POST", ("/stoker/doctor/machine",), _check_machine),
    )
    add_routes(app, rows)


async def _plan(request: web.Request) -> web.Response:
    call = await asyncio.to_thread(Call.of, request, {})
    launch = await call.services.runtime.plan(call.model)
    return json_response(launch.report(call.model, call.services.notes))


@state.answers_while_starting
async def _diagnose_log(request: web.Request) -> web.Response:
    data = await _read_log(request)

    def work() -> object:
        from stoker.doctor.diagnosis import diagnose_text

        return diagnose_text(decode_text(data, "The log"), "log")

    return await request.app[_DOCTOR].examine(work)


@state.answers_while_starting
async def _check_machine(request: web.Request) -> web.Response:
    def work() -> object:
        from stoker.doctor.machine import diagnose_machine

        return diagnose_machine(request.app[SERVICES].settings, is_serving=True)

    return await request.app[_DOCTOR].examine(work)


async def _read_log(request: web.Request) -> bytes:
    try:
        return await read_payload(request, LOG_BYTES)
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(
            413,
            f"The log is over the limit of {format_bytes(LOG_BYTES)}. Send a part of it, or "
            "run `stoker doctor FILE`, which reads any size.",
        ) from None
