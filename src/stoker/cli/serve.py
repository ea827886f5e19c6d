"""The commands that start a server (`serve`, `cluster`, `service`) and manage its API keys."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.shell_completion import CompletionItem

from stoker.cli.arguments import complete_model
from stoker.cli.terminal import (
    json_option,
    progress_display,
    relative_time,
    show,
    show_json,
    show_note,
    show_status,
    show_table,
)
from stoker.errors import InputError

if TYPE_CHECKING:
    from stoker.server.config import ServeConfig
    from stoker.server.keys import KeyFile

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

_KEY_LIMIT = click.IntRange(1, 1_000_000)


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
    from stoker.settings import load_settings

    words, name = take_option(words, "--preset", "FILE")
    settings, preset = with_preset_engine(load_settings(), read_preset(name))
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
    for note in unit.notes:
        show_note(note)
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


@click.group()
def key() -> None:
    """Create, list or revoke the API keys of this machine's servers."""


@key.command()
@click.argument("name")
@click.option("--manage", is_flag=True, help="Let it pull, create, delete and unload models too.")
@click.option("--rate", type=_KEY_LIMIT, metavar="N", help="The most requests in a minute.")
@click.option("--concurrency", type=_KEY_LIMIT, metavar="N", help="The most requests at once.")
def create(name: str, manage: bool, rate: int | None, concurrency: int | None) -> None:
    """Create a key that may use models, and print it once."""
    file = _key_file()
    is_first = not file.keys()
    show(file.create(name, manage, rate, concurrency))
    show_status(f"Keep this key now: {file.path} holds only its hash.")
    if is_first:
        show_status(
            "From now on servers that use this folder need a key from every caller, "
            "`stoker run` and `stoker ps` included, which send STOKER_API_KEY."
        )


@key.command("list")
@json_option
def list_keys(as_json: bool) -> None:
    """List the keys that are valid."""
    from datetime import UTC, datetime

    from stoker.server.keys import KeyOwner

    keys = _key_file().valid_keys()
    if as_json:
        entries = [
            {**vars(KeyOwner.of(k)), "created_at": datetime.fromtimestamp(k.created_at, UTC)}
            for k in keys
        ]
        show_json({"keys": entries})
        return
    show_table(
        ("NAME", "ID", "MAY", "RATE", "CONCURRENCY", "CREATED"),
        (
            (
                *(k.name, KeyOwner.of(k).owner[:8], "manage" if k.manages else "infer"),
                f"{k.rate}/min" if k.rate else "-",
                str(k.concurrency or "-"),
                relative_time(k.created_at),
            )
            for k in keys
        ),
    )


@key.command()
@click.argument("name")
def revoke(name: str) -> None:
    """Refuse a key from now on, and delete its saved conversations."""
    from stoker.kvcache.callers import of_owner
    from stoker.kvcache.snapshots import Folder
    from stoker.server.keys import KeyOwner
    from stoker.settings import load_settings

    file, folder = _key_file(), Folder(load_settings().paths)
    revoked = KeyOwner.of(file.revoke(name))
    folder.forget(of_owner(revoked.owner))
    show(f"revoked '{revoked.name}'")
    if not file.valid_keys():
        show_status(
            "That was the last key, and servers still need one. Create another, or to serve "
            f"without keys delete {file.path} and restart them."
        )


def _start_log(config: ServeConfig) -> None:
    from stoker.cli.logs import log_note, log_to_standard_error

    log_to_standard_error(is_quiet=config.is_quiet, as_json=config.logs_json)
    for note in config.notes:
        (log_note if config.logs_json else show_note)(note)


def _count(flag: str, text: str, least: int, most: int) -> int:
    if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= most):
        raise InputError(f"{flag} is {text!r}. Give a whole number from {least} to {most}.")
    return int(text)


def _key_file() -> KeyFile:
    from stoker.server.keys import KeyFile
    from stoker.settings import load_settings

    return KeyFile(load_settings().paths)
