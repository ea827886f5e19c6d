"""The `key` commands, which edit the API keys that servers on this machine read."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from stoker.cli.arguments import read_settings
from stoker.cli.terminal import (
    json_option,
    relative_time,
    show,
    show_json,
    show_status,
    show_table,
)

if TYPE_CHECKING:
    pass

_KEY_LIMIT = click.IntRange(1, 1_000_000)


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
