"""Completion in a shell, of commands, flags and the names of models."""

import click
from click.shell_completion import CompletionItem, get_completion_class

from stoker.errors import StokerError

_VARIABLE = "_STOKER_COMPLETE"


def complete_model(
    context: click.Context, parameter: click.Parameter, begun: str
) -> list[CompletionItem]:
    """Stored models, or else files: most commands take either."""
    from stoker.models.store import Store
    from stoker.settings import load_settings

    try:
        names = [model.name for model in Store(load_settings().paths).models()]
    except (StokerError, OSError):
        names = []
    # bash ends a word at a colon.
    short = (name if ":" in begun else name.removesuffix(":latest") for name in names)
    found = [CompletionItem(name) for name in short if name.startswith(begun)]
    return found or complete_file(context, parameter, begun)


def complete_file(
    context: click.Context, parameter: click.Parameter, begun: str
) -> list[CompletionItem]:
    return [CompletionItem(begun, type="file")]


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that makes Tab complete in a shell.

    \b
    bash:  eval "$(stoker completion bash)"    in ~/.bashrc
    zsh:   eval "$(stoker completion zsh)"     in ~/.zshrc, after compinit
    fish:  stoker completion fish | source     in ~/.config/fish/config.fish
    """
    if script := get_completion_class(shell):
        click.echo(script(context.find_root().command, {}, "stoker", _VARIABLE).source())
