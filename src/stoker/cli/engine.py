import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stoker.cli.terminal import (
    is_interactive,
    json_option,
    show,
    show_error,
    show_json,
    show_note,
    show_status,
    show_table,
)

if TYPE_CHECKING:
    from stoker.engine.registry import Listing
    from stoker.facts.engine import Engine
    from stoker.settings import Settings


def choose_engine(settings: "Settings", *, offer: bool = True) -> "Engine":
    """The engine in use. Shows advice on it, and in a terminal offers to get a faster one."""
    from stoker.engine import Engines, advice
    from stoker.engine.advising import FASTER_ENGINE

    current = Engines(settings).current()
    notes = advice(settings, current)
    for note in notes:
        show_note(note)
    is_faster_one = any(note.code == FASTER_ENGINE for note in notes)
    if is_faster_one and offer and is_interactive() and not settings.engine:
        return _offer_faster_engine(settings) or current
    return current


def _offer_faster_engine(settings: "Settings") -> "Engine | None":
    from stoker.errors import StokerError

    # click.prompt writes to standard output even with err=True, and that belongs to the answer.
    click.echo("Get it now? [i]nstall, [b]uild (takes minutes), [N]o: ", err=True, nl=False)
    answer = sys.stdin.readline().strip().lower()
    try:
        if answer in ("i", "install", "y", "yes"):
            return _install(settings)
        if answer in ("b", "build"):
            return _build(settings)
    except StokerError as error:
        show_error(str(error))
        show_status("Going on with the engine in use.")
    return None


def _install(settings: "Settings", tag: str | None = None, backend: str = "auto") -> "Engine":
    from stoker.cli.progress import progress_display
    from stoker.engine.install import install_engine
    from stoker.hardware import detect

    with progress_display() as on_progress:
        return install_engine(settings, detect(), on_progress, tag=tag, backend=backend)


def _build(
    settings: "Settings", source: Path | None = None, backend: str = "auto", jobs: int | None = None
) -> "Engine":
    from stoker.cli.progress import progress_display
    from stoker.engine.build import build_engine
    from stoker.hardware import detect

    with progress_display() as on_progress:
        return build_engine(
            settings, detect(), on_progress, source=source, backend=backend, jobs=jobs
        )


def _announce(settings: "Settings", chosen: "Engine") -> None:
    from stoker.engine import advice

    show(f"Now using {chosen.name} ({', '.join(chosen.backends)}).")
    show_status("A server that is running keeps its engine until it is restarted.")
    if settings.engine:
        show_status(f"STOKER_ENGINE is set, so {settings.engine} is used until you unset it.")
    for note in advice(settings, chosen):
        show_note(note)


@click.group()
def engine() -> None:
    """Get, list and choose the llama.cpp builds that run models."""


@engine.command("list")
@json_option
def list_(as_json: bool) -> None:
    """Show each engine's build, back ends and SIMD. A star marks the one in use."""
    from stoker.engine import Engines
    from stoker.engine.advising import assess
    from stoker.hardware import detect
    from stoker.settings import load_settings

    listings = Engines(load_settings()).listings()
    current = next((listing.engine for listing in listings if listing.in_use), None)
    notes = assess(detect(), current) if current else []
    if as_json:
        show_json({"engines": [_fields(listing) for listing in listings], "notes": notes})
        return
    show_table(("NAME", "USE", "KIND", "BUILD", "BACKENDS", "DEVICES", "SIMD"), map(_row, listings))
    for listing in listings:
        if listing.error:
            show_status(f"{listing.name}: {listing.error}")
    for note in notes:
        show_note(note)


def _fields(listing: "Listing") -> dict[str, object]:
    found = vars(listing.engine) if listing.engine else {}
    fields = {key: value for key, value in found.items() if key != "help"}
    return fields | {"name": listing.name, "in_use": listing.in_use, "error": listing.error}


def _row(listing: "Listing") -> list[str]:
    start = [listing.name, "*" if listing.in_use else "-"]
    if (found := listing.engine) is None:
        return [*start, "broken", "-", "-", "-", "-"]
    lists = (found.backends, [device.id for device in found.devices], found.simd)
    return [
        *start,
        found.kind,
        f"b{found.build}-{found.commit}",
        *(",".join(x) or "-" for x in lists),
    ]


@engine.command()
@click.argument("path")
@click.argument("name", required=False)
def add(path: str, name: str | None) -> None:
    """Register your own llama-server, or the folder that holds it. Nothing is copied."""
    from stoker.engine import Engines
    from stoker.settings import load_settings

    added = Engines(load_settings()).add(path, name)
    show(f"Added {added.name} ({', '.join(added.backends)}).")
    show_status(f"Choose it with `stoker engine use {added.name}`.")


@engine.command()
@click.argument("name")
def use(name: str) -> None:
    """Run models on the engine NAME from now on."""
    from stoker.engine import Engines
    from stoker.settings import load_settings

    settings = load_settings()
    _announce(settings, Engines(settings).use(name))


@engine.command("rm")
@click.argument("name")
def remove(name: str) -> None:
    """Delete a built or installed engine, or forget an added one."""
    from stoker.engine import Engines
    from stoker.settings import load_settings

    Engines(load_settings()).remove(name)
    show(f"Removed {name}.")


@engine.command()
@click.argument("tag", required=False)
@click.option(
    "--backend",
    type=click.Choice(["auto", "cpu", "cuda", "rocm", "vulkan", "metal"], case_sensitive=False),
    default="auto",
    help="By default, the best for this machine.",
)
def install(tag: str | None, backend: str) -> None:
    """Download llama.cpp's latest release, or the one tagged TAG, and use it."""
    from stoker.settings import load_settings

    settings = load_settings()
    _announce(settings, _install(settings, tag, backend))


@engine.command()
@click.option(
    "--source",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A llama.cpp source folder. By default a pinned version is fetched.",
)
@click.option(
    "--backend",
    type=click.Choice(["auto", "cpu", "cuda"], case_sensitive=False),
    default="auto",
    help="By default CUDA for an NVIDIA card, Metal on Apple silicon, else the CPU.",
)
@click.option(
    "-j", "--jobs", type=click.IntRange(1, 1024), help="By default, what cores and RAM allow."
)
def build(source: Path | None, backend: str, jobs: int | None) -> None:
    """Compile llama.cpp for this machine, and use it."""
    from stoker.settings import load_settings

    settings = load_settings()
    _announce(settings, _build(settings, source, backend, jobs))
