"""How models look in a terminal, in Ollama's layout, and in JSON."""

import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import click
import msgspec

from stoker.cli.terminal import (
    printable,
    show,
    show_error,
    show_json,
    show_note,
    show_status,
    show_table,
)
from stoker.cli.units import decimal_size, relative_time
from stoker.describe import Listed, Shown
from stoker.gguf.header import ModelFacts
from stoker.models.layers import parameter_size
from stoker.models.manifests import Source
from stoker.models.model import Model
from stoker.models.verification import Verdict
from stoker.notes import Note
from stoker.units import format_bytes

ID_LENGTH = 12
_LISTING_HEADER = ("NAME", "ID", "SIZE", "MODIFIED")
_PLACES = {
    "ollama": "Ollama's store, used in place",
    "hf-cache": "Hugging Face's cache, used in place",
    "file": "a file, used in place",
}
_EXCERPT_LINES = 2
_EXCERPT_WIDTH = 100
_SAMPLED_ITEMS = 3

_Row = Sequence[object]


def show_added(verb: str, model: Model) -> None:
    show(f"{verb} {model.name} ({format_bytes(model.size)})")


def show_models(models: Sequence[Model], as_json: bool) -> None:
    if as_json:
        show_json({"models": [_summary(model) for model in models]})
        return
    show_table(_LISTING_HEADER, (_entry(m.name, m.id, m.size, m.modified_at) for m in models))
    if not models:
        show_status("None found. Add one with `stoker pull MODEL` or `stoker import PATH NAME`.")


def show_verdicts(verdicts: Sequence[Verdict]) -> None:
    show_table(("NAME", "STATUS"), ((verdict.name, verdict.state) for verdict in verdicts))
    for verdict in verdicts:
        if verdict.state == "damaged":
            show_error(verdict.detail)
        elif verdict.detail:
            show_note(Note("verify", verdict.detail))


def show_remote_models(models: Sequence[Listed], as_json: bool) -> None:
    if as_json:
        show_json({"models": [msgspec.to_builtins(m) | {"id": m.digest} for m in models]})
    else:
        rows = (_entry(m.name, m.digest, m.size, m.modified_at.timestamp()) for m in models)
        show_table(_LISTING_HEADER, rows)


def show_part(shown: Shown, part: str) -> None:
    """`license`, `modelfile`, `parameters`, `system` or `template`; exact, unless in a terminal."""
    text: str = getattr(shown, part)
    if sys.stdout.isatty():
        show(text.removesuffix("\n"))
    else:
        ending = "" if part in ("system", "template") else "\n"
        click.echo((text + ending).encode(errors="replace"), nl=False)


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
    _section("Parameters", (line.split(None, 1) for line in shown.parameters.split("\n") if line))
    if verbose:
        _section("Metadata", ((key, _sample(value)) for key, value in sorted(info.items())))
        shapes = ((t.name, t.type, f"[{' '.join(map(str, t.shape))}]") for t in shown.tensors)
        _section("Tensors", shapes)
    _section("System", _excerpt(shown.system))
    _section("License", _excerpt(shown.license))


def show_whereabouts(model: Model, source: Source | None) -> None:
    """The sections that Ollama does not have."""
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


def show_as_json(model: Model, facts: ModelFacts, source: Source | None) -> None:
    # msgspec writes null for a header's infinite or undefined number, which JSON lacks.
    described = msgspec.json.decode(msgspec.json.encode(facts))
    location, revision = (source.location, source.revision) if source else (None, None)
    own = {"instructions": model.instructions, "settings": model.settings}
    show_json({**_summary(model), **described, **own, "source": location, "revision": revision})


def _summary(model: Model) -> dict[str, object]:
    return {
        "name": model.name,
        "id": model.id,
        "size": model.size,
        "modified_at": datetime.fromtimestamp(model.modified_at, UTC).isoformat(timespec="seconds"),
        "origin": model.origin,
        "weights": model.weights,
        "projector": model.projector,
    }


def _entry(name: str, digest: str, size: int, modified_at: float) -> tuple[str, ...]:
    return name, digest[:ID_LENGTH], decimal_size(size), relative_time(modified_at)


def _section(title: str, rows: Iterable[_Row]) -> None:
    lines = [[" ".join(printable(str(cell)).splitlines()) for cell in row] for row in rows]
    if lines:
        widths = [max(map(len, column)) for column in zip(*lines, strict=False)]
        cells = ("    ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        click.echo(f"  {title}\n" + "".join(f"    {line}\n" for line in cells))


def _known(values: Mapping[str, object]) -> list[_Row]:
    return [(label, value) for label, value in values.items() if value]


def _projector(info: Mapping[str, Any]) -> dict[str, object]:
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


def _excerpt(text: str) -> Iterator[_Row]:
    lines = [line for line in map(str.strip, text.split("\n")) if line]
    for line in lines[:_EXCERPT_LINES]:
        for piece in textwrap.wrap(line, _EXCERPT_WIDTH, subsequent_indent="  "):
            yield (piece,)
    if len(lines) > _EXCERPT_LINES:
        yield ("...",)
