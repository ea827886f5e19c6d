"""`stoker engine` and its commands."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stoker.cli.terminal import json_option, show, show_note, show_status

if TYPE_CHECKING:
    from stoker.engine.info import Engine
    from stoker.settings import Settings

_model_option = click.option(
    "--model",
    metavar="MODEL",
    help="Compare the engines on this model. By default, a small one that you have used.",
)
_force_option = click.option(
    "--force", is_flag=True, help="Use it without a comparison, even if it is slower or broken."
)


@click.group()
def engine() -> None:
    """Get, list and choose the llama.cpp builds that run models."""


@engine.command("list")
@json_option
def list_(as_json: bool) -> None:
    """Show each engine's build, back ends, kernels and SIMD. A star marks the one in use."""
    from stoker.cli.engine_views import show_listings
    from stoker.engine.advisor import assess
    from stoker.engine.registry import Engines
    from stoker.hardware import detect
    from stoker.settings import load_settings

    listings = Engines(load_settings()).listings()
    current = next((listing.engine for listing in listings if listing.in_use), None)
    others = [listing.engine for listing in listings if listing.engine and not listing.in_use]
    show_listings(listings, assess(detect(), current, others) if current else [], as_json=as_json)


@engine.command()
@click.argument("path")
@click.argument("name", required=False)
def add(path: str, name: str | None) -> None:
    """Register your own llama-server, or the folder that holds it. Nothing is copied."""
    from stoker.engine.registry import Engines
    from stoker.settings import load_settings

    added = Engines(load_settings()).add(path, name)
    show(f"Added {added.name} ({', '.join(added.backends)}).")
    show_status(f"Choose it with `stoker engine use {added.name}`.")


@engine.command()
@click.argument("name")
@_model_option
@_force_option
def use(name: str, model: str | None, force: bool) -> None:
    """Run models on the engine NAME from now on, unless it proves slower or broken."""
    from stoker.engine.registry import Engines

    _switch(lambda settings: Engines(settings).register(name), model, force)


@engine.command()
def rollback() -> None:
    """Go back to the engine that was in use before."""
    from stoker.cli.engine_views import announce
    from stoker.engine.registry import Engines
    from stoker.settings import load_settings

    settings = load_settings()
    chosen, skipped = Engines(settings).rollback()
    for name in skipped:
        show_status(f"Skipped {name}, which is gone or does not work.")
    announce(settings, chosen)


@engine.command("rm")
@click.argument("name")
def remove(name: str) -> None:
    """Delete a built or installed engine, or forget an added one."""
    from stoker.engine.registry import Engines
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
@_model_option
@_force_option
def install(tag: str | None, backend: str, model: str | None, force: bool) -> None:
    """Download llama.cpp's latest release, or the one tagged TAG, and use it as `use` does."""
    from stoker.cli import engine_switching

    _switch(lambda settings: engine_switching.install(settings, tag, backend), model, force)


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
@_model_option
@_force_option
def build(
    source: Path | None, backend: str, jobs: int | None, model: str | None, force: bool
) -> None:
    """Compile llama.cpp for this machine, and use it as `use` does."""
    from stoker.cli import engine_switching

    _switch(lambda settings: engine_switching.build(settings, source, backend, jobs), model, force)


@engine.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="A private IPv4 address.")
@click.option("--port", type=click.IntRange(0, 65535), default=50052, show_default=True)
@click.option(
    "-t", "--threads", type=click.IntRange(1, 1024), help="By default, the usable physical cores."
)
@click.option("--device", metavar="NAME,...", help="By default every GPU, or else the CPU.")
@click.option("--cache", is_flag=True, help="Keep weights on disk, so that they are sent once.")
def worker(host: str, port: int, threads: int | None, device: str | None, cache: bool) -> None:
    """Lend this machine to a `stoker serve --rpc HOST:PORT` on another. Has no authentication."""
    from stoker.cli.engine import choose_engine
    from stoker.engine.worker import run_worker, worker_command
    from stoker.hardware import detect
    from stoker.launch.placement import UNAUTHENTICATED
    from stoker.settings import load_settings

    more = ["--threads", str(threads or detect().cpu.cores)]
    more += [*(["--device", device] if device else []), *(["--cache"] if cache else [])]
    command = worker_command(choose_engine(load_settings(), offer=False), host, port, more)
    show_note(UNAUTHENTICATED)
    run_worker(command)


def _switch(obtain: Callable[["Settings"], "Engine"], reference: str | None, force: bool) -> None:
    """The model is found first: a mistyped name must not wait for a build."""
    from stoker.cli.engine_switching import switch
    from stoker.cli.engine_views import announce
    from stoker.fetch.pull import find_local
    from stoker.settings import load_settings

    settings = load_settings()
    model = None if reference is None else find_local(reference, settings)
    announce(settings, switch(settings, obtain(settings), model, force=force))
