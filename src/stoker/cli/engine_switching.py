"""Getting an engine, and making it the one in use if it stands comparison."""

from pathlib import Path

from stoker.cli.engine_views import show_comparison
from stoker.cli.progress import progress_display
from stoker.cli.terminal import show_note
from stoker.engine.info import Engine
from stoker.engine.registry import Engines
from stoker.errors import EngineError
from stoker.hardware import detect
from stoker.models.model import Model
from stoker.notes import Note
from stoker.settings import Settings


def install(settings: Settings, tag: str | None = None, backend: str = "auto") -> Engine:
    from stoker.engine.install import install_engine

    with progress_display() as on_progress:
        return install_engine(settings, detect(), on_progress, tag=tag, backend=backend)


def build(
    settings: Settings, source: Path | None = None, backend: str = "auto", jobs: int | None = None
) -> Engine:
    from stoker.engine.build import build_engine

    with progress_display() as on_progress:
        return build_engine(
            settings, detect(), on_progress, source=source, backend=backend, jobs=jobs
        )


def switch(
    settings: Settings, candidate: Engine, model: Model | None = None, *, force: bool = False
) -> Engine:
    """Raises EngineError, and leaves the choice as it was, for a slower or broken engine."""
    engines = Engines(settings)
    current = engines.chosen()
    if force:
        _not_compared(candidate, "--force skips that.")
    elif current is None:
        _not_compared(candidate, "That one does not work.")
    elif current.identity != candidate.identity:
        _compare(settings, current, candidate, model)
    return engines.use(candidate.name)


def _compare(settings: Settings, current: Engine, candidate: Engine, model: Model | None) -> None:
    from stoker.bench.upgrade import NoBaselineError, compare_engines, models_to_try

    models = [model] if model else models_to_try(settings, current)
    try:
        with progress_display() as on_progress:
            comparison = compare_engines(current, candidate, models, settings, on_progress)
    except NoBaselineError as error:
        later = f"`stoker bench MODEL --against stoker:{current.name}` compares them later."
        _not_compared(candidate, f"{error}\n{later}")
        return
    show_comparison(comparison)
    if comparison.fault:
        raise EngineError(
            f"On {comparison.model.name}, {candidate.name} {comparison.fault}\n"
            f"It is kept, but {current.name} stays in use. "
            f"`stoker engine use {candidate.name} --force` chooses it regardless."
        )


def _not_compared(candidate: Engine, reason: str) -> None:
    text = f"{candidate.name} was not compared with the engine in use. {reason}"
    show_note(Note("engine-not-compared", text, "warning"))
