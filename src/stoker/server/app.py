"""The aiohttp application: the way that every request takes to its handler, and the listener.

A request passes three middlewares. The request log opens its record and writes its line,
`render_errors` puts any failure into the request's dialect, and `_check_request` refuses it or
calls the handler.
"""

import contextlib
import errno
import logging
import os
import ssl
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from stoker import __version__
from stoker.client.endpoint import present_at
from stoker.engine.client import EngineLostError
from stoker.errors import StokerError
from stoker.inference import limits
from stoker.server import access, timeouts
from stoker.server.config import ServeConfig
from stoker.server.errors import render_errors
from stoker.server.keys import Keyring
from stoker.server.metrics import ENGINE_METRICS, EngineMetrics
from stoker.server.openai.responses_store import STORE, ResponseStore
from stoker.server.request_log import RequestLog, add_id_header
from stoker.server.route_table import PREFIX, ROWS, add_routes, only_reads, route_of
from stoker.server.routes import routes_by_dialect
from stoker.server.services import SERVICES, Services, add_report_headers
from stoker.server.state import require_started
from stoker.server.web.page import add_workers
from stoker.settings import Address

log = logging.getLogger("stoker")


def application(config: ServeConfig, services: Services, keyring: Keyring) -> web.Application:
    settings = config.settings
    app = web.Application(
        middlewares=[RequestLog(settings.logs_polls).middleware, render_errors, _check_request],
        client_max_size=limits.BODY_BYTES,
    )
    app[SERVICES], app[PREFIX], app[ROWS] = services, config.prefix, {}
    app[access.ACCESS] = access.Access(
        keyring,
        settings.origins,
        config.restricts_origins,
        checks_host=any(map(access.is_loopback, (settings.address.host, *config.more_hosts))),
        allows_remote_management=settings.allows_remote_management,
    )
    app[ENGINE_METRICS], app[STORE] = EngineMetrics(), ResponseStore(settings)
    app.cleanup_ctx.append(app[STORE].tidying)
    add_workers(app)
    app.on_response_prepare.extend([_add_headers, timeouts.drop_stalled_reader])
    routes = routes_by_dialect(serves_page=config.serves_page, has_prefix=bool(config.prefix))
    for dialect, rows in routes.items():
        add_routes(app, dialect, rows)
    if config.extend:
        config.extend(app)
    return app


@web.middleware
async def _check_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    access.check_host_and_origin(request)
    if request.method == "OPTIONS" and request.headers.get("Origin"):
        return access.answer_preflight(request)
    access.authorize(request)
    route = route_of(request)
    if not (route and route.answers_while_starting):
        require_started(request)
    with contextlib.nullcontext() if only_reads(request) else access.count_against_quota(request):
        async with timeouts.limit_body(request, any_size=bool(route and route.takes_any_size)):
            try:
                response = await handler(request)
            except EngineLostError:
                # Only once, since the request may be the cause. A stream that has begun ends
                # with an error event instead, and does not get here.
                response = await handler(request)
    timeouts.send_in_pieces(request, response)
    return response


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["Server"] = f"stoker/{__version__}"
    access.add_cors_headers(request, response)
    add_id_header(request, response)
    await add_report_headers(request, response)


class _ProtocolLog(logging.LoggerAdapter[logging.Logger]):
    """aiohttp takes bytes that are not HTTP for an error of its own, with a traceback."""

    def exception(self, msg: object, *args: object, **kwargs: Any) -> None:
        if isinstance(kwargs.get("exc_info"), HttpProcessingError | web.RequestPayloadError):
            self.info("Refused a request that is not valid HTTP, or has too long a line")
        else:
            super().exception(msg, *args, **kwargs)


@contextlib.asynccontextmanager
async def listening(
    config: ServeConfig, services: Services, keyring: Keyring, tls: ssl.SSLContext | None
) -> AsyncIterator[Address]:
    """Serves the application until the block ends, and yields the address with its real port."""
    runner = web.AppRunner(
        application(config, services, keyring),
        # It runs from the connection or the last reply until a request's last header.
        keepalive_timeout=config.settings.client_timeout,
        handler_cancellation=True,
        access_log=None,
        logger=_ProtocolLog(log),
        shutdown_timeout=1,
    )
    await runner.setup()
    try:
        address = await _listen(runner, config.settings.address, tls)
        others = [await _listen(runner, replace(address, host=h), tls) for h in config.more_hosts]
        _announce(config, [address, *others], keyring)
        with present_at(config.settings.paths, address.port):
            yield address
    finally:
        await runner.cleanup()


async def _listen(
    runner: web.AppRunner, address: Address, context: ssl.SSLContext | None
) -> Address:
    try:
        if address.is_socket:
            await web.UnixSite(runner, address.host, ssl_context=context).start()
            return address
        await web.TCPSite(runner, address.host, address.port, ssl_context=context).start()
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "no such address"
        where = address.host if address.is_socket else f"{address.host}:{address.port}"
        is_taken = number == errno.EADDRINUSE
        step = "Stop the server that is there, such as Ollama, or choose" if is_taken else "Choose"
        raise StokerError(
            f"Cannot listen on {where}: {cause}. {step} another address with --host and --port."
        ) from error
    return replace(address, port=next(a[1] for a in runner.addresses if isinstance(a, tuple)))


def _announce(config: ServeConfig, addresses: list[Address], keyring: Keyring) -> None:
    where = " and ".join((a.host if a.is_socket else a.url) + config.prefix for a in addresses)
    log.info("Listening on %s with the engine %s", where, config.engine.name)
    public = [a.host for a in addresses if not (a.is_socket or access.is_loopback(a.host))]
    if keyring.needs_key():
        keyring.announce()
    elif public:
        is_open = config.settings.allows_remote_management
        log.warning(
            "This server needs no key, so anyone who can reach %s can use %s. "
            "Run `stoker key create NAME`, or set --api-key.",
            " or ".join(public),
            "and manage its models" if is_open else "its models, though not manage them",
        )
