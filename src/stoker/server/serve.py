"""Starts the server, runs it until a signal, and takes it down in order.

This module imports no aiohttp, so that the engine of `serve -m` starts loading first.
"""

import asyncio
import contextlib
import secrets
import signal
import ssl
import sys
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from stoker.client.endpoint import Endpoint
from stoker.doctor.watch import Watch
from stoker.engine.info import Engine
from stoker.errors import InputError
from stoker.kvcache.callers import LOCAL, Caller
from stoker.kvcache.manager import CacheManager
from stoker.models.model import Model, Options
from stoker.notes import Note
from stoker.scheduler.launch import LoadOptions
from stoker.scheduler.launcher import Launcher, require_devices
from stoker.scheduler.runtime import Runtime
from stoker.server.catalog import OneModel, Router
from stoker.server.config import ServeConfig, read_command_line
from stoker.server.keys import KeyFile, Keyring
from stoker.server.loads import Loads
from stoker.settings import Address, Settings
from stoker.telemetry.requests import RequestRecord
from stoker.units import MIB

_AS_PEM = "Give it as PEM, in plain ASCII."
DRAIN_SECONDS = 3.0
_WANTED_DESCRIPTORS = 10_240
"""The most that macOS grants."""


@dataclass(frozen=True)
class Server:
    address: Address
    keeper: asyncio.Task[None]
    """It ends only with the error that the server cannot go on from."""
    ready: asyncio.Event


def serve(config: ServeConfig, model: Model | None, notes: Sequence[Note] = ()) -> None:
    """Serves `model`, or else every stored one, until SIGINT or SIGTERM."""
    with asyncio.Runner(loop_factory=_fastest_loop) as runner:
        runner.run(_serve(config, model, notes))


@contextlib.asynccontextmanager
async def private_server(
    settings: Settings,
    engine: Engine,
    model: Model,
    options: Options | None = None,
    *,
    key_in_url: bool = False,
) -> AsyncIterator[Endpoint]:
    """Runs a server for this process alone, and yields once the model has loaded.

    Ollama's `options` shape that first load. A request with others reloads the model.
    With `key_in_url` the key is the prefix of every route, so that the URL alone admits a client.
    """
    key = secrets.token_urlsafe()
    config = replace(
        read_command_line((), {}, replace(settings, address=Address(port=0)), engine),
        api_keys=() if key_in_url else (key,),
        prefix=f"/{key}" if key_in_url else "",
        is_private=True,
        first_options=options or {},
    )
    async with running(config, model, ()) as server:
        await _wait_for(server.ready, server)
        yield Endpoint(server.address.url + config.prefix, key)


@contextlib.asynccontextmanager
async def running(
    config: ServeConfig, model: Model | None, notes: Sequence[Note]
) -> AsyncIterator[Server]:
    """Runs a server until the block ends.

    With a model, its catalog is that one model, which is loaded at once and never expires.
    Without one, it is the `Router`, whose models load on demand.
    """
    settings = config.settings
    if settings.requires_gpu and model is None:
        require_devices(config.engine, config.models)
    _allow_many_connections()
    tls = tls_context(*config.tls) if config.tls else None
    keyring = Keyring(config.api_keys, None if config.is_private else KeyFile(settings.paths))
    cache_manager = CacheManager(settings, config.serves_others or keyring.has_several_owners())
    launcher = Launcher(settings, config.engine, config.models, cache_manager, Watch)
    is_pinned = model is not None
    is_locked = is_pinned and config.first_options is None
    options = LoadOptions(options=config.first_options or {})
    runtime = Runtime(launcher, is_pinned=is_pinned, is_locked=is_locked)
    aliases = config.model.aliases if config.model else ()
    catalog = OneModel(model, aliases) if model else Router(config)
    loads = Loads(runtime, autoloads=config.autoloads or is_pinned)
    ready = asyncio.Event()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(runtime.close, 0)
        if model:
            await runtime.preload(model, options)
        keeper = asyncio.create_task(
            _keep_loaded(runtime, model, options, ready, reloads=is_locked)
        )
        stack.callback(keeper.cancel)
        stack.callback(asyncio.create_task(cache_manager.store.keep_tidy()).cancel)
        # Imported only now, while the engine loads.
        from stoker.server.app import listening
        from stoker.server.services import Services

        services = Services(catalog, runtime, loads, settings, ready, tuple(notes), config.media)
        address = await stack.enter_async_context(listening(config, services, keyring, tls))
        # Engines stop before handlers are cancelled, so an open stream ends with an error event.
        stack.push_async_callback(runtime.close, DRAIN_SECONDS)
        stack.callback(keeper.cancel)
        stack.callback(loads.close)
        for wanted in catalog.startup_models() if isinstance(catalog, Router) else ():
            loads.start(wanted, may_stay=True)
        yield Server(address, keeper, ready)


def tls_context(certificate: Path, key: Path) -> ssl.SSLContext:
    """Loads the certificate, or says what is wrong with it: OpenSSL says only "PEM lib"."""

    def refuse_password() -> NoReturn:
        """OpenSSL would ask on the terminal, which a service lacks."""
        raise InputError(
            f"{key} is encrypted. Give a copy without a passphrase, which `openssl pkey -in FILE "
            "-out COPY` makes."
        )

    _require_pem(certificate, "--ssl-cert-file", "certificate")
    _require_pem(key, "--ssl-key-file", "private key")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError as error:
        raise InputError(_explain_tls_error(error.reason, certificate, key)) from error
    return context


async def _serve(config: ServeConfig, model: Model | None, notes: Sequence[Note]) -> None:
    stop = asyncio.Event()
    with contextlib.suppress(NotImplementedError):  # On Windows, Ctrl-C cancels this task.
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with running(config, model, notes) as server:
        await _wait_for(stop, server)


async def _wait_for(event: asyncio.Event, server: Server) -> None:
    waiting = asyncio.create_task(event.wait())
    try:
        await asyncio.wait((waiting, server.keeper), return_when=asyncio.FIRST_COMPLETED)
    finally:
        waiting.cancel()
    if server.keeper.done():
        server.keeper.result()


async def _keep_loaded(
    runtime: Runtime,
    model: Model | None,
    options: LoadOptions,
    ready: asyncio.Event,
    *,
    reloads: bool,
) -> None:
    """Loads the one model, and if it `reloads`, again whenever its engine has ended."""
    while model:
        record = RequestRecord.unreported()
        async with runtime.acquire(
            model, options, slots=0, caller=Caller(LOCAL), record=record
        ) as lease:
            process = lease.instance.process
            ready.set()
        if not reloads:
            break
        await process.wait_for_exit()
    ready.set()
    await asyncio.Future()


def _allow_many_connections() -> None:
    """A full queue takes more descriptors than the usual soft limit of 256 or 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _WANTED_DESCRIPTORS:
            wanted = _WANTED_DESCRIPTORS if hard < 0 else min(hard, _WANTED_DESCRIPTORS)
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _fastest_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def _require_pem(path: Path, flag: str, content: str) -> None:
    try:
        with path.open("rb") as file:
            data = file.read(MIB)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check {flag}.") from error
    if f"{content.upper()}-----".encode() not in data:
        raise InputError(f"{flag} is {path}, which holds no {content}. {_AS_PEM}")


def _explain_tls_error(reason: str | None, certificate: Path, key: Path) -> str:
    if reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
        return (
            f"{key} is not the key of the first certificate in {certificate}. Give the pair that "
            "was made together, with the server's own certificate before its issuers'."
        )
    cause = reason.lower().replace("_", " ") if reason else "one of them is damaged"
    return f"Cannot use {certificate} with {key}: {cause}. Export or make them again."
