"""Output that is safe in a terminal. Results go to standard output, all else to standard error."""

import re
import sys
from collections.abc import Iterable, Sequence

import click

from stoker.notes import Note

# Controls that move the cursor or start an escape sequence, and those that reorder text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def printable(text: str) -> str:
    """Text from a model, a file or a server, with nothing that a terminal would obey."""
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def show(text: str) -> None:
    click.echo(printable(text))


def show_status(text: str) -> None:
    click.echo(printable(text), err=True)


def show_error(text: str) -> None:
    click.echo(f"{click.style('Error:', fg='red', bold=True)} {printable(text)}", err=True)


def show_note(note: Note) -> None:
    label, colour = ("Warning:", "yellow") if note.severity == "warning" else ("Note:", "cyan")
    click.echo(f"{click.style(label, fg=colour, bold=True)} {printable(note.text)}", err=True)


def show_json(value: object) -> None:
    import json

    import msgspec

    click.echo(json.dumps(msgspec.to_builtins(value, enc_hook=str), indent=2))


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Plain columns that are never wrapped or cut, so that `awk` and `cut` work on them."""
    lines = [[" ".join(printable(cell).split()) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("    ".join(map(str.ljust, line, widths)).rstrip())
