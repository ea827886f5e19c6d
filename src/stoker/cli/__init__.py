"""The `stoker` command, with one module for each subject of commands. `_COMMANDS` maps them.

`stoker --help` imports all of those modules. To keep it instant, they import only click and each
other at the top, and each function imports what it needs when it runs. They share `arguments`
for what the user gives, and `terminal` for what is shown.
"""

import errno
import importlib
import os
from typing import Any

import click

from stoker import __version__
from stoker.cli.terminal import show_error
from stoker.engine.environment import KERNEL_LIBRARY
from stoker.errors import StokerError

# Each command's module and function, in the order of the help.
_COMMANDS = {
    "run": "using:run",
    "batch": "using:batch",
    "serve": "serve:serve",
    "launch": "using:launch",
    "ps": "running:ps",
    "stop": "running:stop",
    "create": "models:create",
    "pull": "models:pull",
    "push": "models:push",
    "import": "models:import_",
    "list": "models:list_",
    "show": "models:show_model",
    "cp": "models:copy",
    "rm": "models:remove",
    "verify": "models:verify",
    "config": "models:config",
    "key": "key:key",
    "plan": "plan:plan",
    "recommend": "plan:recommend",
    "doctor": "doctor:doctor",
    "cache": "cache:cache",
    "engine": "engine:engine",
    "bench": "bench:bench",
    "tune": "bench:tune",
    "service": "serve:service",
    "completion": "arguments:completion",
    "cluster": "serve:cluster",
}
_ALIASES = {"ls": "list", "start": "serve", "login": "signin", "logout": "signout"}
_INTERRUPTED = 130


class _Stoker(click.Group):
    """Imports a command when it is asked for, and shows expected errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_COMMANDS, *self.commands]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        cmd_name = _ALIASES.get(cmd_name, cmd_name)
        if cmd_name not in _COMMANDS:
            return self.commands.get(cmd_name)
        module, _, name = _COMMANDS[cmd_name].partition(":")
        command: click.Command = getattr(importlib.import_module(f"stoker.cli.{module}"), name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        os.environ.pop(KERNEL_LIBRARY, None)  # An engine that any command starts bare is stock.
        try:
            return super().invoke(ctx)
        except StokerError as error:
            show_error(". ".join([str(error), *getattr(error, "__notes__", ())]))
            ctx.exit(error.exit_status)
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise
            show_error(_describe(error))
            ctx.exit(1)
        except KeyboardInterrupt:
            ctx.exit(_INTERRUPTED)


@click.group("stoker", cls=_Stoker, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, "-v", "--version", message="stoker version is %(version)s")
def main() -> None:
    """Run language models on your own machine, on llama.cpp."""


@main.command("help")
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


def _refuse_account_command(verb: str) -> None:
    """Adds a hidden command for one of Ollama's verbs, which explains why stoker lacks it."""

    @main.command(verb, hidden=True, context_settings={"ignore_unknown_options": True})
    @click.argument("words", nargs=-1)
    def refuse(words: tuple[str, ...]) -> None:
        """Ollama has this command, and stoker does not."""
        raise StokerError(
            f"stoker does not offer `{verb}`: it has no cloud account. "
            "Models are pulled and run without one."
        )


_refuse_account_command("signin")
_refuse_account_command("signout")


def _describe(error: OSError) -> str:
    cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            f"{cause}. Free some space. If stoker's own disk is full, STOKER_HOME can name another."
        )
    return f"{cause}. Check the path and its permissions." if error.filename else f"{cause}."
