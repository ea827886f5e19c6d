"""`stoker ps` and `stoker stop`: the models that a running server has loaded."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from stoker.cli.arguments import address_options, complete_model, locate
from stoker.cli.models import ID_LENGTH
from stoker.cli.terminal import (
    decimal_size,
    from_now,
    json_option,
    show_json,
    show_note,
    show_table,
)
from stoker.errors import StokerError
from stoker.notes import Note

if TYPE_CHECKING:
    from stoker.client.http import Client
    from stoker.describe import Loaded
    from stoker.settings import Settings
    from stoker.telemetry.reports import ModelStatus

_UNLOAD_SECONDS = 5

_OLLAMA_HEADER = ("NAME", "ID", "SIZE", "PROCESSOR", "CONTEXT", "UNTIL")
_UNKNOWN = "-"
_STOPPING = "Stopping..."


@click.command()
@click.argument("prefix", default="")
@address_options
@json_option
def ps(prefix: str, host: str | None, port: int | None, as_json: bool) -> None:
    """List the loaded models: where they are, how busy and how fast."""
    from stoker.client.management import ask_stoker

    settings, remote = locate(host, port)
    if remote and remote.speaks_only_ollama():
        loaded = [model for model in remote.loaded() if model.name.startswith(prefix)]
        return show_json({"models": loaded}) if as_json else _show_loaded(loaded)
    statuses = ask_stoker(settings, lambda client: client.statuses())
    statuses = [status for status in statuses if status.name.startswith(prefix)]
    return show_json({"models": statuses}) if as_json else _show_statuses(statuses)


@click.command()
@click.argument("model", shell_complete=complete_model)
@address_options
def stop(model: str, host: str | None, port: int | None) -> None:
    """Unload a model, once its running requests have ended."""
    from stoker.client.management import ask_stoker

    settings, remote = locate(host, port)
    if remote and remote.speaks_only_ollama():
        remote.unload(model)
    else:
        ask_stoker(settings, lambda client: client.unload(model))


def stop_if_loaded(settings: Settings, model: str) -> None:
    """Unloads a model without waiting long for its requests. It goes once they have ended."""
    from stoker.client.endpoint import is_listening
    from stoker.client.names import canonical

    async def unload(client: Client) -> None:
        import asyncio

        if canonical(model) in (canonical(status.name) for status in await client.statuses()):
            await asyncio.wait_for(client.unload(model), _UNLOAD_SECONDS)

    if is_listening(settings.address):
        from stoker.client.management import ask_stoker

        with contextlib.suppress(StokerError, TimeoutError):
            ask_stoker(settings, unload)


def _show_statuses(statuses: Sequence[ModelStatus]) -> None:
    show_table((*_OLLAMA_HEADER, "SLOTS", "OFFLOADED", "SPEED"), map(_row, statuses))
    for status in statuses:
        for note in status.notes:
            if note.severity == "warning":
                show_note(Note(note.code, f"{status.name}: {note.text}", note.severity))


def _show_loaded(models: Sequence[Loaded]) -> None:
    """Shows the columns that a server with only Ollama's routes can fill."""
    show_table(_OLLAMA_HEADER, map(_ollama_row, models))


def _row(status: ModelStatus) -> tuple[str, ...]:
    waiting = f" +{status.waiting} waiting" if status.waiting else ""
    return (
        _with_tag(status.name),
        status.id[:ID_LENGTH],
        decimal_size(sum(status.memory.values())) if status.memory else _UNKNOWN,
        _processor(status),
        str(status.context or _UNKNOWN),
        _until(status),
        f"{status.slots_in_use}/{status.slots or _UNKNOWN}{waiting}",
        f"{status.gpu_layers}/{status.layers} layers" if status.gpu_layers else _UNKNOWN,
        f"{status.decode_rate:.1f} tokens/s" if status.decode_rate else _UNKNOWN,
    )


def _ollama_row(model: Loaded) -> tuple[str, ...]:
    seconds_left = model.expires_at.timestamp() - time.time()
    return (
        model.name,
        model.digest[:ID_LENGTH],
        decimal_size(model.size),
        _shares(model.size - model.size_vram, model.size),
        str(model.context_length),
        from_now(seconds_left) if seconds_left > 0 else _STOPPING,
    )


def _with_tag(name: str) -> str:
    """Adds the default tag, since a model is loaded under the name that a request gave."""
    return name if ":" in name.rpartition("/")[2] or name.endswith(".gguf") else f"{name}:latest"


def _processor(status: ModelStatus) -> str:
    from stoker.engine.info import RAM

    if not status.memory:
        return _UNKNOWN
    if status.is_fully_offloaded:
        return "100% GPU"
    weights = sum(status.weights.values())
    return _shares(status.weights.get(RAM, 0) if status.gpu_layers else weights, weights)


def _shares(on_cpu: int, total: int) -> str:
    percent = round(100 * on_cpu / total) if total else 100
    if percent in (0, 100):
        return "100% CPU" if percent else "100% GPU"
    return f"{percent}%/{100 - percent}% CPU/GPU"


def _until(status: ModelStatus) -> str:
    if status.state != "loaded":
        return f"{status.state.capitalize()}..."
    if status.expires_in is None and status.slots_in_use:
        return "In use"
    return from_now(math.inf if status.expires_in is None else status.expires_in)
