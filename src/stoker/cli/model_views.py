"""How models look in a terminal and in JSON."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime

import msgspec

from stoker.cli.terminal import show, show_json, show_status, show_table
from stoker.errors import StokerError
from stoker.facts.model import Model, ModelFacts
from stoker.facts.units import format_bytes
from stoker.store.manifests import Source

_ID_LENGTH = 12
_DAY = 86_400
_PERIODS = (
    ("year", 365 * _DAY),
    ("month", 30 * _DAY),
    ("week", 7 * _DAY),
    ("day", _DAY),
    ("hour", 3600),
    ("minute", 60),
    ("second", 1),
)
_PLACES = {"hf-cache": "Hugging Face's cache, used in place", "file": "a file, used in place"}


def show_added(verb: str, model: Model) -> None:
    size = format_bytes(model.size)
    if model.origin == "store":
        show(f"{verb} {model.name} ({size})")
    else:
        show(f"Found {model.name} ({size}) in {_PLACES[model.origin]}")


def show_models(models: Sequence[Model], as_json: bool) -> None:
    if as_json:
        show_json({"models": [_summary(model) for model in models]})
        return
    rows = (
        (m.name, m.identity[:_ID_LENGTH], format_bytes(m.size), _ago(m.modified_at)) for m in models
    )
    show_table(("NAME", "ID", "SIZE", "MODIFIED"), rows)
    if not models:
        show_status(
            "None found. Add one with `stoker pull hf.co/ORG/REPO` or `stoker import PATH NAME`."
        )


def show_model(model: Model, facts: ModelFacts, source: Source | None, as_json: bool) -> None:
    location, revision = (source.location, source.revision) if source else (None, None)
    if as_json:
        # msgspec writes null for a header's infinite or undefined number, which JSON lacks.
        described = msgspec.json.decode(msgspec.json.encode(facts))
        show_json({**_summary(model), **described, "source": location, "revision": revision})
        return
    rows = (
        ("name", model.name),
        ("id", model.identity[:_ID_LENGTH]),
        ("kind", f"{facts.kind}, with a projector" if model.projector else facts.kind),
        ("architecture", facts.architecture),
        ("parameters", _count(facts.parameters)),
        ("quantization", facts.quantization),
        ("context length", facts.context_length),
        ("embedding length", facts.hparams.get("embedding_length")),
        ("chat template", "yes" if facts.chat_template else "no"),
        ("size", format_bytes(model.size)),
        ("source", location or _PLACES.get(model.origin)),
        ("revision", revision),
        *(("weights", path) for path in model.weights),
        ("projector", model.projector),
    )
    for label, value in rows:
        if value:
            show(f"{label:<20}{' '.join(str(value).splitlines())}")


def show_template(model: Model, facts: ModelFacts) -> None:
    if facts.chat_template is None:
        raise StokerError(
            f"{model.name} has no chat template. Give `stoker serve` one with --chat-template-file."
        )
    show(facts.chat_template)


def _summary(model: Model) -> dict[str, object]:
    return {
        "name": model.name,
        "id": model.identity,
        "size": model.size,
        "modified_at": datetime.fromtimestamp(model.modified_at, UTC).isoformat(timespec="seconds"),
        "origin": model.origin,
        "weights": model.weights,
        "projector": model.projector,
    }


def _ago(moment: float) -> str:
    elapsed = time.time() - moment
    for unit, seconds in _PERIODS:
        if (count := int(elapsed // seconds)) >= 1:
            return f"{count} {unit}{'s' if count > 1 else ''} ago"
    return "just now"


def _count(number: int) -> str:
    for suffix, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if number >= scale:
            return f"{number / scale:.1f}{suffix}"
    return str(number)
