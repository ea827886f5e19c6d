"""The commands for API keys. They change a file that running servers watch."""

from typing import TYPE_CHECKING

import click

from stoker.cli import terminal
from stoker.cli.units import relative_time

if TYPE_CHECKING:
    from stoker.server.keys import KeyFile

_LIMIT = click.IntRange(1, 1_000_000)


@click.group()
def key() -> None:
    """Create, list or revoke the API keys of this machine's servers."""


@key.command()
@click.argument("name")
@click.option("--manage", is_flag=True, help="Let it pull, create, delete and unload models too.")
@click.option("--rate", type=_LIMIT, metavar="N", help="The most requests in a minute.")
@click.option("--concurrency", type=_LIMIT, metavar="N", help="The most requests at once.")
def create(name: str, manage: bool, rate: int | None, concurrency: int | None) -> None:
    """Create a key that may use models, and print it once."""
    file = _key_file()
    is_first = not file.keys()
    terminal.show(file.create(name, manage, rate, concurrency))
    terminal.show_status(f"Keep this key now: {file.path} holds only its hash.")
    if is_first:
        terminal.show_status(
            "From now on servers that use this folder need a key from every caller, "
            "`stoker run` and `stoker ps` included, which send STOKER_API_KEY."
        )


@key.command("list")
@terminal.json_option
def list_(as_json: bool) -> None:
    """List the keys that are valid."""
    from datetime import UTC, datetime

    from stoker.server.keys import KeyOwner

    keys = _key_file().valid_keys()
    if as_json:
        entries = [
            {**vars(KeyOwner.of(k)), "created_at": datetime.fromtimestamp(k.created_at, UTC)}
            for k in keys
        ]
        terminal.show_json({"keys": entries})
        return
    terminal.show_table(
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
    from stoker.server.keys import KeyOwner
    from stoker.settings import load_settings

    file, folder = _key_file(), Folder(load_settings().paths)
    holder = KeyOwner.of(file.revoke(name))
    folder.forget(of_owner(holder.owner))
    terminal.show(f"revoked '{holder.name}'")
    if not file.valid_keys():
        terminal.show_status(
            "That was the last key, and servers still need one. Create another, or to serve "
            f"without keys delete {file.path} and restart them."
        )


def _key_file() -> "KeyFile":
    from stoker.server.keys import KeyFile
    from stoker.settings import load_settings

    return KeyFile(load_settings().paths)
