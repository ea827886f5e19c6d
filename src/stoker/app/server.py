"""Builds the server, runs it until a signal, and takes it down in order."""

import asyncio
import contextlib
import secrets
import signal
import sys
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace

from stoker.app.command_line import ServeConfig, read_command_line
from stoker.app.tls import tls_context
from stoker.facts.endpoint import Endpoint
from stoker.facts.engine import Engine
from stoker.facts.model import Model
from stoker.facts.reports import Note
from stoker.runtime.catalog import Catalog, OneModel, StoredModels
from stoker.runtime.keyring import Keyring
from stoker.runtime.launcher import Launcher
from stoker.runtime.runtime import Runtime
from stoker.runtime.warm.warmth import Warmth
from stoker.runtime.watch.gpu import require_devices
from stoker.settings import Address, Settings
from stoker.store import Store
from stoker.store.keys import KeyFile

DRAIN_SECONDS = 3.0
_WANTED_DESCRIPTORS = 10_240
"""The most that macOS grants."""


@dataclass(frozen=True)
class Server:
    address: Address
    keeper: asyncio.Task[None]
    """Ends only with the error that the server cannot go on from."""
    ready: asyncio.Event


def serve(config: ServeConfig, model: Model | None, notes: Sequence[Note] = ()) -> None:
    """Serves `model`, or else every stored one, until SIGINT or SIGTERM."""
    with asyncio.Runner(loop_factory=_fastest_loop) as runner:
        runner.run(_serve(config, model, notes))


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


async def _serve(config: ServeConfig, model: Model | None, notes: Sequence[Note]) -> None:
    stop = asyncio.Event()
    with contextlib.suppress(NotImplementedError):  # On Windows, Ctrl-C cancels this task.
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with running(config, model, notes) as server:
        await _wait_for(stop, server)


@contextlib.asynccontextmanager
async def private_server(
    settings: Settings, engine: Engine, model: Model
) -> AsyncIterator[Endpoint]:
    """A server for this process alone, with the model loaded."""
    key = secrets.token_urlsafe()
    config = replace(
        read_command_line((), {}, replace(settings, address=Address(port=0)), engine),
        api_keys=(key,),
        is_private=True,
    )
    async with running(config, model, ()) as server:
        await _wait_for(server.ready, server)
        yield Endpoint(server.address.url, key)


async def _wait_for(event: asyncio.Event, server: Server) -> None:
    waiting = asyncio.create_task(event.wait())
    try:
        await asyncio.wait((waiting, server.keeper), return_when=asyncio.FIRST_COMPLETED)
    finally:
        waiting.cancel()
    if server.keeper.done():
        server.keeper.result()


@contextlib.asynccontextmanager
async def running(
    config: ServeConfig, model: Model | None, notes: Sequence[Note]
) -> AsyncIterator[Server]:
    settings = config.settings
    if settings.requires_gpu and model is None:
        require_devices(config.engine, config.models)
    _allow_many_connections()
    tls = tls_context(*config.tls) if config.tls else None
    keyring = Keyring(config.api_keys, None if config.is_private else KeyFile(settings.paths))
    warmth = Warmth(settings, config.serves_others or keyring.has_several_owners())
    launcher = Launcher(settings, config.engine, config.models, warmth)
    runtime = Runtime(launcher, is_pinned=model is not None, is_locked=model is not None)
    aliases = config.model.aliases if config.model else ()
    catalog: Catalog = OneModel(model, aliases) if model else StoredModels(Store(settings.paths))
    ready = asyncio.Event()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(runtime.close, 0)
        if model:
            await runtime.preload(model)
        keeper = asyncio.create_task(_keep_loaded(runtime, model, ready))
        stack.callback(keeper.cancel)
        stack.callback(asyncio.create_task(warmth.vault.keep_tidy()).cancel)
        # Imported only now, while the engine loads.
        from stoker.api import Services
        from stoker.app.listener import listening

        services = Services(catalog, runtime, settings, ready, tuple(notes), config.media)
        address = await stack.enter_async_context(listening(config, services, keyring, tls))
        # Engines stop before handlers are cancelled, so an open stream ends with an error event.
        stack.push_async_callback(runtime.close, DRAIN_SECONDS)
        stack.callback(keeper.cancel)
        yield Server(address, keeper, ready)


async def _keep_loaded(runtime: Runtime, model: Model | None, ready: asyncio.Event) -> None:
    """Loads the one model, and again after a crash."""
    while model:
        async with runtime.lease(model, slots=0) as instance:
            ready.set()
        await instance.process.wait_for_exit()
    ready.set()
    await asyncio.Future()
