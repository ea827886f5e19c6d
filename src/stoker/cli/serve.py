"""The commands that start a server from llama-server's flags: `serve`, `cluster` and `service`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.shell_completion import CompletionItem

from stoker.cli.arguments import complete_model, read_settings
from stoker.cli.terminal import progress_display, show, show_notes
from stoker.errors import InputError

if TYPE_CHECKING:
    from stoker.server.config import ServeConfig

_CPU_FLAG = re.compile(
    r"(?<!\S)((-ngl|--(n-)?gpu-layers|LLAMA_ARG_N_GPU_LAYERS)[ =]0"
    r"|(-dev|--device|LLAMA_ARG_DEVICE)[ =]none)(?!\S)"
)
_CLUSTER_OPTIONS = (
    ("--ray ADDRESS", "An existing Ray cluster: HOST:PORT, or auto. By default, a local one."),
    ("--nodes N", "By default, one on each Ray node that can take one."),
    ("--gpus N", "Use only Ray nodes that have so many GPUs, and reserve them."),
)
_MOST_LOCAL_NODES = 16
_MOST_NODES_OR_GPUS = 10_000

_OWN_MANAGER = {"linux": "systemd", "darwin": "launchd"}.get(sys.platform)


class EngineWordsCommand(click.Command):
    """Leaves its arguments to llama-server's grammar, where `-hf` is one flag and not `-h -f`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if {"-h", "--help", "--usage"} & set(args):
            return super().parse_args(ctx, ["--help"])
        return super().parse_args(ctx, ["--", *args])

    def option_rows(self) -> list[tuple[str, str]]:
        from stoker.launch.flags import SERVER_FLAGS

        rows = [
            (f"{', '.join(flag.names + flag.negations[-1:])} {flag.hint}", flag.description)
            for flag in SERVER_FLAGS
        ]
        return [("--preset FILE", "Settings from a file of KEY=value lines. Flags win."), *rows]

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        return [
            CompletionItem(name, help=description)
            for spelling, description in self.option_rows()
            for name in spelling.replace(",", "").split()
            if name.startswith("-") and name.startswith(incomplete)
        ]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Options"):
            formatter.write_dl(self.option_rows())
        formatter.write_paragraph()
        formatter.write_text(
            "llama-server's other flags (--ctx-size, --threads, -ngl and the rest) and its "
            "LLAMA_ARG_* variables go to the engine."
        )


def configure(words: Sequence[str], *, is_serving: bool) -> ServeConfig:
    """Reads a command line in llama-server's grammar.

    The preset is read first: it may name the engine, which decides what flags there are.
    """
    from stoker.cli.engine import choose_engine
    from stoker.launch.preset.file import read_preset, take_option, with_preset_engine
    from stoker.server.config import read_command_line, with_model_flag

    words, name = take_option(words, "--preset", "FILE")
    settings, preset = with_preset_engine(read_settings(), read_preset(name))
    engine = choose_engine(settings, offer=is_serving, cpu_flag=_cpu_flag(words))
    words = words if is_serving else with_model_flag(words, engine)
    return read_command_line(words, os.environ, settings, engine, preset)


def _cpu_flag(words: Sequence[str]) -> str | None:
    """Finds a request for the CPU before the engine, and so the grammar of flags, is known."""
    found = _CPU_FLAG.search(" ".join([*words, *map("=".join, os.environ.items())]))
    return found[0] if found else None


@click.command(cls=EngineWordsCommand, options_metavar="")
@click.argument(
    "words",
    nargs=-1,
    type=click.UNPROCESSED,
    metavar="[-m MODEL] [FLAGS]...",
    shell_complete=complete_model,
)
def serve(words: tuple[str, ...]) -> None:
    """Serve one model, or every stored model on demand."""
    from stoker.engine.advisor import advice
    from stoker.server.config import obtain_model
    from stoker.server.serve import serve as run_server

    config = configure(words, is_serving=True)
    settings, engine = config.settings, config.engine
    _start_log(config)
    with progress_display() as on_progress:
        model = obtain_model(config.model, settings, on_progress) if config.model else None
    warnings = [note for note in advice(settings, engine) if note.severity == "warning"]
    run_server(config, model, warnings)


class _ClusterCommand(EngineWordsCommand):
    def option_rows(self) -> list[tuple[str, str]]:
        return [*_CLUSTER_OPTIONS, *super().option_rows()]


@click.command(cls=_ClusterCommand, options_metavar="")
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="[-m MODEL] [FLAGS]...")
def cluster(words: tuple[str, ...]) -> None:
    """Serve from several machines at one address, on Ray Serve."""
    from stoker.cluster.gateway import require_ray, serve_cluster
    from stoker.cluster.wire import ClusterOptions
    from stoker.launch.preset.file import take_option

    rest, address = take_option(words, "--ray", "HOST:PORT")
    rest, nodes = take_option(rest, "--nodes", "2")
    rest, gpus = take_option(rest, "--gpus", "1")
    if gpus and not address:
        raise InputError("--gpus chooses among the nodes of an existing cluster. Give --ray too.")
    options = ClusterOptions(
        address,
        _count("--nodes", nodes, 1, _MOST_NODES_OR_GPUS if address else _MOST_LOCAL_NODES)
        if nodes
        else None,
        _count("--gpus", gpus or "0", 0, _MOST_NODES_OR_GPUS),
    )
    require_ray(options)
    config = configure(rest, is_serving=True)
    _start_log(config)
    import uvloop

    uvloop.run(serve_cluster(config, options))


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
    show_notes(*unit.notes)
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
    show("\n  ".join([f"Wrote {path}. To start it:", *chosen.start(unit, path)]))


def _start_log(config: ServeConfig) -> None:
    from stoker.cli.logs import log_note, log_to_standard_error

    log_to_standard_error(is_quiet=config.is_quiet, as_json=config.logs_json)
    for note in config.notes:
        (log_note if config.logs_json else show_notes)(note)


def _count(flag: str, text: str, least: int, most: int) -> int:
    if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= most):
        raise InputError(f"{flag} is {text!r}. Give a whole number from {least} to {most}.")
    return int(text)
