"""All that the page shows of the server's models, as of one moment."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, replace

from stoker.describe import Details, cached_facts, listed
from stoker.errors import StokerError
from stoker.models.model import Model
from stoker.models.names import plain_name
from stoker.models.store import DamagedModelError, Store
from stoker.scheduler.runtime import Runtime
from stoker.server.keys import KeyOwner
from stoker.server.services import Services
from stoker.server.state import loaded_models
from stoker.telemetry.reports import ModelStatus


@dataclass(frozen=True)
class Entry:
    name: str
    origin: str
    """Whose files they are, which decides what deleting does."""
    id: str = ""
    size: int = 0
    details: Details | None = None
    capabilities: tuple[str, ...] = ()
    damage: str = ""
    """Why it cannot be used."""
    status: ModelStatus | None = None
    """Of the engine that serves it."""
    is_shared: bool = False
    """Whether that engine runs under another model's name."""


@dataclass(frozen=True)
class Overview:
    is_starting: bool
    keeps_store: bool
    caller: KeyOwner
    models: list[Entry]
    loaded: list[ModelStatus]


async def overview(services: Services, caller: KeyOwner) -> Overview:
    """A cause of damage names the server's files, so only a manager sees damaged models."""
    models = await asyncio.to_thread(services.catalog.models)
    entries = await asyncio.to_thread(lambda: [_entry(services, model) for model in models])
    runtime, keeps_store = services.runtime, not services.catalog.pinned
    damaged = await asyncio.to_thread(list, _damaged(services, models)) if keeps_store else []
    loaded = loaded_models(services, caller.manages)
    entries = [_with_status(*pair, runtime, loaded) for pair in zip(entries, models, strict=True)]
    shown = [entry for entry in (*entries, *damaged) if caller.manages or not entry.damage]
    return Overview(not services.started.is_set(), keeps_store, caller, shown, loaded)


def _entry(services: Services, model: Model) -> Entry:
    entry = Entry(model.name, model.origin, model.id, model.size)
    try:
        cached_facts(model.identity, model.weights)
    except (StokerError, OSError) as error:
        return replace(entry, damage=str(error))
    described = listed(model, services.settings.go_template, services.runtime.config)
    return replace(entry, details=described.details, capabilities=described.capabilities)


def _damaged(services: Services, usable: list[Model]) -> Iterator[Entry]:
    store, known = Store(services.settings.paths), {plain_name(model.name) for model in usable}
    names = {str(entry.name): "ollama" for entry in store.ollama.entries()}
    names |= {str(name): "store" for name in store.own.manifests.names()}
    for name in sorted(name for name in names if plain_name(name) not in known):
        try:
            services.catalog.find_listed(name)
        except DamagedModelError as error:
            yield Entry(name, names[name], damage=str(error))
        except StokerError:  # It was removed meanwhile.
            continue


def _with_status(entry: Entry, model: Model, runtime: Runtime, loaded: list[ModelStatus]) -> Entry:
    for row in loaded:
        if row.id == model.id and plain_name(row.name) == plain_name(model.name):
            return replace(entry, status=row)
    for row in loaded:
        for other in runtime.loaded_as(row.name):
            if (
                other.identity == model.identity
                and runtime.state(model) == row.state
                and runtime.running(model) is runtime.running(other)
            ):
                return replace(entry, status=row, is_shared=True)
    return entry
