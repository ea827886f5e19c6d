"""How engines and a comparison of two are shown."""

from collections.abc import Sequence
from statistics import geometric_mean
from typing import TYPE_CHECKING

from stoker.cli.terminal import show, show_json, show_note, show_status, show_table
from stoker.engine.advisor import advice
from stoker.engine.info import Engine
from stoker.engine.registry import EngineListing
from stoker.notes import Note
from stoker.settings import Settings

if TYPE_CHECKING:
    from stoker.bench.upgrade import Comparison


def show_listings(
    listings: Sequence[EngineListing], notes: Sequence[Note], *, as_json: bool
) -> None:
    if as_json:
        show_json({"engines": [_fields(listing) for listing in listings], "notes": notes})
        return
    columns = ("NAME", "USE", "KIND", "BUILD", "BACKENDS", "DEVICES", "KERNELS", "SIMD")
    show_table(columns, map(_row, listings))
    for listing in listings:
        if listing.error:
            show_status(f"{listing.name}: {listing.error}")
        elif listing.engine and listing.engine.kernels.are_stock:
            show_status(f"{listing.name}: its CPU kernels are {listing.engine.kernels}.")
    for note in notes:
        show_note(note)


def _fields(listing: EngineListing) -> dict[str, object]:
    found = vars(listing.engine) if listing.engine else {}
    fields = {key: value for key, value in found.items() if key != "help"}
    return fields | {"name": listing.name, "in_use": listing.in_use, "error": listing.error}


def _row(listing: EngineListing) -> list[str]:
    start = [listing.name, "*" if listing.in_use else "-"]
    if (found := listing.engine) is None:
        return [*start, "broken", "-", "-", "-", "-", "-"]
    lists = (
        found.backends,
        [device.id for device in found.devices],
        [found.kernels.name],
        found.simd,
    )
    return [
        *start,
        found.kind,
        f"b{found.build}-{found.commit}",
        *(",".join(x) or "-" for x in lists),
    ]


def show_comparison(comparison: "Comparison") -> None:
    rows, pairs = [], comparison.pairs
    for phase in ("decode", "prefill"):
        if pairs and phase in pairs[0].current:
            old = geometric_mean(pair.current[phase] for pair in pairs)
            new = geometric_mean(pair.candidate[phase] for pair in pairs)
            rows.append((phase, f"{old:.1f} tokens/s", f"{new:.1f} tokens/s", f"{new / old:.2f}x"))
    if rows:
        show_table(("PHASE", comparison.current.name, comparison.candidate.name, "RATIO"), rows)


def announce(settings: Settings, chosen: Engine) -> None:
    show(f"Now using {chosen.name} ({', '.join(chosen.backends)}).")
    show_status("A server that is running keeps its engine until it is restarted.")
    if settings.engine:
        show_status(f"STOKER_ENGINE is set, so {settings.engine} is used until you unset it.")
    for note in advice(settings, chosen):
        show_note(note)
