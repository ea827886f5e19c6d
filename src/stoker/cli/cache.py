"""The `cache` commands, which list and delete saved conversations without a server."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import click

from stoker.cli.arguments import complete_model, read_settings
from stoker.cli.terminal import (
    decimal_size,
    from_now,
    json_option,
    relative_time,
    show,
    show_json,
    show_table,
)
from stoker.errors import StokerError

if TYPE_CHECKING:
    from stoker.kvcache.snapshots import Snapshot
    from stoker.settings import Settings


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
