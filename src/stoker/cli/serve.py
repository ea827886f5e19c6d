import os

import click

from stoker.cli.terminal import printable, show_note


class _ServeCommand(click.Command):
    """Leaves the words to llama-server's grammar, in which `-hf` is one flag and not `-h -f`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if {"-h", "--help", "--usage"} & set(args):
            return super().parse_args(ctx, ["--help"])
        return super().parse_args(ctx, ["--", *args])

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from stoker.plan.server_flags import SERVER_FLAGS

        with formatter.section("Options"):
            formatter.write_dl(
                [
                    (f"{', '.join(flag.names + flag.negations[-1:])} {flag.hint}", flag.description)
                    for flag in SERVER_FLAGS
                ]
            )
        formatter.write_paragraph()
        formatter.write_text(
            "llama-server's other flags (--ctx-size, --threads, -ngl and the rest) and its "
            "LLAMA_ARG_* variables go to the engine."
        )


@click.command(cls=_ServeCommand, options_metavar="")
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="[-m MODEL] [FLAGS]...")
def serve(words: tuple[str, ...]) -> None:
    """Serve one model, or every stored model on demand."""
    import asyncio

    from stoker import app
    from stoker.cli.engine import choose_engine
    from stoker.cli.progress import progress_display
    from stoker.engine import advice
    from stoker.settings import load_settings

    settings = load_settings()
    engine = choose_engine(settings)
    config = app.read_command_line(words, os.environ, settings, engine)
    for note in config.notes:
        show_note(note)
    with progress_display() as on_progress:
        model = app.obtain_model(config.model, settings, on_progress) if config.model else None
    _log_to_standard_error(config.is_quiet)
    warnings = [note for note in advice(settings, engine) if note.severity == "warning"]
    asyncio.run(app.serve(config, model, warnings))


def _log_to_standard_error(is_quiet: bool) -> None:
    import logging

    class PrintableFormatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return printable(super().format(record))

    handler = logging.StreamHandler()
    handler.setFormatter(PrintableFormatter("%(asctime)s %(levelname)s %(message)s", "%F %T"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("stoker").setLevel(logging.WARNING if is_quiet else logging.INFO)
