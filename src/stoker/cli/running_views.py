import math
import time
from collections.abc import Sequence

from stoker.cli.model_views import ID_LENGTH
from stoker.cli.terminal import show_note, show_table
from stoker.cli.units import decimal_size, from_now
from stoker.describe import Loaded
from stoker.engine.info import RAM
from stoker.notes import Note
from stoker.telemetry.reports import ModelStatus

_OLLAMA_HEADER = ("NAME", "ID", "SIZE", "PROCESSOR", "CONTEXT", "UNTIL")
_UNKNOWN = "-"
_STOPPING = "Stopping..."


def show_statuses(statuses: Sequence[ModelStatus]) -> None:
    show_table((*_OLLAMA_HEADER, "SLOTS", "OFFLOADED", "SPEED"), map(_row, statuses))
    for status in statuses:
        for note in status.notes:
            if note.severity == "warning":
                show_note(Note(note.code, f"{status.name}: {note.text}", note.severity))


def show_loaded(models: Sequence[Loaded]) -> None:
    """What a server with only Ollama's routes tells."""
    show_table(_OLLAMA_HEADER, map(_ollama_row, models))


def _row(status: ModelStatus) -> tuple[str, ...]:
    waiting = f" +{status.waiting} waiting" if status.waiting else ""
    return (
        _with_tag(status.name),
        status.id[:ID_LENGTH],
        decimal_size(sum(status.memory.values())) if status.memory else _UNKNOWN,
        _processor(status),
        str(status.context or _UNKNOWN),
        _until(status),
        f"{status.slots_in_use}/{status.slots or _UNKNOWN}{waiting}",
        f"{status.gpu_layers}/{status.layers} layers" if status.gpu_layers else _UNKNOWN,
        f"{status.decode_rate:.1f} tokens/s" if status.decode_rate else _UNKNOWN,
    )


def _ollama_row(model: Loaded) -> tuple[str, ...]:
    seconds_left = model.expires_at.timestamp() - time.time()
    return (
        model.name,
        model.digest[:ID_LENGTH],
        decimal_size(model.size),
        _shares(model.size - model.size_vram, model.size),
        str(model.context_length),
        from_now(seconds_left) if seconds_left > 0 else _STOPPING,
    )


def _with_tag(name: str) -> str:
    """A model is loaded under the name that a request gave, and listed under its whole name."""
    return name if ":" in name.rpartition("/")[2] or name.endswith(".gguf") else f"{name}:latest"


def _processor(status: ModelStatus) -> str:
    if not status.memory:
        return _UNKNOWN
    weights = sum(status.weights.values())
    return _shares(status.weights.get(RAM, 0) if status.gpu_layers else weights, weights)


def _shares(on_cpu: int, total: int) -> str:
    percent = round(100 * on_cpu / total) if total else 100
    if percent in (0, 100):
        return "100% CPU" if percent else "100% GPU"
    return f"{percent}%/{100 - percent}% CPU/GPU"


def _until(status: ModelStatus) -> str:
    if status.state != "loaded":
        return f"{status.state.capitalize()}..."
    if status.expires_in is None and status.slots_in_use:
        return "In use"
    return from_now(math.inf if status.expires_in is None else status.expires_in)
