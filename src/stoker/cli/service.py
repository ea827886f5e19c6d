import os
import sys
from pathlib import Path

import click

from stoker.cli import terminal
from stoker.cli.serve import configure
from stoker.errors import InputError

_OWN_MANAGER = {"linux": "systemd", "darwin": "launchd"}.get(sys.platform)


@click.command(short_help="Write a systemd or launchd unit that keeps the server running.")
@click.argument("flags", nargs=-1, metavar="[-- FLAGS...]")
@click.option(
    "--manager",
    type=click.Choice(["systemd", "launchd"], case_sensitive=False),
    default=_OWN_MANAGER,
    required=True,
    help="By default, this system's.",
)
@click.option("--system", "is_system", is_flag=True, help="Start at boot, as you, not at login.")
@click.option(
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="Write here, not in the manager's folder; - prints it.",
)
@click.option("--force", is_flag=True, help="Replace a different file.")
def service(
    flags: tuple[str, ...], manager: str, is_system: bool, output: Path | None, force: bool
) -> None:
    """Write a unit that runs `stoker serve FLAGS`, with this shell's folder and settings.

    It starts nothing, and prints the commands that do.
    """
    from stoker.server.system_service import MANAGERS, describe_unit, write_unit

    chosen = MANAGERS[manager]
    unit = describe_unit(configure(flags, is_serving=True), flags, os.environ, is_system=is_system)
    for note in unit.notes:
        terminal.show_note(note)
    if output == Path("-"):
        click.echo(chosen.render(unit), nl=False)
        return
    path = (output or (chosen.system_path if is_system else chosen.user_path())).absolute()
    try:
        write_unit(unit, chosen.render(unit), path, replaces=force)
    except PermissionError as error:
        raise InputError(
            f"You may not write {path}. Add `--output -`, and pipe it to `sudo tee {path}`."
        ) from error
    terminal.show("\n  ".join([f"Wrote {path}. To start it:", *chosen.start(unit, path)]))
