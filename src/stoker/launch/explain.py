"""Tells the user what the planner gave up, why a model does not fit, and what would make it fit."""

from collections.abc import Iterator
from typing import Any, TypeVar

from stoker.engine.info import RAM
from stoker.errors import DoesNotFitError
from stoker.launch.architectures import KNOWN
from stoker.launch.candidates import BATCH_SHAPES, SMALLEST, Candidate, Candidates
from stoker.launch.config import Choice, ModelConfig, Setting, Source
from stoker.launch.flags import words_of
from stoker.launch.plan import as_option
from stoker.notes import Note
from stoker.units import format_bytes

T = TypeVar("T")
_C = ModelConfig
Remedy = tuple[Choice[Any], ...]


def _flag(setting: Setting[T], value: T, spelling: str = "") -> Choice[T]:
    return Choice(setting, value, Source.FLAG, flag=spelling)


_SMALLER_CACHE = (_flag(_C.key_type, "q8_0"), _flag(_C.value_type, "q8_0"))


def explain(candidates: Candidates, chosen: Candidate, largest: int) -> Iterator[Note]:
    model = candidates.facts.header
    if candidates.layout.hparams.architecture not in KNOWN:
        text = (
            f"The architecture {model.architecture[:64]!r} is newer than stoker's memory model, so "
            "its cache is sized by general rules. Set --ctx-size if it runs out of memory."
        )
        yield Note("unknown-architecture", text, "warning")
    tokens = chosen.params.cells
    if candidates.has_automatic_context and tokens < model.context_length:
        more = _more_context(candidates, chosen, largest)
        text = f"A request may use {tokens} of the model's {model.context_length} tokens. {more}."
        yield Note("context-below-trained", text)
    if candidates.facts.machine.gpus:
        yield from _offload(chosen)


def _more_context(candidates: Candidates, chosen: Candidate, largest: int) -> str:
    if largest <= chosen.params.ctx_size:
        return "More would need more free memory, or a quantised cache (-ctk q8_0 -ctv q8_0)"
    free = candidates.largest_context(placed_as=chosen) if chosen.placement.gpus else largest
    if free >= largest:
        return f"--ctx-size {largest} also fits"
    slower = f"Up to {largest} fits by moving weights to the CPU, which is slower"
    return f"--ctx-size {free} also fits. {slower}" if free > chosen.params.ctx_size else slower


def _offload(chosen: Candidate) -> Iterator[Note]:
    placement, estimate, in_ram = chosen.placement, chosen.estimate, chosen.uses[RAM]
    fix = (
        "A smaller context or quantisation, or more free GPU memory, would keep more there."
        if chosen.is_spilled
        or (in_ram.projector and chosen.config.is_automatic(_C.projector_on_gpu))
        else "The settings ask for that."
    )
    if not placement.gpus or not placement.layers:
        text = f"The model runs on the CPU, though there is a GPU. {fix}"
        yield Note("cpu-fallback", text, "warning")
        return
    experts = sum(map(bool, estimate.weights.experts[: placement.cpu_experts]))
    left = estimate.layers - placement.layers
    parts = (
        (left > 0, f"{left} of {estimate.layers} layers"),
        (experts, f"the experts of {experts} layers"),
        (placement.cpu_feed_forward, "feed-forward weights"),
        (estimate.weights.overridden[RAM], "the tensors that --override-tensor names"),
        (not estimate.load.cache_on_gpu, "the KV cache"),
        (in_ram.projector, "the projector"),
    )
    if moved := [text for applies, text in parts if applies]:
        size = format_bytes(in_ram.weights + in_ram.kv + in_ram.projector)
        text = f"The CPU has {' and '.join(moved)} ({size} in RAM), which is slower. {fix}"
        yield Note("partial-offload", text, "warning")


def memory_pressure(needed: int, free: int) -> Note:
    text = (
        f"The model takes {format_bytes(needed)} and {format_bytes(free)} is free, so macOS must "
        "compress or swap other programs. Close some if the Mac becomes slow."
    )
    return Note("memory-pressure", text, "warning")


def load_guard(candidates: Candidates, chosen: Candidate) -> Note:
    """Refuses a candidate that does not fit, or returns a warning if the guard is off."""
    shortage = _describe_shortage(candidates, chosen)
    if chosen.config.load_guard:
        raise DoesNotFitError(f"{shortage} {_describe_remedies(candidates, chosen)}")
    text = f"{shortage} The load guard is off: it may run from disk, slowly, or fail to load."
    return Note("does-not-fit", text, "warning")


def _describe_shortage(candidates: Candidates, chosen: Candidate) -> str:
    short = chosen.budget.shortages(chosen.uses)[0]
    use = short.use
    parts = {"weights": use.weights, "cache": use.kv + use.recurrent, "buffers": use.compute}
    largest = [f"{format_bytes(n)} of {part}" for part, n in parts.items() if n > use.total / 20]
    detail = f" ({', '.join(largest)})" if largest else ""
    is_limited = short.name == RAM and short.capacity == candidates.facts.machine.ram_limit
    return (
        f"{candidates.facts.model.name} needs {format_bytes(use.total)} of {short.name} "
        f"with a context of {chosen.params.ctx_size}{detail}, and "
        f"{format_bytes(short.capacity)} is "
        + ("all that STOKER_MAX_MEMORY allows." if is_limited else "free for models.")
    )


def _describe_remedies(candidates: Candidates, chosen: Candidate) -> str:
    texts = [
        f"`{' '.join(words_of(map(as_option, remedy)))}`"
        + (" (slightly lossy)" if remedy == _SMALLER_CACHE else "")
        for remedy in list(_small_changes(candidates, chosen)) or _every_change(candidates, chosen)
    ]
    advice = (
        f"It fits with {', or with '.join(texts)}."
        if texts
        else "No setting makes it fit: free some memory, or use a smaller model or quantisation."
    )
    return f"{advice} STOKER_LOAD_GUARD=off loads it regardless."


def _small_changes(candidates: Candidates, chosen: Candidate) -> Iterator[Remedy]:
    if size := candidates.largest_context():
        yield (_flag(_C.context, size, "--ctx-size"),)
    remedies: list[Remedy] = [(change,) for change in _released(chosen)]
    if _can_quantise(candidates, chosen):
        remedies.append(_SMALLER_CACHE)
    size = SMALLEST if chosen.config.is_automatic(_C.context) else chosen.config.context
    yield from (remedy for remedy in remedies if candidates.at(size, *remedy).fits)


def _every_change(candidates: Candidates, chosen: Candidate) -> list[Remedy]:
    released = tuple(_released(chosen))
    size = candidates.largest_context(*released) if released else 0
    return [(*released, _flag(_C.context, size, "--ctx-size"))] if size else []


def _released(chosen: Candidate) -> Iterator[Choice[Any]]:
    """Yields the user's own costly settings, each at its modest value."""
    config, modest = chosen.config, BATCH_SHAPES[0]
    if chosen.placement.gpus and not config.is_automatic(_C.gpu_layers):
        yield _flag(_C.gpu_layers, "auto", "--gpu-layers")
    if not config.is_automatic(_C.slots) and chosen.params.slots > 1:
        yield _flag(_C.slots, 1)
    if not config.is_automatic(_C.micro_batch) and chosen.params.ubatch > modest.micro_batch:
        yield _flag(_C.micro_batch, modest.micro_batch, "--ubatch-size")
    if config.flash_attention == "off":
        yield _flag(_C.flash_attention, "auto")
    if chosen.estimate.load.is_mapped and config.has(_C.load_mode):
        yield _flag(_C.load_mode, "auto")


def _can_quantise(candidates: Candidates, chosen: Candidate) -> bool:
    """A quantised cache needs flash attention, and heads made of whole blocks of 32."""
    model = candidates.layout.hparams
    has_flags = all(chosen.config.supports(change.setting) for change in _SMALLER_CACHE)
    is_whole = model.key_length % 32 == model.value_length % 32 == 0
    is_plain = chosen.params.key_type == chosen.params.value_type == "f16"
    return is_plain and has_flags and is_whole and chosen.params.flash_attention
