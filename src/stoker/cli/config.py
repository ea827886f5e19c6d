import click

from stoker.cli import terminal
from stoker.cli.completion import complete_model
from stoker.notes import Note


class _ConfigCommand(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from stoker.launch.preset.keys import MODEL_KEYS

        with formatter.section("Keys"):
            formatter.write_dl([(name, key.type.expected) for name, key in MODEL_KEYS.items()])


@click.command(cls=_ConfigCommand)
@click.argument("model", shell_complete=complete_model)
@click.argument("assignments", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--unset", metavar="KEY", multiple=True, help="Remove a key.")
@click.option("--preset", metavar="FILE", help="Take the keys of a preset file.")
@click.option("--reset", is_flag=True, help="Remove every key first.")
@terminal.json_option
def config(
    model: str,
    assignments: tuple[str, ...],
    unset: tuple[str, ...],
    preset: str | None,
    reset: bool,
    as_json: bool,
) -> None:
    """Show or change a stored model's own settings.

    They apply whenever the model is loaded, beneath flags and --preset. `stoker plan MODEL`
    shows their effect. The output is a preset file.
    """
    from stoker.fetch.pull import find_local
    from stoker.fetch.settings import change_settings
    from stoker.launch.preset.file import format_preset
    from stoker.settings import load_settings

    settings = load_settings()
    found = find_local(model, settings)
    notes: list[Note] = []
    if assignments or unset or preset is not None or reset:
        found, notes = change_settings(
            found, settings, assignments=assignments, unset=unset, preset_path=preset, reset=reset
        )
    for note in notes:
        terminal.show_note(note)
    if as_json:
        terminal.show_json({"model": found.name, "settings": found.settings, "notes": notes})
    elif found.settings:
        terminal.show(format_preset(found.settings))
    else:
        terminal.show_status(f"{found.name} has no settings of its own: everything is automatic.")
