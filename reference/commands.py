from collections.abc import Iterator

import click

from stoker.cli import main

_WIDTH = 100


def command_sections() -> str:
    root = click.Context(main, info_name="stoker", terminal_width=_WIDTH, **main.context_settings)
    return "\n\n".join(
        f"## {context.command_path}\n\n```text\n{context.get_help()}\n```"
        for context in _with_those_below(root)
    )


def _with_those_below(context: click.Context) -> Iterator[click.Context]:
    yield context
    if isinstance(group := context.command, click.Group):
        for name in group.list_commands(context):
            if (command := group.get_command(context, name)) and not command.hidden:
                yield from _with_those_below(click.Context(command, context, name))
