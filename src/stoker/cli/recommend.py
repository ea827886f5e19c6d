"""`stoker recommend`: which good current models fit this machine."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from stoker.cli.terminal import (
    decimal_size,
    json_option,
    progress_display,
    show_json,
    show_note,
    show_status,
    show_table,
)

if TYPE_CHECKING:
    from stoker.recommend import Recommendation


@click.command()
@json_option
def recommend(as_json: bool) -> None:
    """Show which good current models fit this machine, and how fast they would run."""
    from stoker.engine.advisor import engine_for_machine
    from stoker.recommend import recommend_models
    from stoker.settings import load_settings

    settings = load_settings()
    with progress_display() as on_progress:  # The answer depends on having the GPU's engine.
        _, notes = engine_for_machine(settings, on_progress)
    for note in notes:
        show_note(note)
    table = recommend_models(settings)
    if as_json:
        show_json(table)
        return
    show_table(("NAME", "FOR", "DOWNLOAD", "RUNS ON", "CONTEXT", "SPEED"), map(_row, table.models))
    show_status(
        f"The models were chosen in {table.date}. The figures are estimates for the memory that "
        "is free now. Start one with `stoker run NAME`."
    )


def _row(model: Recommendation) -> tuple[str, ...]:
    return (
        model.name,
        ",".join(model.purposes),
        decimal_size(model.download_bytes),
        model.runs_on or "too large",
        str(model.largest_context or "-"),
        str(model.speed or "-"),
    )
