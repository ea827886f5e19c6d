"""The engine for a model that only Ollama's patched llama.cpp can read."""

from dataclasses import replace
from pathlib import Path

from stoker.engine import Engines
from stoker.engine.ollamas import is_ollamas
from stoker.errors import EngineError
from stoker.facts.engine import Engine
from stoker.facts.model import Model, ModelFacts
from stoker.facts.reports import Note
from stoker.settings import Settings
from stoker.store.patched import patch_needed

# Its engine aborts when given a file of any other architecture as the projector.
_WITH_INNER_PROJECTOR = {
    *("gemma3", "gemma4", "qwen35", "qwen35moe", "qwen25vl", "qwen3vl", "qwen3vlmoe", "mistral3"),
    *("deepseekocr", "glmocr", "llama4", "nemotron_h_omni"),
}


def engine_for(model: Model, engine: Engine, settings: Settings) -> tuple[Engine, list[Note]]:
    """`engine`, unless it cannot read the model."""
    reason = patch_needed(model)
    if reason is None or is_ollamas(Path(engine.command[-1])):
        return engine, []
    patched = Engines(settings).ollamas()
    if patched is None:
        raise EngineError(
            f"{reason} Or install Ollama 0.30 or later, whose engine stoker then uses for it."
        )
    return patched, [Note("ollama-engine", f"It runs on {patched.command[-1]}. {reason}")]


def with_inner_projector(model: Model, header: ModelFacts) -> Model:
    """Ollama's engine finds the vision tensors in a model's file when given it as the projector."""
    if model.projector or header.architecture not in _WITH_INNER_PROJECTOR:
        return model
    has_them = any(name.startswith("v.") for name in header.tensors)
    return replace(model, projector=model.weights[0]) if has_them else model
