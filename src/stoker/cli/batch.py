"""`stoker batch`, which runs a file of requests."""

from pathlib import Path

import click

from stoker.cli.arguments import address_options, complete_model, locate
from stoker.cli.terminal import progress_display, show_note, show_status
from stoker.errors import StokerError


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
    import asyncio
    import logging
    from contextlib import closing

    from stoker.batch.files import open_batch
    from stoker.batch.runner import BatchRunner
    from stoker.cli.engine import choose_engine
    from stoker.client.names import anchored, canonical
    from stoker.connect import Connector
    from stoker.models.store import Store

    settings, remote = locate(host, port)
    model = anchored(model, Store(settings.paths))
    # A private server logs its notes as warnings, and they are shown once already.
    logging.getLogger("stoker").setLevel(logging.ERROR)
    with (
        open_batch(source, output, canonical(model), settings.paths) as files,
        asyncio.Runner() as runner,
        closing(Connector(settings, runner, show_note, progress_display)) as connector,
    ):
        if files.jobs:
            found = connector.find_or_pull(model, server_pulls=remote is not None)
            engine = choose_engine(settings) if found.local else None
            client = connector.connect(found, engine=engine)
            if settings.no_history:
                client.client.forbid_saving()
            with progress_display() as on_progress:
                runner.run(BatchRunner(client, files, on_progress, show_note).run())
    earlier = f", {files.kept} kept from before" if files.kept else ""
    show_status(f"{output}: {files.answered} answered{earlier}, {files.failed} failed")
    if files.failed:
        raise StokerError(
            f"The first failure: {files.first_failure.rstrip('.')}. Each is in the output, under "
            "`error`. Correct the input and run the same command again; `stoker batch --help` "
            "shows a request."
        )
