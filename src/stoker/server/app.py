"""The HTTP side of the server: where it listens, and for whom."""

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

from stoker.client.endpoint import present_at
from stoker.errors import StokerError
from stoker.server.access import Access, is_loopback
from stoker.server.config import ServeConfig
from stoker.server.keys import Keyring
from stoker.server.routes import build_api
from stoker.server.services import Services
from stoker.server.web.page import add_files, add_reports, home
from stoker.settings import Address

log = logging.getLogger("stoker")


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
    runner = web.AppRunner(
        application(config, services, keyring),
        # From the connection or the last reply until a request's last header.
        keepalive_timeout=config.settings.client_timeout,
        handler_cancellation=True,
        access_log=None,
        logger=_ProtocolLog(log),
        shutdown_timeout=1,
    )
    await runner.setup()
    try:
        address = await _listen(runner, config.settings.address, tls)
        _announce(config, address, keyring)
        with present_at(config.settings.paths, address.port):
            yield address
    finally:
        await runner.cleanup()


def application(config: ServeConfig, services: Services, keyring: Keyring) -> web.Application:
    settings = config.settings
    access = Access(
        keyring,
        settings.origins,
        checks_host=is_loopback(settings.address.host),
        allows_remote_management=settings.allows_remote_management,
    )
    app = build_api(services, access, config.prefix, home if config.serves_page else None)
    if config.serves_page:
        add_files(app)
        add_reports(app)
    if config.extend:
        config.extend(app)
    return app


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
    return replace(address, port=runner.addresses[0][1])


def _announce(config: ServeConfig, address: Address, keyring: Keyring) -> None:
    where = address.host if address.is_socket else address.url
    log.info("Listening on %s%s with the engine %s", where, config.prefix, config.engine.name)
    if keyring.needs_key():
        keyring.announce()
    elif not (address.is_socket or is_loopback(address.host)):
        is_open = config.settings.allows_remote_management
        log.warning(
            "This server needs no key, so anyone who can reach %s can use %s. "
            "Run `stoker key create NAME`, or set --api-key.",
            address.host,
            "and manage its models" if is_open else "its models, though not manage them",
        )
