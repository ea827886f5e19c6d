"""The commands that use a model, on the running server or a private one: run, batch and launch.

Their work is in `cli.run`, `batch` and `cli.agents`, which load only when a command runs.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stoker.cli.arguments import address_options, complete_model, locate
from stoker.cli.terminal import progress_display, show_notes, show_status
from stoker.errors import StokerError

if TYPE_CHECKING:
    from stoker.connect import Connector

AGENT_NAMES = ("claude", "codex", "opencode", "qwen", "pi", "aider")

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
def run(host: str | None, port: int | None, require_gpu: bool, **options: Any) -> None:
    """Answer PROMPT and any piped input, or with neither, chat in the terminal.

    MODEL is a name or hf.co/ORG/REPO[:QUANT], pulled if it is missing, or a GGUF file or a
    safetensors folder. An empty PROMPT ("") only loads it.
    """
    from stoker.cli.run.start import RunArguments, start

    with _connector(host, port, require_gpu=require_gpu) as connector:
        start(RunArguments(**options), connector)


@click.command(short_help="Run a file of chat or embedding requests.")
@click.argument("model", shell_complete=complete_model)
@click.argument(
    "source", metavar="INPUT.jsonl", type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option(
    "-o",
    "--output",
    metavar="OUTPUT.jsonl",
    required=True,
    type=click.Path(path_type=Path),
    help="Where the results go. Answers that it has already are kept.",
)
@address_options
def batch(model: str, source: Path, output: Path, host: str | None, port: int | None) -> None:
    """Answer each line of INPUT.jsonl, in the formats of OpenAI's Batch API.

    Results are written as they come, in any order. The same command again does only what is
    missing or has failed. A request is one line such as this, or one for /v1/embeddings:

    \b
    {"custom_id": "1", "url": "/v1/chat/completions", "body": {"messages": [...]}}
    """
    import logging

    from stoker.batch import BatchRunner, open_batch
    from stoker.cli.engine import choose_engine
    from stoker.connect import anchored
    from stoker.models.names import plain_name

    # A private server logs its notes as warnings, and they are shown once already.
    logging.getLogger("stoker").setLevel(logging.ERROR)
    with _connector(host, port) as connector:
        settings = connector.settings
        model = anchored(model, settings)
        with open_batch(source, output, plain_name(model), settings.paths) as files:
            if files.jobs:
                found = connector.find_or_pull(model)
                engine = choose_engine(settings) if found.local else None
                client = connector.connect(found, engine=engine)
                with progress_display() as on_progress:
                    connector.runner.run(BatchRunner(client, files, on_progress, show_notes).run())
    earlier = f", {files.kept} kept from before" if files.kept else ""
    show_status(f"{output}: {files.answered} answered{earlier}, {files.failed} failed")
    if files.failed:
        raise StokerError(
            f"The first failure: {files.first_failure.rstrip('.')}. Each is in the output, under "
            "`error`. Correct the input and run the same command again; `stoker batch --help` "
            "shows a request."
        )


@click.command(short_help="Run a coding agent on a local model.")
@click.argument("agent", type=click.Choice(AGENT_NAMES, case_sensitive=False), metavar="AGENT")
@click.argument("arguments", nargs=-1, metavar="[-- ARGUMENTS...]")
@click.option(
    "--model",
    metavar="MODEL",
    shell_complete=complete_model,
    help="By default a model that calls tools: a loaded one, or else the newest.",
)
@click.option("--print", "only_prints", is_flag=True, help="Show the settings, and run nothing.")
@address_options
@click.pass_context
def launch(
    context: click.Context,
    agent: str,
    arguments: tuple[str, ...],
    model: str | None,
    only_prints: bool,
    host: str | None,
    port: int | None,
) -> None:
    """Run AGENT on MODEL: claude, codex, opencode, qwen, pi or aider.

    It uses the running server, or starts a private one until the agent ends. The agent's own
    configuration is not changed. ARGUMENTS go to the agent.
    """
    from stoker.cli.agents import print_settings, run_agent

    with _connector(host, port) as connector:
        if only_prints:
            print_settings(agent, arguments, model, connector)
        else:
            context.exit(run_agent(agent, arguments, model, connector))


@contextmanager
def _connector(
    host: str | None, port: int | None, *, require_gpu: bool = False
) -> Iterator[Connector]:
    """Yields a connector that reports to the terminal. Its private server ends with the block."""
    import asyncio

    from stoker.connect import Connector

    settings, remote = locate(host, port)
    if require_gpu:
        settings = replace(settings, requires_gpu=True)
    with asyncio.Runner() as runner:
        connector = Connector(
            settings, runner, show_notes, progress_display, server_pulls=bool(remote)
        )
        try:
            yield connector
        finally:
            runner.run(connector.aclose())
