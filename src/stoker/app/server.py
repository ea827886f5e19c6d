"""Builds the server, runs it until a signal, and takes it down in order."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import secrets
import signal
import ssl
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace

from aiohttp import web

from stoker.api import Access, Services, build_api
from stoker.app.command_line import ServeConfig, read_command_line
from stoker.errors import InputError, StokerError
from stoker.facts.endpoint import Endpoint
from stoker.facts.engine import Engine
from stoker.facts.model import Model
from stoker.facts.reports import Note
from stoker.runtime.catalog import Catalog, OneModel, StoredModels
from stoker.runtime.launcher import Launcher
from stoker.runtime.runtime import Runtime
from stoker.settings import Address, Settings
from stoker.store import Store

log = logging.getLogger("stoker")

_DRAIN_SECONDS = 3.0


@dataclass(frozen=True)
class _Server:
    services: Services
    address: Address
    keeper: asyncio.Task[None]
    """Ends only with the error that the server cannot go on from."""
    ready: asyncio.Event


async def serve(config: ServeConfig, model: Model | None, notes: Sequence[Note] = ()) -> None:
    """Serves `model`, or else every stored one, until SIGINT or SIGTERM."""
    stop = asyncio.Event()
    with contextlib.suppress(NotImplementedError):  # On Windows, Ctrl-C cancels this task.
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with _running(config, model, notes) as server:
        _announce(config, server.address)
        await _wait_for(stop, server)


@contextlib.asynccontextmanager
async def private_server(
    settings: Settings, engine: Engine, model: Model, flags: Sequence[str] = ()
) -> AsyncIterator[Endpoint]:
    """A server for this process alone, with the model loaded."""
    key = secrets.token_urlsafe()
    config = replace(
        read_command_line(flags, {}, replace(settings, address=Address(port=0)), engine),
        api_keys=(key,),
    )
    async with _running(config, model, ()) as server:
        await _wait_for(server.ready, server)
        yield Endpoint(server.address.url, key)


async def _wait_for(event: asyncio.Event, server: _Server) -> None:
    waiting = asyncio.create_task(event.wait())
    try:
        await asyncio.wait((waiting, server.keeper), return_when=asyncio.FIRST_COMPLETED)
    finally:
        waiting.cancel()
    if server.keeper.done():
        server.keeper.result()


@contextlib.asynccontextmanager
async def _running(
    config: ServeConfig, model: Model | None, notes: Sequence[Note]
) -> AsyncIterator[_Server]:
    settings = config.settings
    runtime = Runtime(Launcher(settings, config.engine, config.options))
    aliases = config.model.aliases if config.model else ()
    catalog: Catalog = OneModel(model, aliases) if model else StoredModels(Store(settings.paths))
    services = Services(catalog, runtime, tuple(notes), is_starting=model is not None)
    access = Access(config.api_keys, settings.origins, _is_loopback(settings.address.host))
    runner = web.AppRunner(
        build_api(services, access, config.prefix),
        handler_cancellation=True,
        access_log=None,
        shutdown_timeout=1,
    )
    await runner.setup()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        address = await _listen(runner, config)
        # Engines stop before handlers are cancelled, so an open stream ends with an error event.
        stack.push_async_callback(runtime.close, _DRAIN_SECONDS)
        ready = asyncio.Event()
        keeper = asyncio.create_task(_keep_loaded(services, model, ready))
        stack.callback(keeper.cancel)
        yield _Server(services, address, keeper, ready)


async def _keep_loaded(services: Services, model: Model | None, ready: asyncio.Event) -> None:
    """Holds a lease on the one model, and loads it again after a crash."""
    while model:
        async with services.runtime.lease(model, slots=0) as instance:
            services.is_starting = False
            ready.set()
            await instance.process.wait_for_exit()
    await asyncio.Future()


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
        raise StokerError(
            f"Cannot listen on {address.host}:{address.port}: {cause}. Stop the server that is "
            "there (Ollama's has the same default port), or choose another with --host and --port."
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
