"""The commands that look at, copy, verify and remove models. None needs a running server."""

import click

from stoker.cli import terminal
from stoker.cli.address import address_options
from stoker.cli.completion import complete_model
from stoker.cli.progress import progress_display
from stoker.cli.remote import locate_models
from stoker.errors import InputError, StokerError


@click.command("list")
@click.argument("prefix", default="")
@address_options
@terminal.json_option
def list_(prefix: str, host: str | None, port: int | None, as_json: bool) -> None:
    """List the models, or those whose names start with PREFIX."""
    from stoker.cli.model_views import show_models, show_remote_models
    from stoker.models.store import Store

    def is_wanted(name: str) -> bool:
        return name.lower().startswith(prefix.lower())

    settings, remote = locate_models(host, port)
    if remote:
        show_remote_models([m for m in remote.listed() if is_wanted(m.name)], as_json)
        return
    store = Store(settings.paths)
    show_models([m for m in store.models() if is_wanted(m.name)], as_json)
    for note in store.damage():
        terminal.show_note(note)


@click.command("show")
@click.argument("model", shell_complete=complete_model)
@click.option("--license", is_flag=True, help="Print only the licence.")
@click.option("--modelfile", is_flag=True, help="Print only a Modelfile that makes this model.")
@click.option("--parameters", is_flag=True, help="Print only the parameters.")
@click.option("--system", is_flag=True, help="Print only the system prompt.")
@click.option("--template", is_flag=True, help="Print only the template that is in use.")
@click.option("-v", "--verbose", is_flag=True, help="Add the GGUF's keys and tensors.")
@address_options
@terminal.json_option
def show(
    model: str, verbose: bool, host: str | None, port: int | None, as_json: bool, **parts: bool
) -> None:
    """Describe a model, given its name or its path."""
    from stoker.cli import model_views
    from stoker.describe import shown
    from stoker.fetch.pull import find_local
    from stoker.gguf.model import model_facts
    from stoker.models.store import Store

    chosen = [part for part, is_chosen in parts.items() if is_chosen]
    if len(chosen) > 1:
        raise InputError(f"Give only one of {' and '.join(f'--{part}' for part in chosen)}.")
    settings, remote = locate_models(host, port)
    if remote:
        found, source, description = None, None, remote.shown(model, verbose)
    else:
        found = find_local(model, settings)
        source = Store(settings.paths).source(found)
        description = shown(found, settings.go_template, verbose=verbose)
    if as_json and found:
        model_views.show_as_json(found, model_facts(found.weights), source)
    elif as_json:
        terminal.show_json(description)
    elif chosen:
        model_views.show_part(description, chosen[0])
    else:
        model_views.show_info(description, verbose)
        if found:
            model_views.show_whereabouts(found, source)


@click.command("cp")
@click.argument("source", shell_complete=complete_model)
@click.argument("destination")
@address_options
def copy(source: str, destination: str, host: str | None, port: int | None) -> None:
    """Give a model a second name.

    Files that are Ollama's or Hugging Face's are copied into the store. To do only that, give the
    same name twice.
    """
    from stoker.models.store import Store

    settings, remote = locate_models(host, port, [destination])
    if remote:
        remote.copy(source, destination)
    else:
        with progress_display() as on_progress:
            Store(settings.paths).copy(source, destination, on_progress)
    terminal.show(f"copied '{source}' to '{destination}'")


@click.command()
@click.argument("model", required=False, shell_complete=complete_model)
@click.pass_context
def verify(context: click.Context, model: str | None) -> None:
    """Check a model's files, or every model's, against their digests.

    Exits with 1 if one is damaged. A stored model that is damaged is refused from then on, until
    a pull or an import replaces the file.
    """
    from stoker.cli.model_views import show_verdicts
    from stoker.models import verification
    from stoker.models.store import Store
    from stoker.settings import load_settings

    with progress_display() as on_progress:
        verdicts = list(verification.verify(Store(load_settings().paths), model, on_progress))
    show_verdicts(verdicts)
    context.exit(int(any(verdict.state == "damaged" for verdict in verdicts)))


@click.command("rm")
@click.argument("names", metavar="MODEL...", nargs=-1, required=True, shell_complete=complete_model)
@address_options
@click.pass_context
def remove(
    context: click.Context, names: tuple[str, ...], host: str | None, port: int | None
) -> None:
    """Remove models, their saved conversations, and the files that no other model uses."""
    from stoker.cli.running import stop_if_loaded
    from stoker.kvcache.snapshots import remove_model

    settings, remote = locate_models(host, port, names)
    status = 0
    for name in names:
        try:
            notes = []
            if remote:
                remote.remove(name)
            else:
                stop_if_loaded(settings, name)
                notes = remove_model(settings.paths, name)
        except StokerError as error:
            terminal.show_error(str(error))
            status = max(status, error.exit_status)
            continue
        terminal.show(f"deleted '{name}'")
        for note in notes:
            terminal.show_note(note)
    context.exit(status)
