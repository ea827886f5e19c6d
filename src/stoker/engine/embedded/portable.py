"""llama-server's core flags, for a wheel that does not export its own parser (Windows)."""

import os
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence

import xllamacpp

from stoker.engine.embedded.flags import FLAGS, TRUE_WORDS, Flag

_HELP_COLUMN = 40
_MIB = 2**20


def parse(arguments: Sequence[str], params: xllamacpp.CommonParams) -> bool:
    """Fills `params`, or prints why not. For `--help` and the like it ends the process."""
    params.n_parallel = -1
    params.default_template_kwargs = {"preserve_reasoning": "true"}
    try:
        for source, flag, value in (*_from_environment(), *_from_arguments(arguments)):
            try:
                flag.apply(params, value)
            except (ValueError, KeyError, OverflowError, OSError) as error:
                raise ValueError(f'error while handling "{source}": {error}') from error
    except ValueError as error:
        print(error, file=sys.stderr)
        return False
    # --fit writes its placements into this array, which only llama.cpp's own parser allocates.
    params.fit_params = False
    return True


def _from_environment() -> Iterator[tuple[str, Flag, str]]:
    for flag in FLAGS:
        if flag.variable and (value := os.environ.get(flag.variable)) is not None:
            if flag.metavar:
                yield flag.variable, flag, value
            elif value in TRUE_WORDS or flag.negations:
                yield flag.variable, flag, "on" if value in TRUE_WORDS else "off"


def _from_arguments(arguments: Sequence[str]) -> Iterator[tuple[str, Flag, str]]:
    flags = {name: flag for flag in FLAGS for name in (*flag.names, *flag.negations)}
    words = iter(arguments)
    for word in words:
        name = word.replace("_", "-") if word.startswith("--") else word
        if report := _REPORTS.get(name):
            print(report())
            sys.exit(0)
        if (flag := flags.get(name)) is None:
            raise ValueError(f"error: invalid argument: {name}")
        value = next(words, None) if flag.metavar else "on" if name in flag.names else "off"
        if value is None:
            raise ValueError(f'error while handling "{name}": expected value for argument')
        yield name, flag, value


def _usage() -> str:
    entries = [
        _entry("-h, --help, --usage", "print usage and exit"),
        _entry("--version", "show version and build info"),
        _entry("--list-devices", "print the available devices and exit"),
    ]
    for flag in FLAGS:
        names = f"{', '.join((*flag.names, *flag.negations))} {flag.metavar}"
        variable = f"\n(env: {flag.variable})" if flag.variable else ""
        entries.append(_entry(names.rstrip(), flag.help + variable))
    return "\n".join(["----- common params -----", "", *entries])


def _entry(names: str, text: str) -> str:
    names = re.sub(r"^-\w+, ", lambda short: short[0].ljust(7), names)
    body = textwrap.indent(text, " " * _HELP_COLUMN)
    return names + (body[len(names) :] if len(names) <= _HELP_COLUMN - 3 else f"\n{body}")


def _version() -> str:
    return f"version: {xllamacpp.__version__} (build 0, commit unknown)"


def _devices() -> str:
    lines = [
        f"  {device['name']}: {device['description']} "
        f"({device['memory_total'] // _MIB} MiB, {device['memory_free'] // _MIB} MiB free)"
        for device in xllamacpp.get_device_info()
        if device["name"] != "CPU"
    ]
    return "\n".join(["Available devices:", *(lines or ["  (none)"])])


_REPORTS = {
    **dict.fromkeys(("-h", "--help", "--usage"), _usage),
    "--version": _version,
    "--list-devices": _devices,
}
