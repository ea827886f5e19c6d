from collections.abc import Sequence

from stoker.cli.terminal import show_note, show_table
from stoker.facts.memory import RAM
from stoker.facts.reports import Note
from stoker.facts.status import ModelStatus
from stoker.facts.units import format_bytes

_HEADER = ("NAME", "ID", "SIZE", "PROCESSOR", "CONTEXT", "SLOTS", "SPEED", "UNTIL")
_UNKNOWN = "-"


def show_statuses(statuses: Sequence[ModelStatus]) -> None:
    show_table(_HEADER, map(_row, statuses))
    for status in statuses:
        for note in status.notes:
            if note.severity == "warning":
                show_note(Note(note.code, f"{status.name}: {note.text}", note.severity))


def _row(status: ModelStatus) -> tuple[str, ...]:
    waiting = f" +{status.waiting} waiting" if status.waiting else ""
    return (
        status.name,
        status.id[:12],
        format_bytes(sum(status.memory.values())) if status.memory else _UNKNOWN,
        _processor(status),
        str(status.context or _UNKNOWN),
        f"{status.slots_in_use}/{status.slots or _UNKNOWN}{waiting}",
        f"{status.decode_rate:.1f} tokens/s" if status.decode_rate else _UNKNOWN,
        _until(status),
    )


def _processor(status: ModelStatus) -> str:
    """Ollama's wording, by the share of the weights."""
    if not status.memory:
        return _UNKNOWN
    if not status.gpu_layers:
        return "100% CPU"
    on_cpu = round(100 * status.weights.get(RAM, 0) / sum(status.weights.values()))
    shares = f"{on_cpu}%/{100 - on_cpu}% CPU/GPU" if on_cpu else "100% GPU"
    return f"{shares}, {status.gpu_layers}/{status.layers} layers"


def _until(status: ModelStatus) -> str:
    if status.state != "loaded":
        return f"{status.state.capitalize()}..."
    if status.expires_in is None:
        return "In use" if status.slots_in_use else "Forever"
    units = (("hour", 3600), ("minute", 60), ("second", 1))
    unit, size = next((pair for pair in units if status.expires_in >= pair[1]), units[-1])
    count = int(status.expires_in // size)
    return f"{count} {unit}{'' if count == 1 else 's'} from now"
