"""The commands that look after a server: its loaded models, API keys and saved conversations.

Only `ps` and `stop` need it to be running.
"""

from __future__ import annotations

import contextlib
import math
import time
from typing import TYPE_CHECKING

import click

from stoker.cli.arguments import address_options, complete_model, locate, read_settings
from stoker.cli.terminal import (
    ID_LENGTH,
    decimal_size,
    from_now,
    json_option,
    relative_time,
    show,
    show_json,
    show_status,
    show_table,
    warn,
)
from stoker.errors import StokerError

if TYPE_CHECKING:
    from stoker.describe import Loaded
    from stoker.kvcache.snapshots import Snapshot
    from stoker.settings import Settings
    from stoker.telemetry.reports import ModelStatus

_KEY_LIMIT = click.IntRange(1, 1_000_000)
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


@click.group()
def key() -> None:
    """Create, list or revoke the API keys of this machine's servers."""


@key.command()
@click.argument("name")
@click.option("--manage", is_flag=True, help="Let it pull, create, delete and unload models too.")
@click.option("--rate", type=_KEY_LIMIT, metavar="N", help="The most requests in a minute.")
@click.option("--concurrency", type=_KEY_LIMIT, metavar="N", help="The most requests at once.")
def create(name: str, manage: bool, rate: int | None, concurrency: int | None) -> None:
    """Create a key that may use models, and print it once."""
    from stoker.server.keys import KeyFile

    file = KeyFile(read_settings().paths)
    is_first = not file.keys()
    show(file.create(name, manage, rate, concurrency))
    show_status(f"Keep this key now: {file.path} holds only its hash.")
    if is_first:
        show_status(
            "From now on servers that use this folder need a key from every caller, "
            "`stoker run` and `stoker ps` included, which send STOKER_API_KEY."
        )


@key.command("list")
@json_option
def list_keys(as_json: bool) -> None:
    """List the keys that are valid."""
    from datetime import UTC, datetime

    from stoker.server.keys import KeyFile, KeyOwner

    keys = KeyFile(read_settings().paths).valid_keys()
    if as_json:
        entries = [
            {**vars(KeyOwner.of(k)), "created_at": datetime.fromtimestamp(k.created_at, UTC)}
            for k in keys
        ]
        show_json({"keys": entries})
        return
    show_table(
        ("NAME", "ID", "MAY", "RATE", "CONCURRENCY", "CREATED"),
        (
            (
                *(k.name, KeyOwner.of(k).owner[:8], "manage" if k.manages else "infer"),
                f"{k.rate}/min" if k.rate else "-",
                str(k.concurrency or "-"),
                relative_time(k.created_at),
            )
            for k in keys
        ),
    )


@key.command()
@click.argument("name")
def revoke(name: str) -> None:
    """Refuse a key from now on, and delete its saved conversations."""
    from stoker.kvcache.callers import of_owner
    from stoker.kvcache.snapshots import Folder
    from stoker.server.keys import KeyFile, KeyOwner

    paths = read_settings().paths
    file = KeyFile(paths)
    revoked = KeyOwner.of(file.revoke(name))
    Folder(paths).forget(of_owner(revoked.owner))
    show(f"revoked '{revoked.name}'")
    if not file.valid_keys():
        show_status(
            "That was the last key, and servers still need one. Create another, or to serve "
            f"without keys delete {file.path} and restart them."
        )


@click.group()
def cache() -> None:
    """List or delete the conversations that are kept computed on disk."""


@cache.command("list")
@json_option
def list_snapshots(as_json: bool) -> None:
    """List the saved conversations, the most recently used first."""
    from datetime import UTC, datetime

    from stoker.kvcache.callers import LOCAL
    from stoker.kvcache.snapshots import Folder

    folder, now = Folder(read_settings().paths), time.time()
    snapshots = [snapshot for snapshot in folder.snapshots() if not snapshot.has_expired(now)]
    if as_json:
        entries = [
            {
                "id": s.id,
                "model": s.model,
                "tokens": s.tokens,
                "size": s.size,
                "owner": None if s.owner == LOCAL else s.owner,
                "used_at": datetime.fromtimestamp(s.used_at, UTC),
                "expires_at": s.lifetime and datetime.fromtimestamp(s.used_at + s.lifetime, UTC),
                "path": folder.state(s),
            }
            for s in snapshots
        ]
        show_json({"snapshots": entries, "size": sum(s.size for s in snapshots)})
        return
    show_table(
        ("MODEL", "ID", "TOKENS", "SIZE", "KEY", "USED", "UNTIL"),
        (
            (
                *(s.model, s.id, str(s.tokens), decimal_size(s.size)),
                "-" if s.owner == LOCAL else s.owner[:8],
                relative_time(s.used_at),
                from_now(s.used_at + s.lifetime - now) if s.lifetime else "Forever",
            )
            for s in snapshots
        ),
    )


@cache.command()
@click.argument("model", required=False, shell_complete=complete_model)
def clear(model: str | None) -> None:
    """Delete all saved conversations, or those with MODEL."""
    from stoker.kvcache.snapshots import Folder

    settings = read_settings()
    removed = Folder(settings.paths).clear() if model is None else _forget(model, settings)
    noun = "conversation" if len(removed) == 1 else "conversations"
    show(f"deleted {len(removed)} {noun} ({decimal_size(sum(s.size for s in removed))})")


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


def _forget(name: str, settings: Settings) -> list[Snapshot]:
    """Deletes a model's snapshots, even if the model is gone. An unknown name is an error."""
    from stoker.fetch.pull import find_local
    from stoker.kvcache.snapshots import forget_model

    try:
        return forget_model(settings.paths, name, find_local(name, settings))
    except StokerError:
        if named := forget_model(settings.paths, name, None):
            return named
        raise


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
