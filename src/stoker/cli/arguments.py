"""What the commands' arguments share: the settings, the server that they address, and completion.

A command acts on this user's store, unless --host, --port or a variable names another server.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import click
from click.shell_completion import CompletionItem, get_completion_class

from stoker.cli.terminal import inform
from stoker.errors import InputError, StokerError

if TYPE_CHECKING:
    from stoker.client.endpoint import Target
    from stoker.client.management import RemoteModels
    from stoker.settings import Settings

Command = TypeVar("Command", bound=Callable[..., None])

_host = click.option("--host", help="Where to look for a running stoker server.")
_port = click.option("--port", type=click.IntRange(0, 65535), metavar="PORT", help="Its port.")

_VARIABLE = "_STOKER_COMPLETE"


def address_options(command: Command) -> Command:
    return _host(_port(command))


def read_settings() -> Settings:
    """Loads the settings. `stoker --help` does not import them, so commands call this."""
    from stoker.settings import load_settings

    return load_settings()


def locate(host: str | None, port: int | None) -> tuple[Settings, RemoteModels | None]:
    """Returns the settings, and the named server unless it is that of this user's store."""
    settings, target = _target(host, port)
    return settings, _remote(settings, target)


def locate_models(
    host: str | None, port: int | None, at_stake: Sequence[str] = (), *, pulls: bool = False
) -> tuple[Settings, RemoteModels | None]:
    """Works as `locate`, for a command that deletes, replaces or publishes the names `at_stake`.

    Where the target is unknown, the store stands in only if it has none of those models.
    With `pulls`, a model that came from a pull is not at stake, since it is only updated.
    """
    settings, target = _target(host, port)
    if target == "unknown":
        from stoker.models.store import Store

        store = Store(settings.paths)
        cause = (
            f"No server answers at {settings.address.url}, which STOKER_HOST or OLLAMA_HOST names"
        )
        for name in at_stake:
            if store.has(name) and not (pulls and store.is_safe_to_pull(name)):
                raise StokerError(
                    f"{cause}, and '{name}' on this machine may not be the model that you mean. "
                    "Start the server or its tunnel, or unset the variable to act on this machine."
                )
        inform(f"{cause}, so this machine's models are used.")
    return settings, _remote(settings, target)


def complete_model(
    context: click.Context, parameter: click.Parameter, begun: str
) -> list[CompletionItem]:
    """Offers the stored models, or else files, since most commands take either."""
    from stoker.models.store import Store

    try:
        names = [model.name for model in Store(read_settings().paths).models()]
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


def _target(host: str | None, port: int | None) -> tuple[Settings, Target]:
    """Returns the settings with --host and --port applied, and where their address leads."""
    from stoker.client.endpoint import target_of
    from stoker.settings import parse_address

    settings = read_settings()
    address = settings.address
    if host is None and port is None:
        return settings, target_of(address, settings.paths)
    if host is not None:
        try:
            given = parse_address(host)
        except ValueError:
            raise InputError(f"--host is {host!r}. Set it to [scheme://]host[:port].") from None
        is_host_alone = given.host == host.lower().strip("[]")
        address = replace(address, host=given.host) if is_host_alone else given
    if port is not None:
        address = replace(address, port=port)
    return replace(settings, address=address), "server"


def _remote(settings: Settings, target: Target) -> RemoteModels | None:
    if target != "server":
        return None
    from stoker.client.management import RemoteModels

    return RemoteModels(settings)
