"""What Ollama's parameters and variables ask of a launch, as a preset's keys and engine flags."""

from dataclasses import replace

from stoker.facts.launch import Habits, Option, Wishes
from stoker.facts.model import Model

_DEFAULT_DRAFT_LENGTH = 4
_SMALLEST_CONTEXT = 4
_SMALLEST_CONTEXT_WITH_IMAGES = 2048

PRESET_KEYS = {
    "num_ctx": ("CTX",),
    "num_batch": ("BATCH", "UBATCH"),
    "num_gpu": ("NGL",),
    "num_thread": ("THREADS",),
    "draft_num_predict": ("SPEC", "SPEC_N_MAX"),
}
"""The keys that make the same setting as a parameter."""


def wanted_context(model: Model, habits: Habits) -> int:
    """Tokens for each request, or 0 for an automatic context."""
    tokens = _number(model, "num_ctx")
    tokens = tokens if tokens > 0 else habits.context
    least = _SMALLEST_CONTEXT_WITH_IMAGES if model.projector else _SMALLEST_CONTEXT
    return max(tokens, least) if tokens else 0


def with_ollama_wishes(wishes: Wishes, model: Model, habits: Habits, has_gpu: bool) -> Wishes:
    """Beneath all that `wishes` has. Without a GPU, options about one must not cause a reload."""
    options = [*_variables(habits, has_gpu), *_flags(model, has_gpu)]
    return replace(
        wishes,
        preset={**_keys(model, has_gpu), **wishes.preset},
        options=(*options, *wishes.options),
        context=wanted_context(model, habits),
    )


def _number(model: Model, name: str, default: int = 0) -> int:
    value = model.instructions.parameters.get(name)
    return value if isinstance(value, int) else default


def _keys(model: Model, has_gpu: bool) -> dict[str, str]:
    keys = {
        key: str(value)
        for name in ("num_batch", "num_thread")
        if (value := _number(model, name)) > 0
        for key in PRESET_KEYS[name]
    }
    if has_gpu and (layers := _number(model, "num_gpu", -1)) >= 0:
        keys["NGL"] = str(layers)
    drafted = _number(model, "draft_num_predict", _DEFAULT_DRAFT_LENGTH if model.draft else -1)
    if drafted == 0:
        keys["SPEC"] = "off"
    elif drafted > 0:
        keys |= {"SPEC": "mtp", "SPEC_N_MAX": str(drafted), "MODEL_DRAFT": str(model.draft or "")}
    return keys


def _flags(model: Model, has_gpu: bool) -> list[Option]:
    # The engine reads --lora as a line of CSV.
    paths = (f'"{path}"' if "," in str(path) else str(path) for path in model.adapters)
    flags = [Option("--lora", (path,)) for path in paths]
    if model.instructions.parameters.get("use_mmap") is False:
        flags.append(Option("--no-mmap"))
    if has_gpu and (card := _number(model, "main_gpu", -1)) >= 0:
        flags += [Option("--split-mode", ("none",)), Option("--main-gpu", (str(card),))]
    return flags


def _variables(habits: Habits, has_gpu: bool) -> list[Option]:
    flash_attention = {None: "", True: "on", False: "off"}[habits.flash_attention]
    rows = (
        ("NUM_PARALLEL", "--parallel", str(habits.slots or "")),
        ("FLASH_ATTENTION", "--flash-attn", flash_attention),
        ("KV_CACHE_TYPE", "--cache-type-k", habits.cache_type),
        ("KV_CACHE_TYPE", "--cache-type-v", habits.cache_type),
        ("SCHED_SPREAD", "--split-mode", "layer" if has_gpu and habits.spreads else ""),
        ("LLM_LIBRARY", "--device", "none" if has_gpu and habits.is_cpu_only else ""),
    )
    return [
        Option(flag, (value,), "environment", f"OLLAMA_{name}")
        for name, flag, value in rows
        if value
    ]
