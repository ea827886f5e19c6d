"""`stoker engine` and its commands, and the choice of an engine for the other commands."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stoker.cli.arguments import read_settings
from stoker.cli.terminal import (
    is_interactive,
    json_option,
    progress_display,
    show,
    show_error,
    show_json,
    show_notes,
    show_status,
    show_table,
    warn,
)
from stoker.errors import EngineError, StokerError

if TYPE_CHECKING:
    from stoker.bench.upgrade import EngineComparison
    from stoker.engine.info import Engine
    from stoker.engine.registry import EngineListing, Engines
    from stoker.models.model import Model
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
    from stoker.engine.advisor import assess
    from stoker.hardware import detect

    listings = _engines().listings()
    current = next((listing.engine for listing in listings if listing.in_use), None)
    others = [listing.engine for listing in listings if listing.engine and not listing.in_use]
    notes = assess(detect(), current, others) if current else []
    if as_json:
        show_json({"engines": [_fields(listing) for listing in listings], "notes": notes})
        return
    columns = ("NAME", "USE", "KIND", "BUILD", "BACKENDS", "DEVICES", "KERNELS", "SIMD")
    show_table(columns, map(_row, listings))
    for listing in listings:
        if listing.error:
            show_status(f"{listing.name}: {listing.error}")
        elif listing.engine and listing.engine.kernels.are_stock:
            show_status(f"{listing.name}: its CPU kernels are {listing.engine.kernels}.")
    show_notes(*notes)


@engine.command()
@click.argument("path")
@click.argument("name", required=False)
def add(path: str, name: str | None) -> None:
    """Register your own llama-server, or the folder that holds it. Nothing is copied."""
    added = _engines().add(path, name)
    show(f"Added {added.name} ({', '.join(added.backends)}).")
    show_status(f"Choose it with `stoker engine use {added.name}`.")


@engine.command()
@click.argument("name")
@_model_option
@_force_option
def use(name: str, model: str | None, force: bool) -> None:
    """Run models on the engine NAME from now on, unless it proves slower or broken."""
    _obtain_and_use(lambda _: _engines().register(name), model, force)


@engine.command()
def rollback() -> None:
    """Go back to the engine that was in use before."""
    chosen, skipped = _engines().rollback()
    for name in skipped:
        show_status(f"Skipped {name}, which is gone or does not work.")
    _announce(read_settings(), chosen)


@engine.command("rm")
@click.argument("name")
def remove(name: str) -> None:
    """Delete a built or installed engine, or forget an added one."""
    _engines().remove(name)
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
    _obtain_and_use(lambda settings: _install(settings, tag, backend), model, force)


@engine.command()
@click.option(
    "--source",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A llama.cpp source folder. By default a pinned version is fetched.",
)
@click.option(
    "--backend",
    type=click.Choice(["auto", "cpu", "cuda", "vulkan"], case_sensitive=False),
    default="auto",
    help="By default CUDA for NVIDIA, Vulkan for AMD and Intel, Metal for Apple, else the CPU.",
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
    _obtain_and_use(lambda settings: _build(settings, source, backend, jobs), model, force)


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
    from stoker.engine.worker import run_worker, worker_command
    from stoker.hardware import detect
    from stoker.launch.placement import UNAUTHENTICATED

    more = ["--threads", str(threads or detect().cpu.cores)]
    more += [*(["--device", device] if device else []), *(["--cache"] if cache else [])]
    command = worker_command(choose_engine(read_settings(), offer=False), host, port, more)
    show_notes(UNAUTHENTICATED)
    run_worker(command)


def choose_engine(settings: Settings, *, offer: bool = True, cpu_flag: str | None = None) -> Engine:
    """Returns the engine in use and shows advice on it.

    With `offer`, a first run gets an engine for the GPU, and a terminal is offered a faster one.
    """
    from stoker.engine.advisor import FASTER_ENGINE, advice, engine_for_machine
    from stoker.engine.registry import Engines

    if offer:
        with progress_display() as on_progress:
            current, notes = engine_for_machine(settings, on_progress, cpu_flag)
    else:
        current = Engines(settings).current()
        notes = advice(settings, current)
    show_notes(*notes)
    is_faster_one = any(note.code == FASTER_ENGINE for note in notes)
    if is_faster_one and offer and is_interactive() and not settings.engine:
        return _offer_faster_engine(settings) or current
    return current


def _engines() -> Engines:
    from stoker.engine.registry import Engines

    return Engines(read_settings())


def _obtain_and_use(
    obtain: Callable[[Settings], Engine], reference: str | None, force: bool
) -> None:
    """Gets an engine and uses it. The model is found first, so a typo does not wait for a build."""
    from stoker.fetch.pull import find_local

    settings = read_settings()
    model = None if reference is None else find_local(reference, settings)
    _announce(settings, _use_if_better(settings, obtain(settings), model, force=force))


def _offer_faster_engine(settings: Settings) -> Engine | None:
    # click.prompt writes to standard output even with err=True, and that belongs to the answer.
    click.echo("Get it now? [i]nstall, [b]uild (takes minutes), [N]o: ", err=True, nl=False)
    answer = sys.stdin.readline().strip().lower()
    try:
        if answer in ("i", "install", "y", "yes"):
            return _use_if_better(settings, _install(settings))
        if answer in ("b", "build"):
            return _use_if_better(settings, _build(settings))
    except StokerError as error:
        show_error(str(error))
        show_status("Going on with the engine in use.")
    return None


def _fields(listing: EngineListing) -> dict[str, object]:
    found = vars(listing.engine) if listing.engine else {}
    fields = {key: value for key, value in found.items() if key != "help"}
    return fields | {"name": listing.name, "in_use": listing.in_use, "error": listing.error}


def _row(listing: EngineListing) -> list[str]:
    start = [listing.name, "*" if listing.in_use else "-"]
    if (found := listing.engine) is None:
        return [*start, "broken", "-", "-", "-", "-", "-"]
    devices = [device.id for device in found.devices]
    lists = (found.backends, devices, [found.kernels.name], found.simd)
    cells = [",".join(names) or "-" for names in lists]
    return [*start, found.kind, f"b{found.build}-{found.commit}", *cells]


def _show_comparison(comparison: EngineComparison) -> None:
    from statistics import geometric_mean

    rows, pairs = [], comparison.pairs
    for phase in ("decode", "prefill"):
        if pairs and phase in pairs[0].current:
            old = geometric_mean(pair.current[phase] for pair in pairs)
            new = geometric_mean(pair.candidate[phase] for pair in pairs)
            rows.append((phase, f"{old:.1f} tokens/s", f"{new:.1f} tokens/s", f"{new / old:.2f}x"))
    if rows:
        show_table(("PHASE", comparison.current.name, comparison.candidate.name, "RATIO"), rows)


def _announce(settings: Settings, chosen: Engine) -> None:
    from stoker.engine.advisor import advice

    show(f"Now using {chosen.name} ({', '.join(chosen.backends)}).")
    show_status("A server that is running keeps its engine until it is restarted.")
    if settings.engine:
        show_status(f"STOKER_ENGINE is set, so {settings.engine} is used until you unset it.")
    show_notes(*advice(settings, chosen))


def _install(settings: Settings, tag: str | None = None, backend: str = "auto") -> Engine:
    from stoker.engine.install import install_engine
    from stoker.hardware import detect

    with progress_display() as on_progress:
        return install_engine(settings, detect(), on_progress, tag=tag, backend=backend)


def _build(
    settings: Settings, source: Path | None = None, backend: str = "auto", jobs: int | None = None
) -> Engine:
    from stoker.engine.build import build_engine
    from stoker.hardware import detect

    with progress_display() as on_progress:
        return build_engine(
            settings, detect(), on_progress, source=source, backend=backend, jobs=jobs
        )


def _use_if_better(
    settings: Settings, candidate: Engine, model: Model | None = None, *, force: bool = False
) -> Engine:
    """Uses `candidate`, or raises EngineError if it proves slower than the current or broken."""
    from stoker.engine.registry import Engines

    engines = Engines(settings)
    current = engines.chosen()
    if force:
        _not_compared(candidate, "--force skips that.")
    elif current is None:
        _not_compared(candidate, "That one does not work.")
    elif current.identity != candidate.identity:
        _compare(settings, current, candidate, model)
    return engines.use(candidate.name)


def _compare(settings: Settings, current: Engine, candidate: Engine, model: Model | None) -> None:
    from stoker.bench.upgrade import NoBaselineError, compare_engines, models_to_try

    models = [model] if model else models_to_try(settings, current)
    try:
        with progress_display() as on_progress:
            comparison = compare_engines(current, candidate, models, settings, on_progress)
    except NoBaselineError as error:
        later = f"`stoker bench MODEL --against stoker:{current.name}` compares them later."
        _not_compared(candidate, f"{error}\n{later}")
        return
    _show_comparison(comparison)
    if comparison.fault:
        raise EngineError(
            f"On {comparison.model.name}, {candidate.name} {comparison.fault}\n"
            f"It is kept, but {current.name} stays in use. "
            f"`stoker engine use {candidate.name} --force` chooses it regardless."
        )


def _not_compared(candidate: Engine, reason: str) -> None:
    warn(f"{candidate.name} was not compared with the engine in use. {reason}")
