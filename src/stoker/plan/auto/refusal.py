"""Why a model does not fit, and the nearest settings with which it would."""

from collections.abc import Iterator

from stoker.facts.launch import Option
from stoker.facts.memory import RAM
from stoker.facts.units import format_bytes
from stoker.plan.arguments import render
from stoker.plan.auto.context import SMALLEST, largest_context
from stoker.plan.auto.serving import COMFORTS
from stoker.plan.auto.trials import Trial, Trials

Remedy = tuple[Option, ...]

_SMALLER_CACHE = (Option("--cache-type-k", ("q8_0",)), Option("--cache-type-v", ("q8_0",)))


def describe_shortage(trials: Trials, trial: Trial) -> str:
    short = trial.budget.shortages(trial.uses)[0]
    use = short.use
    parts = {"weights": use.weights, "cache": use.kv + use.recurrent, "buffers": use.compute}
    largest = [f"{format_bytes(n)} of {part}" for part, n in parts.items() if n > use.total / 20]
    detail = f" ({', '.join(largest)})" if largest else ""
    is_limited = short.name == RAM and short.capacity == trials.facts.machine.ram_limit
    return (
        f"{trials.facts.model.name} needs {format_bytes(use.total)} of {short.name} with a context "
        f"of {trial.context.tokens}{detail}, and "
        f"{format_bytes(short.capacity)} is "
        + ("all that STOKER_MAX_MEMORY allows." if is_limited else "free for models.")
    )


def describe_remedies(trials: Trials, trial: Trial) -> str:
    texts = [
        f"`{' '.join(render(remedy))}`" + (" (slightly lossy)" if remedy == _SMALLER_CACHE else "")
        for remedy in list(_small_changes(trials, trial)) or _every_change(trials, trial)
    ]
    advice = (
        f"It fits with {', or with '.join(texts)}."
        if texts
        else "No setting makes it fit: free some memory, or use a smaller model or quantisation."
    )
    return f"{advice} STOKER_LOAD_GUARD=off loads it regardless."


def _small_changes(trials: Trials, trial: Trial) -> Iterator[Remedy]:
    if size := largest_context(trials):
        yield (_option("--ctx-size", size),)
    remedies: list[Remedy] = [(option,) for option in _released(trial)]
    if trial.context.key_type == trial.context.value_type == "f16" and _can_quantise(trials, trial):
        remedies.append(_SMALLER_CACHE)
    yield from (remedy for remedy in remedies if trials.at(SMALLEST, *remedy).fits)


def _every_change(trials: Trials, trial: Trial) -> list[Remedy]:
    released = tuple(_released(trial))
    size = largest_context(trials, *released) if released else 0
    return [(*released, _option("--ctx-size", size))] if size else []


def _released(trial: Trial) -> Iterator[Option]:
    """The user's own costly settings, each at its modest value."""
    choices, modest = trial.choices, COMFORTS[0]
    if trial.placement.gpus and not choices.is_open("--gpu-layers"):
        yield _option("--gpu-layers", "auto")
    if not choices.is_open("--parallel") and trial.context.slots > 1:
        yield _option("--parallel", 1)
    if not choices.is_open("--ubatch-size") and trial.context.ubatch > modest.ubatch:
        yield _option("--ubatch-size", modest.ubatch)
    if choices.value("--flash-attn") == "off":
        yield _option("--flash-attn", "auto")
    if trial.estimate.load.is_mapped and choices.get("--load-mode"):
        yield _option("--load-mode", "auto")


def _can_quantise(trials: Trials, trial: Trial) -> bool:
    """The engine needs flash attention for it, and heads made of whole blocks of 32."""
    model = trials.model.hparams
    has_flags = all(option.flag in trial.choices.flags for option in _SMALLER_CACHE)
    is_whole = model.key_length % 32 == model.value_length % 32 == 0
    return has_flags and is_whole and trial.context.flash_attention


def _option(flag: str, value: object) -> Option:
    return Option(flag, (str(value),))
