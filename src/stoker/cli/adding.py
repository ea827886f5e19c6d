"""The commands that create, pull, push and import models. None needs a running server."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stoker.cli.arguments import address_options, complete_model, locate_models
from stoker.cli.terminal import progress_display, show, show_note, show_status
from stoker.errors import InputError
from stoker.units import format_bytes

if TYPE_CHECKING:
    from stoker.client.management import RemoteModels
    from stoker.fetch.create import Creation
    from stoker.models.model import Model
    from stoker.settings import Settings

_PATH = click.Path(path_type=Path, readable=False)
_insecure_option = click.option("--insecure", is_flag=True, help="Reach the registry by HTTP.")


@click.command("create")
@click.argument("model")
@click.option("-f", "--file", type=_PATH, help="The Modelfile, or - for standard input.")
@click.option("-q", "--quantize", metavar="TYPE", help="The type to quantise to, such as Q4_K_M.")
@click.option("--draft-quantize", metavar="TYPE", help="The same for the DRAFT model.")
# Ollama needs it for some safetensors, which stoker converts with or without it.
@click.option("--experimental", is_flag=True, hidden=True, expose_value=False)
@address_options
def create(
    model: str,
    file: Path | None,
    quantize: str | None,
    draft_quantize: str | None,
    host: str | None,
    port: int | None,
) -> None:
    """Create a model from a Modelfile.

    Without -f it is ./Modelfile, and without that the model is the files in this folder.
    """
    from stoker.fetch.modelfile import read_creation
    from stoker.models.names import parse_name

    parse_name(model)
    settings, remote = locate_models(host, port, [model])
    creation, notes = read_creation(file, settings)
    creation = replace(creation, quantization=quantize, draft_quantization=draft_quantize)
    for note in notes:
        show_note(note)
    create_with_progress(model, creation, settings, remote)
    show_status("success")


@click.command("pull")
@click.argument("model")
@_insecure_option
@click.option("--revision", metavar="REV", help="A branch, tag or commit of Hugging Face's.")
@address_options
def pull(
    model: str, insecure: bool, revision: str | None, host: str | None, port: int | None
) -> None:
    """Download a model from a registry or from Hugging Face.

    MODEL is a name as Ollama takes it, hf.co/ORG/REPO[:QUANT], or the address of a repository or
    file there. QUANT picks one of the repository's GGUF files (Q4_K_M by default), or the type to
    convert its safetensors to.
    """
    from stoker.fetch.pull import pull_model

    settings, remote = locate_models(host, port, [model], pulls=True)
    if remote and revision:
        raise InputError("A server cannot be asked for a revision. Run this on its machine.")
    with progress_display() as on_progress:
        if remote:
            remote.pull(model, on_progress, insecure=insecure)
            pulled = None
        else:
            pulled = pull_model(model, settings, on_progress, revision=revision, insecure=insecure)
    show_status("success")
    if pulled:
        _show_added("Pulled", pulled)


@click.command("push")
@click.argument("model", shell_complete=complete_model)
@_insecure_option
@address_options
def push(model: str, insecure: bool, host: str | None, port: int | None) -> None:
    """Send a model to the registry that its name begins with."""
    from stoker.fetch.pull import push_model

    settings, remote = locate_models(host, port, [model])
    with progress_display() as on_progress:
        if remote:
            remote.push(model, on_progress, insecure=insecure)
        else:
            push_model(model, settings, on_progress, insecure=insecure)
    show_status("success")
    show(f"\nYou can find your model at:\n\n\t{model}")


@click.command("import")
@click.argument("path", type=_PATH)
@click.argument("name")
@click.option(
    "-q",
    "--quantize",
    metavar="TYPE",
    help="The type to convert safetensors to, such as Q4_K_M, or the GGUF to pick from a folder "
    "of several.",
)
@click.option("--mmproj", type=_PATH, help="The projector of a vision model.")
def import_(path: Path, name: str, quantize: str | None, mmproj: Path | None) -> None:
    """Add a model from your own files.

    PATH is a GGUF file, any shard of one, or a folder of GGUF files or safetensors. The store
    gets a copy of its own, so you may change or delete yours afterwards.
    """
    from stoker.fetch.importing import import_model
    from stoker.settings import load_settings

    with progress_display() as on_progress:
        imported = import_model(
            path, name, load_settings(), on_progress, quantization=quantize, projector=mmproj
        )
    _show_added("Imported", imported)


def create_with_progress(
    name: str, creation: Creation, settings: Settings, remote: RemoteModels | None
) -> None:
    """Creates the model on `remote`, or else in this user's store."""
    from stoker.fetch.create import create_model

    with progress_display() as on_progress:
        if remote:
            remote.create(name, creation, on_progress)
        else:
            create_model(name, creation, settings, on_progress)


def _show_added(verb: str, model: Model) -> None:
    show(f"{verb} {model.name} ({format_bytes(model.size)})")
