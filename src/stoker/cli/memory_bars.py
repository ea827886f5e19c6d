"""A bar for each device: what a model would hold there, against what stoker may use."""

import sys
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import click

from stoker.cli.terminal import printable
from stoker.launch.machine import DeviceUse
from stoker.units import format_bytes


class _Part(NamedTuple):
    label: str
    colour: str
    marks: str
    """Its block, and what stands for that in ASCII. Neighbours differ without colour too."""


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


def memory_lines(devices: Sequence[DeviceUse], width: int) -> Iterator[str]:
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
        entry = (
            f"{click.style(_mark(part.marks), fg=part.colour)} {part.label} {format_bytes(size)}"
        )
        if line and len(click.unstyle(f"{line}   {entry}")) > width:
            yield line
            line = ""
        line = f"{line}   {entry}" if line else entry
    if line:
        yield line


def _mark(marks: str) -> str:
    return marks[0] if (sys.stdout.encoding or "").lower().startswith("utf") else marks[1]
