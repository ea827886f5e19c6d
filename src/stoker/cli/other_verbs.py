"""`help`, and those of Ollama's verbs that stoker does not offer."""

import click

from stoker.errors import StokerError

_NO_ACCOUNT = "it has no cloud account. Models are pulled and run without one."


@click.command("help")
@click.argument("words", metavar="[COMMAND]...", nargs=-1)
@click.pass_context
def help_(context: click.Context, words: tuple[str, ...]) -> None:
    """Show the help of any command."""
    context = context.find_root()
    for word in words:
        group = context.command
        command = group.get_command(context, word) if isinstance(group, click.Group) else None
        if command is None:
            raise click.UsageError(f"No such command {word!r}.", context)
        context = click.Context(command, context, word)
    click.echo(context.get_help())


def _not_offered(verb: str, reason: str) -> click.Command:
    @click.command(verb, hidden=True, context_settings={"ignore_unknown_options": True})
    @click.argument("words", nargs=-1)
    def refuse(words: tuple[str, ...]) -> None:
        """Ollama has this command, and stoker does not."""
        raise StokerError(f"stoker does not offer `{verb}`: {reason}")

    return refuse


signin = _not_offered("signin", _NO_ACCOUNT)
signout = _not_offered("signout", _NO_ACCOUNT)
launch = _not_offered(
    "launch",
    "it does not set up other programs. Run `stoker serve`, and give the program its address as "
    "that of an Ollama, OpenAI or Anthropic server.",
)
