"""How a launch plan looks in a terminal and in JSON."""

import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterator

import click

from stoker.cli.memory_bars import memory_lines
from stoker.cli.terminal import printable, show_json
from stoker.launch.plan import LaunchPlan, ReportedOption
from stoker.launch.render import render
from stoker.models.model import Model
from stoker.notes import Note
from stoker.server.config import ServeConfig

_WIDEST = 110
_NARROWEST = 40
_WIDEST_FLAG = 30
_CHOOSERS: dict[str, tuple[str, str | None]] = {
    "user": ("you", "green"),
    "preset": ("preset", "green"),
    "environment": ("variable", "green"),
    "planner": ("rule", "cyan"),
    "tuned": ("tuned", "magenta"),
    "auto": ("automatic", "cyan"),
    "default": ("default", None),
    "stoker": ("stoker", None),
}
_CHOOSER_WIDTH = max(len(label) for label, _ in _CHOOSERS.values())


def show_plan_json(model: Model, config: ServeConfig, launch: LaunchPlan) -> None:
    show_json(launch.report(model, config.notes))


def show_plan(model: Model, config: ServeConfig, launch: LaunchPlan) -> None:
    width = max(min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST), _NARROWEST) - 2
    notes = (*config.notes, *launch.notes)
    sections = {
        "Memory": memory_lines(launch.devices, width),
        "Context": _context_lines(launch),
        "CPU kernels": _wrapped(str(launch.engine.kernels), width),
        "Choices": _choice_lines(launch.options, width),
        "Command": _command_lines(launch, width),
        "Notes": (line for note in notes for line in _note_lines(note, width)),
    }
    about = f"{launch.facts.architecture}, {launch.facts.quantization}, on {launch.engine.name}"
    click.echo(f"{click.style(_one_line(model.name), bold=True)}  {_dim(_one_line(about))}")
    for title, section in sections.items():
        if lines := [f"  {line}" for line in section]:
            click.echo("\n".join(["", click.style(title, bold=True), *lines]))


def _context_lines(launch: LaunchPlan) -> Iterator[str]:
    if launch.slots == 1:
        sharing = "in one slot"
    elif launch.is_unified:
        sharing = f"shared by {launch.slots} slots"
    else:
        sharing = f"in {launch.slots} slots of {launch.context // launch.slots:,}"
    yield f"{launch.context:,} tokens {sharing}"
    trained = launch.facts.context_length
    where = " in RAM and GPU memory together" if len(launch.devices) > 1 else ""
    training = f"; the model was trained on {trained:,}" if trained else ""
    usable = " and that requests can use" if 0 < trained <= launch.largest_context else ""
    yield f"{launch.largest_context:,} is the largest that fits{where}{usable}{training}"


def _choice_lines(options: list[ReportedOption], width: int) -> Iterator[str]:
    flags = [_shortened(_one_line(" ".join((option.flag, *option.values)))) for option in options]
    flag_width = max(map(len, flags))
    indent = flag_width + _CHOOSER_WIDTH + 4
    for flag, option in zip(flags, options, strict=True):
        label, colour = _CHOOSERS[option.source]
        first, *others = _wrapped(option.reason, width - indent) or [""]
        chooser = click.style(label.ljust(_CHOOSER_WIDTH) if first else label, fg=colour)
        yield f"{flag:<{flag_width}}  {chooser}" + (f"  {_dim(first)}" if first else "")
        yield from (" " * indent + _dim(line) for line in others)


def _shortened(text: str) -> str:
    """A path says most at its end. The command shows it whole."""
    flag, _, value = text.partition(" ")
    room = max(_WIDEST_FLAG - len(flag) - 1, 12)
    return text if len(value) <= room else f"{flag} ...{value[3 - room :]}"


def _command_lines(launch: LaunchPlan, width: int) -> Iterator[str]:
    """Fit to paste into a POSIX shell. Piped, it is one line."""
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
    return textwrap.wrap(
        _one_line(text), max(width, 20), break_on_hyphens=False, break_long_words=False
    )


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def _dim(text: str) -> str:
    return click.style(text, dim=True)
