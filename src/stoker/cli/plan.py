"""The commands that predict how models would run on this machine: `plan` and `recommend`."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import click

from stoker.cli.arguments import complete_model, read_settings
from stoker.cli.serve import EngineWordsCommand, configure
from stoker.cli.terminal import (
    decimal_size,
    json_option,
    one_line,
    printable,
    progress_display,
    report_width,
    show_json,
    show_notes,
    show_status,
    show_table,
)
from stoker.errors import InputError, NotFoundError, StokerError
from stoker.notes import Note
from stoker.units import format_bytes

if TYPE_CHECKING:
    from stoker.bench.bandwidth import DecodeSpeed
    from stoker.launch.memory import DeviceUse
    from stoker.launch.plan import LaunchPlan, ReportedOption
    from stoker.models.model import Model
    from stoker.server.config import ServeConfig

_OPTIONS = (
    ("--preset FILE", "Settings from a file, which may also name the model."),
    ("--vram SIZE,...", "Plan for GPUs of these sizes, such as 8G or 16G,12G; 0 for none."),
    ("--ram SIZE", "Plan for this much RAM, such as 64G."),
    ("--json", "Print JSON."),
)


class _Part(NamedTuple):
    """One kind of memory in a bar."""

    label: str
    colour: str
    marks: str
    """The block character, then its ASCII stand-in. They tell the parts apart without colour."""


_PARTS = {
    "weights": _Part("weights", "blue", "█#"),
    "kv": _Part("KV cache", "green", "▓="),
    "recurrent": _Part("recurrent state", "cyan", "▚r"),
    "compute": _Part("compute", "yellow", "▒+"),
    "projector": _Part("projector", "magenta", "▞p"),
    "draft": _Part("draft", "red", "▄d"),
    "overhead": _Part("engine", "white", "░-"),
}
_FREE = "·."
_LONGEST_BAR = 60
_FIGURES_WIDTH = len("  1000.0 MiB of 1000.0 MiB (100%)")

_NARROWEST = 40
_WIDEST_FLAG = 30
_SOURCES: dict[str, tuple[str, str | None]] = {
    "user": ("you", "green"),
    "preset": ("preset", "green"),
    "environment": ("variable", "green"),
    "planner": ("rule", "cyan"),
    "tuned": ("tuned", "magenta"),
    "auto": ("automatic", "cyan"),
    "default": ("default", None),
    "stoker": ("stoker", None),
}
_SOURCE_WIDTH = max(len(label) for label, _ in _SOURCES.values())


class _PlanCommand(EngineWordsCommand):
    def option_rows(self) -> list[tuple[str, str]]:
        return list(_OPTIONS)


@click.command(cls=_PlanCommand, options_metavar="")
@click.argument(
    "words",
    nargs=-1,
    type=click.UNPROCESSED,
    metavar="MODEL [FLAGS]...",
    shell_complete=complete_model,
)
def plan(words: tuple[str, ...]) -> None:
    """Show how a model would be started, and why. Loads nothing.

    Of a model that is not here, only the header or the config is downloaded.
    """
    from stoker.bench.bandwidth import SpeedPredictor
    from stoker.launch.preset.file import take_option

    rest, vram = take_option([word for word in words if word != "--json"], "--vram", "8G")
    rest, ram = take_option(rest, "--ram", "64G")
    gpus = None if vram is None else [_size("--vram", text) for text in vram.split(",")]
    ram_bytes = None if ram is None else _size("--ram", ram)
    if ram_bytes == 0:
        raise InputError("--ram is 0. Give a size such as 64G.")
    config = configure(rest, is_serving=False)
    try:
        model, launch, download = _plan(config, gpus and [s for s in gpus if s], ram_bytes)
    except StokerError:
        show_notes(*config.notes)  # A mistyped key may be the cause.
        raise
    is_here = vram is None and ram is None
    speed = SpeedPredictor(config.settings.paths).predict(launch) if is_here else None
    if "--json" in words:
        show_json(launch.report(model, config.notes) | {"download_bytes": download, "speed": speed})
    else:
        _show_plan(model, config, launch, download, speed)


@click.command()
@json_option
def recommend(as_json: bool) -> None:
    """Show which good current models fit this machine, and how fast they would run."""
    from stoker.engine.advisor import engine_for_machine
    from stoker.recommend import recommend_models

    settings = read_settings()
    # The answer depends on having the GPU's engine.
    with progress_display() as on_progress:
        _, notes = engine_for_machine(settings, on_progress)
    show_notes(*notes)
    table = recommend_models(settings)
    if as_json:
        show_json(table)
        return
    rows = (
        (
            model.name,
            ",".join(model.purposes),
            decimal_size(model.download_bytes),
            model.runs_on or "too large",
            str(model.largest_context or "-"),
            str(model.speed or "-"),
        )
        for model in table.models
    )
    show_table(("NAME", "FOR", "DOWNLOAD", "RUNS ON", "CONTEXT", "SPEED"), rows)
    show_status(
        f"The models were chosen in {table.date}. The figures are estimates for the memory that "
        "is free now. Start one with `stoker run NAME`."
    )


def _plan(
    config: ServeConfig, vram: Sequence[int] | None, ram: int | None
) -> tuple[Model, LaunchPlan, int | None]:
    """Returns the model and its plan, with the download's size if it is not here."""
    from stoker.fetch.pull import preview_pull
    from stoker.launch.sketch import absent_model
    from stoker.server.config import find_model, preview

    request, settings = config.model, config.settings
    if request is None:
        raise InputError("Name a model first, as in `stoker plan MODEL`. `stoker list` shows them.")
    try:
        model = find_model(request, settings)
    except NotFoundError as missing:
        if request.offline:
            raise
        found = preview_pull(
            request.reference, missing, settings, file=request.hub_file, token=request.hub_token
        )
        found = found if request.uses_projector else replace(found, projector=None)
        launch = found.plan(config.models, config.engine, settings, vram=vram, ram=ram)
        return absent_model(found.name), launch, found.download_bytes
    return model, preview(config, model, vram=vram, ram=ram), None


def _size(flag: str, text: str) -> int:
    from stoker.settings import parse_size

    try:
        return 0 if text.strip() == "0" else parse_size(text)
    except ValueError:
        raise InputError(f"{flag} is {text!r}. Give a size with its unit, such as 8G.") from None


def _show_plan(
    model: Model,
    config: ServeConfig,
    launch: LaunchPlan,
    download: int | None,
    speed: DecodeSpeed | None,
) -> None:
    width = report_width(_NARROWEST) - 2
    notes = (*config.notes, *launch.notes)
    sections = {
        "Download": [] if download is None else [format_bytes(download)],
        "Memory": _memory_lines(launch.devices, width),
        "Context": _context_lines(launch),
        "Speed": _wrapped(_speed_text(speed), width) if speed else [],
        "CPU kernels": _wrapped(str(launch.engine.kernels), width),
        "Choices": _choice_lines(launch.options, width) if download is None else [],
        "Command": _command_lines(launch, width) if download is None else [],
        "Notes": (line for note in notes for line in _note_lines(note, width)),
    }
    about = f"{launch.facts.architecture}, {launch.facts.quantization}, on {launch.engine.name}"
    click.echo(f"{click.style(one_line(model.name), bold=True)}  {_dim(one_line(about))}")
    for title, section in sections.items():
        if lines := [f"  {line}" for line in section]:
            click.echo("\n".join(["", click.style(title, bold=True), *lines]))


def _speed_text(speed: DecodeSpeed) -> str:
    return f"{speed} in a short chat; each token reads {format_bytes(speed.bytes_per_token)}"


def _context_lines(launch: LaunchPlan) -> Iterator[str]:
    if launch.slots == 1:
        sharing = "in one slot"
    elif launch.is_unified:
        sharing = f"shared by {launch.slots} slots"
    else:
        sharing = f"in {launch.slots} slots of {launch.padded_context // launch.slots:,}"
    yield f"{launch.padded_context:,} tokens {sharing}"
    trained = launch.facts.context_length
    where = " in RAM and GPU memory together" if len(launch.devices) > 1 else ""
    training = f"; the model was trained on {trained:,}" if trained else ""
    usable = " and that requests can use" if 0 < trained <= launch.largest_context else ""
    yield f"{launch.largest_context:,} is the largest that fits{where}{usable}{training}"


def _choice_lines(options: list[ReportedOption], width: int) -> Iterator[str]:
    flags = [_shortened(one_line(" ".join((option.flag, *option.values)))) for option in options]
    flag_width = max(map(len, flags))
    indent = flag_width + _SOURCE_WIDTH + 4
    for flag, option in zip(flags, options, strict=True):
        label, colour = _SOURCES[option.source]
        first, *others = _wrapped(option.reason, width - indent) or [""]
        source = click.style(label.ljust(_SOURCE_WIDTH) if first else label, fg=colour)
        yield f"{flag:<{flag_width}}  {source}" + (f"  {_dim(first)}" if first else "")
        yield from (" " * indent + _dim(line) for line in others)


def _shortened(text: str) -> str:
    """Keeps the end of a long value, which says most of a path. The command shows it whole."""
    flag, _, value = text.partition(" ")
    room = max(_WIDEST_FLAG - len(flag) - 1, 12)
    return text if len(value) <= room else f"{flag} ...{value[3 - room :]}"


def _command_lines(launch: LaunchPlan, width: int) -> Iterator[str]:
    """Yields the command for a POSIX shell, as one line unless in a terminal."""
    import shlex

    from stoker.launch.plan import render

    variables = (f"{name}={shlex.quote(value)}" for name, value in sorted(launch.env.items()))
    flags = (shlex.join(option.words) for option, _ in render(launch.config.for_launch()))
    line, *parts = map(printable, (*variables, shlex.join(launch.engine.command), *flags))
    for part in parts:
        if sys.stdout.isatty() and len(f"{line} {part} \\") > width:
            yield f"{line} \\"
            line = " "
        line = f"{line} {part}"
    yield line


def _note_lines(note: Note, width: int) -> Iterator[str]:
    mark = click.style("!", fg="yellow", bold=True) if note.severity == "warning" else "-"
    for index, line in enumerate(_wrapped(note.text, width - 2)):
        yield f"{' ' if index else mark} {line}"


def _wrapped(text: str, width: int) -> list[str]:
    import textwrap

    return textwrap.wrap(
        one_line(text), max(width, 20), break_on_hyphens=False, break_long_words=False
    )


def _dim(text: str) -> str:
    return click.style(text, dim=True)


def _memory_lines(devices: Sequence[DeviceUse], width: int) -> Iterator[str]:
    """Yields a bar and a legend for each device: what the model takes of the usable memory."""
    indent = max(len(device.name) for device in devices) + 2
    cells = max(min(width - indent - _FIGURES_WIDTH, _LONGEST_BAR), 10)
    for device in devices:
        total = device.use.total
        sizes = {part: size for name, part in _PARTS.items() if (size := getattr(device.use, name))}
        share = f" ({total / device.capacity:.0%})" if device.capacity else ""
        figures = f"{format_bytes(total)} of {format_bytes(device.capacity)}{share}"
        bar = _bar(sizes, max(device.capacity, total, 1), cells)
        yield f"{printable(device.name):<{indent}}{bar}  {figures}"
        yield from (" " * indent + line for line in _legend(sizes, width - indent))


def _bar(sizes: dict[_Part, int], capacity: int, cells: int) -> str:
    bar, filled = "", 0
    for part, end in zip(sizes, accumulate(sizes.values()), strict=True):
        # Rounding where each part ends, and not its length, keeps the whole true.
        reach = max(round(cells * end / capacity), 1)
        bar += click.style(_mark(part.marks) * (reach - filled), fg=part.colour)
        filled = reach
    return bar + click.style(_mark(_FREE) * (cells - filled), dim=True)


def _legend(sizes: dict[_Part, int], width: int) -> Iterator[str]:
    line = ""
    for part, size in sizes.items():
        mark = click.style(_mark(part.marks), fg=part.colour)
        entry = f"{mark} {part.label} {format_bytes(size)}"
        if line and len(click.unstyle(f"{line}   {entry}")) > width:
            yield line
            line = ""
        line = f"{line}   {entry}" if line else entry
    if line:
        yield line


def _mark(marks: str) -> str:
    return marks[0] if (sys.stdout.encoding or "").lower().startswith("utf") else marks[1]
