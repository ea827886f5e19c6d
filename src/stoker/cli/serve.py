import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click
from click.shell_completion import CompletionItem

from stoker.cli.completion import complete_model
from stoker.cli.terminal import show_note

if TYPE_CHECKING:
    from stoker.server.config import ServeConfig


class EngineWordsCommand(click.Command):
    """Leaves the words to llama-server's grammar, in which `-hf` is one flag and not `-h -f`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if {"-h", "--help", "--usage"} & set(args):
            return super().parse_args(ctx, ["--help"])
        return super().parse_args(ctx, ["--", *args])

    def option_rows(self) -> list[tuple[str, str]]:
        from stoker.launch.server_flags import SERVER_FLAGS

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


def configure(words: Sequence[str], *, is_serving: bool) -> "ServeConfig":
    """The preset comes first: it may name the engine, whose flags the other words are."""
    from stoker.cli.engine import choose_engine
    from stoker.launch.preset.file import read_preset, take_option, with_preset_engine
    from stoker.server.config import read_command_line, with_model_flag
    from stoker.settings import load_settings

    words, name = take_option(words, "--preset", "FILE")
    settings, preset = with_preset_engine(load_settings(), read_preset(name))
    engine = choose_engine(settings, offer=is_serving)
    words = words if is_serving else with_model_flag(words, engine)
    return read_command_line(words, os.environ, settings, engine, preset)


def start_log(config: "ServeConfig") -> None:
    from stoker.cli.logs import log_note, log_to_standard_error

    log_to_standard_error(is_quiet=config.is_quiet, as_json=config.logs_json)
    for note in config.notes:
        (log_note if config.logs_json else show_note)(note)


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
    from stoker.cli.progress import progress_display
    from stoker.engine.advisor import advice
    from stoker.server.config import obtain_model
    from stoker.server.serve import serve as run_server

    config = configure(words, is_serving=True)
    settings, engine = config.settings, config.engine
    start_log(config)
    with progress_display() as on_progress:
        model = obtain_model(config.model, settings, on_progress) if config.model else None
    warnings = [note for note in advice(settings, engine) if note.severity == "warning"]
    run_server(config, model, warnings)
