"""`stoker run`: its options here, and the rest in modules that load only when it runs.

`start` chooses what to do, `session` holds the chat and its connection, and `display` shows a
reply. `repl` and `commands` are the chat in a terminal, `inputs` reads what the user types, and
`history` keeps chats on disk.
"""

from pathlib import Path
from typing import Any

import click

from stoker.cli.arguments import address_options, complete_model

_THINK = ("true", "false", "low", "medium", "high", "max")
_SWITCH_VALUES = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


class _Run(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        pairs = zip(args[:end], [*args[1:], ""], strict=False)
        respelled = [new for word, following in pairs for new in self._respell(word, following)]
        return super().parse_args(ctx, [*respelled, *args[end:]])

    def _respell(self, word: str, following: str) -> list[str]:
        """Translates Ollama's `--switch=false`, and its bare `--think` before another word."""
        if word == "--think=" or (word == "--think" and following.lower() not in _THINK):
            return ["--think=true"]
        name, _, value = word.partition("=")
        if (is_on := _SWITCH_VALUES.get(value.lower())) is not None:
            for option in self.params:
                if isinstance(option, click.Option) and option.is_flag and name in option.opts:
                    return [name] if is_on else option.secondary_opts
        return [word]


@click.command(cls=_Run, short_help="Ask a model a question, or chat with it.")
@click.argument("words", nargs=-1, metavar="MODEL [PROMPT...]", shell_complete=complete_model)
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
@click.option(
    "--format",
    "reply_format",
    metavar="json|SCHEMA|FILE|text",
    help="Constrain the reply to JSON, or to a JSON schema given here or in a file.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the reply and its counts as JSON.")
@click.option(
    "--think",
    type=click.Choice(_THINK, case_sensitive=False),
    help="Whether, or how hard, the model thinks. Alone it means true.",
)
@click.option(
    "--hidethinking/--showthinking", "hide_thinking", default=None, help="Leave out thinking."
)
@click.option("--verbose/--quiet", default=None, help="Show token counts and speeds.")
@click.option(
    "--nowordwrap/--wordwrap",
    "no_word_wrap",
    default=None,
    help="Do not break lines between words in a terminal.",
)
@click.option("--keepalive", "keep_alive", metavar="DURATION", help="How long it stays loaded: 5m.")
@click.option(
    "--truncate/--no-truncate",
    default=None,
    help="Cut a message that is too long for the context, or keep even a chat's oldest turns.",
)
@click.option(
    "--dimensions", type=click.IntRange(0), metavar="N", help="Shorten an embedding to N numbers."
)
@click.option("--insecure", is_flag=True, help="Pull a missing model without requiring TLS.")
@click.option("--require-gpu", is_flag=True, help="Refuse a model that would run on the CPU.")
@click.option("--show-prompt", is_flag=True, help="Print the exact prompt, and generate nothing.")
@click.option("--no-history", is_flag=True, help="Record nothing of this chat.")
@click.option(
    "--stdin/--no-stdin",
    "reads_input",
    default=True,
    help="Read piped input to its end (the default), or leave it unread.",
)
@address_options
def run(**options: Any) -> None:
    """Answer PROMPT and any piped input, or with neither, chat in the terminal.

    MODEL is a name or hf.co/ORG/REPO[:QUANT], pulled if it is missing, or a GGUF file or a
    safetensors folder. An empty PROMPT ("") only loads it.
    """
    from stoker.cli.run.start import RunArguments, start

    start(RunArguments(**options))
