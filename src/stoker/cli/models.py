"""The commands that manage models: in this user's store, or on the server that is named.

None needs a running server. Their output follows Ollama's layout.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stoker.cli.arguments import address_options, complete_model, locate_models, read_settings
from stoker.cli.terminal import (
    ID_LENGTH,
    aligned,
    decimal_size,
    inform,
    json_option,
    printable,
    progress_display,
    relative_time,
    show,
    show_error,
    show_json,
    show_notes,
    show_status,
    show_table,
)
from stoker.errors import InputError, StokerError
from stoker.notes import Note
from stoker.units import format_bytes

if TYPE_CHECKING:
    from stoker.client.management import RemoteModels
    from stoker.describe import Shown
    from stoker.fetch.create import Creation
    from stoker.models.manifests import Provenance
    from stoker.models.model import Model
    from stoker.settings import Settings

_PLACES = {
    "ollama": "Ollama's store, used in place",
    "hf-cache": "Hugging Face's cache, used in place",
    "file": "a file, used in place",
}
_EXCERPT_LINES = 2
_EXCERPT_WIDTH = 100
_SAMPLED_ITEMS = 3

_PATH = click.Path(path_type=Path, readable=False)
_insecure_option = click.option("--insecure", is_flag=True, help="Reach the registry by HTTP.")


@click.command()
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
    show_notes(*notes)
    create_with_progress(model, creation, settings, remote)
    show_status("success")


@click.command()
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
        show(f"Pulled {pulled.name} ({format_bytes(pulled.size)})")


@click.command()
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

    with progress_display() as on_progress:
        imported = import_model(
            path, name, read_settings(), on_progress, quantization=quantize, projector=mmproj
        )
    show(f"Imported {imported.name} ({format_bytes(imported.size)})")


@click.command("list")
@click.argument("prefix", default="")
@address_options
@json_option
def list_(prefix: str, host: str | None, port: int | None, as_json: bool) -> None:
    """List the models, or those whose names start with PREFIX."""
    show_models(*locate_models(host, port), prefix, as_json=as_json)


@click.command("show")
@click.argument("model", shell_complete=complete_model)
@click.option("--license", is_flag=True, help="Print only the licence.")
@click.option("--modelfile", is_flag=True, help="Print only a Modelfile that makes this model.")
@click.option("--parameters", is_flag=True, help="Print only the parameters.")
@click.option("--system", is_flag=True, help="Print only the system prompt.")
@click.option("--template", is_flag=True, help="Print only the template that is in use.")
@click.option("-v", "--verbose", is_flag=True, help="Add the GGUF's keys and tensors.")
@address_options
@json_option
def show_model(
    model: str, verbose: bool, host: str | None, port: int | None, as_json: bool, **parts: bool
) -> None:
    """Describe a model, given its name or its path."""
    from stoker.describe import shown
    from stoker.fetch.pull import find_local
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
    if as_json:
        show_json(_details(found, source) if found else description)
    elif chosen:
        _show_part(description, chosen[0])
    else:
        show_info(description, verbose)
        if found:
            _show_files(found, source)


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
    show(f"copied '{source}' to '{destination}'")


@click.command()
@click.argument("model", required=False, shell_complete=complete_model)
@click.pass_context
def verify(context: click.Context, model: str | None) -> None:
    """Check a model's files, or every model's, against their digests.

    Exits with 1 if one is damaged. A stored model that is damaged is refused from then on, until
    a pull or an import replaces the file.
    """
    from stoker.models import verification
    from stoker.models.store import Store

    with progress_display() as on_progress:
        verdicts = list(verification.verify(Store(read_settings().paths), model, on_progress))
    show_table(("NAME", "STATUS"), ((verdict.name, verdict.state) for verdict in verdicts))
    for verdict in verdicts:
        if verdict.state == "damaged":
            show_error(verdict.detail)
        elif verdict.detail:
            inform(verdict.detail)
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
            show_error(str(error))
            status = max(status, error.exit_status)
            continue
        show(f"deleted '{name}'")
        show_notes(*notes)
    context.exit(status)


class _ConfigCommand(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from stoker.launch.preset.keys import MODEL_KEYS

        with formatter.section("Keys"):
            formatter.write_dl([(name, key.type.expected) for name, key in MODEL_KEYS.items()])


@click.command(cls=_ConfigCommand)
@click.argument("model", shell_complete=complete_model)
@click.argument("assignments", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--unset", metavar="KEY", multiple=True, help="Remove a key.")
@click.option("--preset", metavar="FILE", help="Take the keys of a preset file.")
@click.option("--reset", is_flag=True, help="Remove every key first.")
@json_option
def config(
    model: str,
    assignments: tuple[str, ...],
    unset: tuple[str, ...],
    preset: str | None,
    reset: bool,
    as_json: bool,
) -> None:
    """Show or change a stored model's own settings.

    They apply whenever the model is loaded, beneath flags and --preset. `stoker plan MODEL`
    shows their effect. The output is a preset file.
    """
    from stoker.fetch.pull import find_local
    from stoker.fetch.settings import change_settings
    from stoker.launch.preset.file import format_preset

    settings = read_settings()
    found = find_local(model, settings)
    notes: list[Note] = []
    if assignments or unset or preset is not None or reset:
        found, notes = change_settings(
            found, settings, assignments=assignments, unset=unset, preset_path=preset, reset=reset
        )
    show_notes(*notes)
    if as_json:
        show_json({"model": found.name, "settings": found.settings, "notes": notes})
    elif found.settings:
        show(format_preset(found.settings))
    else:
        show_status(f"{found.name} has no settings of its own: everything is automatic.")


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


def show_models(
    settings: Settings, remote: RemoteModels | None, prefix: str, *, as_json: bool = False
) -> None:
    """Lists the models of `remote`, or else of this user's store, that start with `prefix`."""
    import msgspec

    from stoker.models.store import Store

    prefix = prefix.lower()
    if remote:
        listed = [m for m in remote.listed() if m.name.lower().startswith(prefix)]
        entries = (msgspec.to_builtins(m) | {"id": m.digest} for m in listed)
        rows = [_row(m.name, m.digest, m.size, m.modified_at.timestamp()) for m in listed]
        _show_listing(entries, rows, as_json)
        return
    store = Store(settings.paths)
    stored = [m for m in store.models() if m.name.lower().startswith(prefix)]
    rows = [_row(m.name, m.id, m.size, m.modified_at) for m in stored]
    _show_listing(map(_summary, stored), rows, as_json)
    show_notes(*store.damage())


def _show_listing(entries: Iterable[object], rows: Sequence[Sequence[str]], as_json: bool) -> None:
    if as_json:
        show_json({"models": list(entries)})
        return
    show_table(("NAME", "ID", "SIZE", "MODIFIED"), rows)
    if not rows:
        show_status(
            "None found. `stoker recommend` shows models that fit this machine. Add one with "
            "`stoker pull MODEL` or `stoker import PATH NAME`."
        )


def parameter_rows(shown: Shown) -> list[tuple[str, str]]:
    """Returns the names and values of a model's parameters, which /api/show gives a line each."""
    rows = (line.partition(" ") for line in shown.parameters.split("\n") if line)
    return [(name, value.lstrip()) for name, _, value in rows]


def show_info(shown: Shown, verbose: bool = False) -> None:
    info = shown.model_info or {}
    architecture = info.get("general.architecture", shown.details.family)
    about = {
        "architecture": architecture,
        "parameters": shown.details.parameter_size,
        "context length": info.get(f"{architecture}.context_length"),
        "embedding length": info.get(f"{architecture}.embedding_length"),
        "quantization": shown.details.quantization_level,
        "requires": shown.requires,
    }
    _section("Model", _known(about))
    _section("Capabilities", ((name,) for name in shown.capabilities))
    _section("Projector", _known(_projector(shown.projector_info or {})))
    _section("Parameters", parameter_rows(shown))
    if verbose:
        _section("Metadata", ((key, _sample(value)) for key, value in sorted(info.items())))
        shapes = ((t.name, t.type, f"[{' '.join(map(str, t.shape))}]") for t in shown.tensors)
        _section("Tensors", shapes)
    _section("System", _excerpt(shown.system))
    _section("License", _excerpt(shown.license))


def _show_part(shown: Shown, part: str) -> None:
    """Prints one text field of `shown`, byte for byte unless to a terminal."""
    text: str = getattr(shown, part)
    if sys.stdout.isatty():
        show(text.removesuffix("\n"))
    else:
        ending = "" if part in ("system", "template") else "\n"
        click.echo((text + ending).encode(errors="replace"), nl=False)


def _show_files(model: Model, source: Provenance | None) -> None:
    """Prints the sections that Ollama lacks: the model's settings and files."""
    _section("Settings", model.settings.items())
    about = {
        "source": source.location if source else _PLACES.get(model.origin),
        "revision": source.revision if source else None,
    }
    files = (
        *(("weights", path) for path in model.weights),
        *_known({"projector": model.projector, "draft": model.draft}),
        *(("adapter", path) for path in model.adapters),
    )
    _section("Files", (*_known(about), *files))


def _details(model: Model, source: Provenance | None) -> dict[str, object]:
    import msgspec

    from stoker.gguf.model import model_facts

    # msgspec writes null for a header's infinite or undefined number, which JSON lacks.
    facts = msgspec.json.decode(msgspec.json.encode(model_facts(model.weights)))
    location, revision = (source.location, source.revision) if source else (None, None)
    own = {"instructions": model.instructions, "settings": model.settings}
    return {**_summary(model), **facts, **own, "source": location, "revision": revision}


def _summary(model: Model) -> dict[str, object]:
    from datetime import UTC, datetime

    return {
        "name": model.name,
        "id": model.id,
        "size": model.size,
        "modified_at": datetime.fromtimestamp(model.modified_at, UTC).isoformat(timespec="seconds"),
        "origin": model.origin,
        "weights": model.weights,
        "projector": model.projector,
    }


def _row(name: str, digest: str, size: int, modified_at: float) -> tuple[str, ...]:
    when = relative_time(modified_at)
    return name, digest[:ID_LENGTH], decimal_size(size), when


def _section(title: str, rows: Iterable[Sequence[object]]) -> None:
    cells = [[" ".join(printable(str(cell)).splitlines()) for cell in row] for row in rows]
    if cells:
        click.echo(f"  {title}\n" + "".join(f"    {line}\n" for line in aligned(cells)))


def _known(values: Mapping[str, object]) -> list[tuple[str, object]]:
    return [(label, value) for label, value in values.items() if value]


def _projector(info: Mapping[str, Any]) -> dict[str, object]:
    from stoker.models.layers import parameter_size

    architecture, count = info.get("general.architecture"), info.get("general.parameter_count")

    def either_medium(key: str) -> object:
        return info.get(f"{architecture}.vision.{key}") or info.get(f"{architecture}.audio.{key}")

    return {
        "architecture": architecture,
        "parameters": parameter_size(count) if isinstance(count, int) else None,
        "embedding length": either_medium("embedding_length"),
        "dimensions": either_medium("projection_dim"),
    }


def _sample(value: object) -> str:
    if not isinstance(value, list):
        return str(value).lower() if isinstance(value, bool) else str(value)
    left_out = len(value) - _SAMPLED_ITEMS
    ending = f" ...+{left_out} more" if left_out > 0 else ""
    return f"[{' '.join(map(_sample, value[:_SAMPLED_ITEMS]))}{ending}]"


def _excerpt(text: str) -> Iterator[tuple[str]]:
    import textwrap

    lines = [line for line in map(str.strip, text.split("\n")) if line]
    for line in lines[:_EXCERPT_LINES]:
        for piece in textwrap.wrap(line, _EXCERPT_WIDTH, subsequent_indent="  "):
            yield (piece,)
    if len(lines) > _EXCERPT_LINES:
        yield ("...",)
