import errno
import importlib
import os
from typing import Any

import click

from stoker import __version__
from stoker.cli.terminal import show_error
from stoker.engine.environment import KERNEL_LIBRARY
from stoker.errors import StokerError

_COMMANDS = {
    "run": "run:run",
    "serve": "serve:serve",
    "ps": "running:ps",
    "stop": "running:stop",
    "create": "adding:create",
    "pull": "adding:pull",
    "push": "adding:push",
    "import": "adding:import_",
    "list": "models:list_",
    "show": "models:show",
    "cp": "models:copy",
    "rm": "models:remove",
    "verify": "models:verify",
    "config": "config:config",
    "key": "keys:key",
    "plan": "plan:plan",
    "doctor": "doctor:doctor",
    "cache": "cache:cache",
    "engine": "engine_commands:engine",
    "bench": "bench:bench",
    "tune": "tune:tune",
    "service": "service:service",
    "completion": "completion:completion",
    "cluster": "cluster:cluster",
    "help": "other_verbs:help_",
    "signin": "other_verbs:signin",
    "signout": "other_verbs:signout",
    "launch": "other_verbs:launch",
}
_ALIASES = {"ls": "list", "start": "serve", "login": "signin", "logout": "signout"}
_INTERRUPTED = 130


class _Stoker(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        target = _COMMANDS.get(_ALIASES.get(cmd_name, cmd_name))
        if target is None:
            return None
        module, _, name = target.partition(":")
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


def _describe(error: OSError) -> str:
    cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            f"{cause}. Free some space. If stoker's own disk is full, STOKER_HOME can name another."
        )
    return f"{cause}. Check the path and its permissions." if error.filename else f"{cause}."


@click.group("stoker", cls=_Stoker, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, "-v", "--version", message="stoker version is %(version)s")
def main() -> None:
    """Run language models on your own machine, on llama.cpp."""
