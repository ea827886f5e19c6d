from pathlib import Path
from typing import Any

import click

from stoker.cli.address import address_options

_THINK = ("true", "false", "low", "medium", "high")


class _Run(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A bare `--think` must not take the prompt that follows it for its value."""
        args = list(args)
        for index, word in enumerate(args[: args.index("--") if "--" in args else None]):
            if word == "--think" and "".join(args[index + 1 : index + 2]).lower() not in _THINK:
                args[index] = "--think=true"
        return super().parse_args(ctx, args)


@click.command(cls=_Run, short_help="Ask a model a question, or chat with it.")
@click.argument("words", nargs=-1, metavar="MODEL [PROMPT...]")
@click.option("--continue", "resume", is_flag=True, help="Resume the last chat; MODEL is optional.")
@click.option("--system", metavar="TEXT", help="The system message.")
@click.option(
    "--image",
    "images",
    multiple=True,
    type=click.Path(path_type=Path),
    help="An image for the first message; repeat for more.",
)
@click.option("--temperature", metavar="NUMBER", help="0 always takes the likeliest token.")
@click.option("--seed", metavar="N", help="Makes sampling repeatable.")
@click.option("--max-tokens", metavar="N", help="The longest reply; -1 for no limit.")
@click.option("--ctx-size", metavar="N", help="The context, in tokens.")
@click.option("--format", "reply_format", metavar="json|SCHEMA|text", help="Constrain the reply.")
@click.option(
    "--think",
    type=click.Choice(_THINK, case_sensitive=False),
    help="Whether, or how hard, the model thinks. Alone it means true.",
)
@click.option(
    "--hidethinking/--showthinking", "hide_thinking", default=None, help="Leave out thinking."
)
@click.option("--verbose/--quiet", default=None, help="Show token counts and speeds.")
@click.option("--no-history", is_flag=True, help="Record nothing of this chat.")
@click.option(
    "--stdin/--no-stdin",
    "wants_input",
    default=None,
    help="Wait for piped input however long it takes, or leave it unread.",
)
@address_options
def run(**options: Any) -> None:
    """Answer PROMPT and any piped input, or with neither, chat in the terminal.

    MODEL is a stored name, hf.co/ORG/REPO[:QUANT], a GGUF file or a safetensors folder.
    """
    from stoker.cli.chat.options import Options
    from stoker.cli.chat.start import start

    start(Options(**options))
