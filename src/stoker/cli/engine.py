"""The engine for a command that runs a model."""

import sys
from typing import TYPE_CHECKING

import click

from stoker.cli.terminal import is_interactive, show_error, show_note, show_status

if TYPE_CHECKING:
    from stoker.engine.info import Engine
    from stoker.settings import Settings


def choose_engine(settings: "Settings", *, offer: bool = True) -> "Engine":
    """The engine in use. Shows advice on it, and in a terminal offers to get a faster one."""
    from stoker.engine.advisor import FASTER_ENGINE, advice
    from stoker.engine.registry import Engines

    current = Engines(settings).current()
    notes = advice(settings, current)
    for note in notes:
        show_note(note)
    is_faster_one = any(note.code == FASTER_ENGINE for note in notes)
    if is_faster_one and offer and is_interactive() and not settings.engine:
        return _offer_faster_engine(settings) or current
    return current


def _offer_faster_engine(settings: "Settings") -> "Engine | None":
    from stoker.cli.engine_switching import build, install, switch
    from stoker.errors import StokerError

    # click.prompt writes to standard output even with err=True, and that belongs to the answer.
    click.echo("Get it now? [i]nstall, [b]uild (takes minutes), [N]o: ", err=True, nl=False)
    answer = sys.stdin.readline().strip().lower()
    try:
        if answer in ("i", "install", "y", "yes"):
            return switch(settings, install(settings))
        if answer in ("b", "build"):
            return switch(settings, build(settings))
    except StokerError as error:
        show_error(str(error))
        show_status("Going on with the engine in use.")
    return None
