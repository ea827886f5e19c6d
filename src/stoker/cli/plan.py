import click

from stoker.cli.completion import complete_model
from stoker.cli.serve import EngineWordsCommand, configure
from stoker.cli.terminal import show_note
from stoker.errors import InputError, StokerError

_OPTIONS = (
    ("--preset FILE", "Settings from a file, which may also name the model."),
    ("--vram SIZE,...", "Plan for GPUs of these sizes, such as 8G or 16G,12G; 0 for none."),
    ("--ram SIZE", "Plan for this much RAM, such as 64G."),
    ("--json", "Print JSON."),
)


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
    """Show how a model would be started, and why. Loads nothing."""
    from stoker.cli.plan_views import show_plan, show_plan_json
    from stoker.launch.preset.file import take_option
    from stoker.server.config import find_model, preview

    rest, vram = take_option([word for word in words if word != "--json"], "--vram", "8G")
    rest, ram = take_option(rest, "--ram", "64G")
    cards = None if vram is None else [_size("--vram", text) for text in vram.split(",")]
    ram_bytes = None if ram is None else _size("--ram", ram)
    if ram_bytes == 0:
        raise InputError("--ram is 0. Give a size such as 64G.")
    config = configure(rest, is_serving=False)
    try:
        if config.model is None:
            raise InputError(
                "Name a model first, as in `stoker plan MODEL`. `stoker list` shows them."
            )
        model = find_model(config.model, config.settings)
        launch = preview(config, model, vram=cards and [s for s in cards if s], ram=ram_bytes)
    except StokerError:
        for note in config.notes:  # A mistyped key may be the cause.
            show_note(note)
        raise
    show = show_plan_json if "--json" in words else show_plan
    show(model, config, launch)


def _size(flag: str, text: str) -> int:
    from stoker.settings import parse_size

    try:
        return 0 if text.strip() == "0" else parse_size(text)
    except ValueError:
        raise InputError(f"{flag} is {text!r}. Give a size with its unit, such as 8G.") from None
