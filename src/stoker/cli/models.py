"""The commands that manage models. None of them needs a running server."""

from pathlib import Path

import click

from stoker.cli import terminal

_PATH = click.Path(path_type=Path, readable=False)


@click.command("pull")
@click.argument("model")
@click.option("--revision", metavar="REV", help="A branch, tag or commit in place of main.")
def pull(model: str, revision: str | None) -> None:
    """Download a model from Hugging Face.

    MODEL is hf.co/ORG/REPO[:QUANT], or the address of a repository or file. QUANT picks one of
    the repository's GGUF files (Q4_K_M by default), or the type to convert its safetensors to.
    """
    from stoker.cli.model_views import show_added
    from stoker.cli.progress import progress_display
    from stoker.pull import pull_model
    from stoker.settings import load_settings

    with progress_display() as on_progress:
        pulled = pull_model(model, load_settings(), on_progress, revision=revision)
    show_added("Pulled", pulled)


@click.command("import")
@click.argument("path", type=_PATH)
@click.argument("name")
@click.option(
    "-q",
    "--quantize",
    metavar="TYPE",
    help="The type to convert safetensors to (F16, Q8_0, Q4_0, Q4_K_M), or the GGUF to pick "
    "from a folder of several.",
)
@click.option("--mmproj", type=_PATH, help="The projector of a vision model.")
def import_(path: Path, name: str, quantize: str | None, mmproj: Path | None) -> None:
    """Add a model from your own files.

    PATH is a GGUF file, any shard of one, or a folder of GGUF files or safetensors. GGUF files
    are not copied where the file system can share them.
    """
    from stoker.cli.model_views import show_added
    from stoker.cli.progress import progress_display
    from stoker.pull import import_model
    from stoker.settings import load_settings

    with progress_display() as on_progress:
        imported = import_model(
            path, name, load_settings(), on_progress, quantization=quantize, projector=mmproj
        )
    show_added("Imported", imported)


@click.command("list")
@click.argument("prefix", default="")
@terminal.json_option
def list_(prefix: str, as_json: bool) -> None:
    """List the models, or those whose names start with PREFIX."""
    from stoker.cli.model_views import show_models
    from stoker.settings import load_settings
    from stoker.store import Store

    store = Store(load_settings().paths)
    show_models([m for m in store.models() if m.name.lower().startswith(prefix.lower())], as_json)
    for note in store.damage():
        terminal.show_note(note)


@click.command("show")
@click.argument("model")
@click.option("--template", is_flag=True, help="Print only the chat template.")
@terminal.json_option
def show(model: str, template: bool, as_json: bool) -> None:
    """Describe a model, given its name or its path."""
    from stoker.cli.model_views import show_model, show_template
    from stoker.gguf import model_facts
    from stoker.pull import find_local
    from stoker.settings import load_settings
    from stoker.store import Store

    settings = load_settings()
    found = find_local(model, settings)
    facts = model_facts(found.weights)
    if template and not as_json:
        show_template(found, facts)
    else:
        show_model(found, facts, Store(settings.paths).source(found), as_json)


@click.command("rm")
@click.argument("names", metavar="MODEL...", nargs=-1, required=True)
@click.pass_context
def remove(context: click.Context, names: tuple[str, ...]) -> None:
    """Remove models, and the files that no other model uses."""
    from stoker.errors import StokerError
    from stoker.settings import load_settings
    from stoker.store import Store

    store = Store(load_settings().paths)
    status = 0
    for name in names:
        try:
            notes = store.remove(name)
        except StokerError as error:
            terminal.show_error(str(error))
            status = max(status, error.exit_status)
            continue
        terminal.show(f"deleted '{name}'")
        for note in notes:
            terminal.show_note(note)
    context.exit(status)
