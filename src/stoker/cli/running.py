"""The commands `ps` and `stop`, which ask a running server about its loaded models."""

from __future__ import annotations

import contextlib
import math
import time
from typing import TYPE_CHECKING

import click

from stoker.cli.arguments import address_options, complete_model, locate
from stoker.cli.terminal import (
    ID_LENGTH,
    decimal_size,
    from_now,
    json_option,
    show_json,
    show_table,
    warn,
)
from stoker.errors import StokerError

if TYPE_CHECKING:
    from stoker.describe import Loaded
    from stoker.settings import Settings
    from stoker.telemetry.reports import ModelStatus

_UNLOAD_SECONDS = 5

_OLLAMA_HEADER = ("NAME", "ID", "SIZE", "PROCESSOR", "CONTEXT", "UNTIL")
_UNKNOWN = "-"


@click.command()
@click.argument("prefix", default="")
@address_options
@json_option
def ps(prefix: str, host: str | None, port: int | None, as_json: bool) -> None:
    """List the loaded models: where they are, how busy and how fast."""
    from stoker.client.management import RemoteModels

    settings, remote = locate(host, port)
    if remote and remote.speaks_only_ollama():
        loaded = [model for model in remote.loaded() if model.name.startswith(prefix)]
        if as_json:
            show_json({"models": loaded})
        else:
            show_table(_OLLAMA_HEADER, map(_ollama_row, loaded))
        return
    statuses = RemoteModels(settings).statuses()
    statuses = [status for status in statuses if status.name.startswith(prefix)]
    if as_json:
        show_json({"models": statuses})
        return
    show_table((*_OLLAMA_HEADER, "SLOTS", "OFFLOADED", "SPEED"), map(_row, statuses))
    for status in statuses:
        for note in status.notes:
            if note.severity == "warning":
                warn(f"{status.name}: {note.text}")


@click.command()
@click.argument("model", shell_complete=complete_model)
@address_options
def stop(model: str, host: str | None, port: int | None) -> None:
    """Unload a model, once its running requests have ended."""
    from stoker.client.management import RemoteModels

    settings, remote = locate(host, port)
    if remote and remote.speaks_only_ollama():
        remote.unload(model)
    else:
        RemoteModels(settings).stop(model)


def stop_if_loaded(settings: Settings, model: str) -> None:
    """Unloads a model without waiting long for its requests. It goes once they have ended."""
    from stoker.client.endpoint import is_listening
    from stoker.models.names import plain_name

    if is_listening(settings.address):
        from stoker.client.management import RemoteModels

        server = RemoteModels(settings)
        with contextlib.suppress(StokerError, TimeoutError):
            if plain_name(model) in (plain_name(status.name) for status in server.statuses()):
                server.stop(model, _UNLOAD_SECONDS)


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
    """Returns the columns that a server with only Ollama's routes can fill."""
    seconds_left = model.expires_at.timestamp() - time.time()
    return (
        model.name,
        model.digest[:ID_LENGTH],
        decimal_size(model.size),
        _shares(model.size - model.size_vram, model.size),
        str(model.context_length),
        from_now(seconds_left) if seconds_left > 0 else "Stopping...",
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
