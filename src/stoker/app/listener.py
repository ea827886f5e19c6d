"""The HTTP side of the server: where it listens, and for whom."""

import contextlib
import errno
import ipaddress
import logging
import os
import ssl
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from stoker.api import Access, Services, build_api
from stoker.app.command_line import ServeConfig
from stoker.errors import InputError, StokerError
from stoker.settings import Address
from stoker.web import add_files, add_reports, home

log = logging.getLogger("stoker")


class _ProtocolLog(logging.LoggerAdapter[logging.Logger]):
    """aiohttp takes bytes that are not HTTP for an error of its own, with a traceback."""

    def exception(self, msg: object, *args: object, **kwargs: Any) -> None:
        if isinstance(kwargs.get("exc_info"), HttpProcessingError):
            self.info("Refused a request that is not valid HTTP, or has too long a line")
        else:
            super().exception(msg, *args, **kwargs)


@contextlib.asynccontextmanager
async def listening(config: ServeConfig, services: Services) -> AsyncIterator[Address]:
    settings = config.settings
    is_loopback = _is_loopback(settings.address.host)
    access = Access(config.api_keys, settings.origins, is_loopback, config.is_private)
    runner = web.AppRunner(
        _application(config, services, access),
        handler_cancellation=True,
        access_log=None,
        logger=_ProtocolLog(log),
        shutdown_timeout=1,
    )
    await runner.setup()
    try:
        address = await _listen(runner, config)
        _announce(config, address)
        yield address
    finally:
        await runner.cleanup()


def _application(config: ServeConfig, services: Services, access: Access) -> web.Application:
    if not config.serves_page:
        return build_api(services, access, config.prefix)
    app = build_api(services, access, config.prefix, home)
    add_files(app)
    add_reports(app, config.wishes)
    return app


async def _listen(runner: web.AppRunner, config: ServeConfig) -> Address:
    address, context = config.settings.address, _tls_context(config)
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


def _tls_context(config: ServeConfig) -> ssl.SSLContext | None:
    if config.tls is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(*config.tls)
    except OSError as error:
        raise InputError(
            f"Cannot use {config.tls[0]} with {config.tls[1]}: {error.strerror}. "
            "Give a PEM certificate and its key."
        ) from error
    return context


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _announce(config: ServeConfig, address: Address) -> None:
    where = address.host if address.is_socket else address.url
    log.info("Listening on %s%s with the engine %s", where, config.prefix, config.engine.name)
    if not (address.is_socket or _is_loopback(address.host) or config.api_keys):
        log.warning("Anyone who can reach %s can use this server. Set --api-key.", address.host)
