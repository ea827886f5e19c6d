"""SPLIT_MODE=tensor: every card works on every layer. --fit is off, so all of it must fit."""

from stoker.facts.engine import Device
from stoker.facts.launch import Option
from stoker.facts.reports import Note
from stoker.facts.units import MIB, format_bytes
from stoker.plan.arguments import FALSY, TRUTHY
from stoker.plan.preset import placement
from stoker.plan.preset.inputs import (
    SWITCHED_OFF,
    SWITCHED_ON,
    Decisions,
    Inputs,
    Obstacle,
    Variable,
    first_obstacle,
    positive,
    warning,
)
from stoker.plan.preset.speculation import is_speculating
from stoker.plan.preset.state import cache_types, fits_vram, state_of

_UNQUANTISED = {"f16", "bf16", "f32"}
# llama.cpp refuses to split these by tensor.
_EXCLUDED_ARCHITECTURES = {
    *("grok", "mpt", "plamo2", "minicpm3", "gemma3n", "mamba", "mamba2", "jamba", "falcon-h1"),
    *("olmo2", "olmoe", "deepseek2", "deepseek32", "hy_v4", "dots3note", "glm-dsa", "bitnet"),
    *("t5", "nemotron_h", "nemotron_h_moe", "granitehybrid", "minimax-01", "minimax-m2"),
    *("minimax-m3", "mistral4", "kimi-linear", "bailingmoe3", "kimi-k3", "glm5-next"),
    *("qwen3tts", "qwen4exp"),
}


def accepts_tensor_mode(inputs: Inputs) -> bool:
    return inputs.keyword("SPLIT_MODE") == "tensor" and _obstacle(inputs) is None


def tensor_mode(inputs: Inputs) -> Decisions:
    if inputs.is_tensor_mode:
        yield from _accepted(inputs)
    elif inputs.keyword("SPLIT_MODE") not in ("", "layer", "tensor", *SWITCHED_OFF):
        yield inputs.bad_value("SPLIT_MODE", "tensor or layer")
    elif inputs.keyword("SPLIT_MODE") == "tensor" and (obstacle := _obstacle(inputs)):
        yield warning(
            f"tensor-mode-{obstacle.code}",
            f"SPLIT_MODE=tensor is refused: {obstacle.text}. The model is split by layers.",
        )


def _accepted(inputs: Inputs) -> Decisions:
    sizes = [card.total_mib for card in _cards(inputs)]
    yield inputs.option("-sm", "SPLIT_MODE", "tensor")
    if not inputs.is_given("-ts", "TENSOR_SPLIT"):
        shares = ",".join(str((200 * size + sum(sizes)) // (2 * sum(sizes))) for size in sizes)
        yield Option("-ts", (shares,), "planner", "each card's share of the VRAM")
    if not inputs.is_given("-fa", "FLASH_ATTN"):
        yield Option("-fa", ("on",), "planner", "tensor mode needs flash attention")
    if not inputs.inherited("GGML_CUDA_ALLREDUCE"):
        # NCCL would round the sums to bf16.
        yield Variable("GGML_CUDA_ALLREDUCE", "internal")
    yield Note(
        "tensor-mode",
        f"Tensor mode is experimental. It spreads about {format_bytes(_needed(inputs))} over "
        f"{len(sizes)} cards, to decode faster and read prompts slower: compare whole turns.",
    )
    if inputs.shape.is_hybrid:
        yield warning(
            "tensor-mode-hybrid",
            "llama.cpp has not validated tensor mode on a hybrid model. Check its answers.",
        )


def _obstacle(inputs: Inputs) -> Obstacle | None:
    types, architecture = cache_types(inputs), inputs.shape.architecture
    override, kv_on_cpu = placement.override(inputs), placement.kv_on_cpu(inputs)
    lacks_flash_attention = inputs.given("-fa", "FLASH_ATTN").lower() in FALSY
    samples_on_gpu = (
        inputs.extra.has("-bs") or inputs.variable("BACKEND_SAMPLING").lower() in TRUTHY
    )
    return first_obstacle(
        (inputs.is_external, "external", "the preset is for a remote API"),
        (not inputs.engine_has("{none,layer,row,tensor}"), "unsupported", "this engine lacks it"),
        (inputs.is_given("-sm", "SPLIT_MODE"), "overridden", "--split-mode is already given"),
        (lacks_flash_attention, "flash-attention", "it needs flash attention, which is off"),
        (samples_on_gpu, "backend-sampling", "it cannot work with --backend-sampling"),
        (set(types) - _UNQUANTISED, "cache-type", f"the KV cache is {'/'.join(types)}, not f16"),
        (override, "override", override),
        (kv_on_cpu, "kv-on-cpu", kv_on_cpu),
        (not inputs.knows_model, "unknown-model", "the model's header or size is unknown"),
        (architecture in _EXCLUDED_ARCHITECTURES, "architecture", f"{architecture} cannot use it"),
        (not _has_every_layer(inputs), "layers", "it needs every layer on the GPUs (NGL=all)"),
        (not inputs.fixed_context, "context", "it needs CTX to be a number of tokens"),
        (inputs.keyword("SIDE_SLOT") in SWITCHED_ON, "side-slot", "SIDE_SLOT is on"),
        (is_speculating(inputs), "speculation", "it cannot work with speculation"),
    ) or _card_obstacle(inputs)


def _card_obstacle(inputs: Inputs) -> Obstacle | None:
    cards, needed = _cards(inputs), _needed(inputs)
    vram_mib = sum(card.total_mib for card in cards)
    shortage = f"{format_bytes(needed)} is over 90% of the cards' {format_bytes(vram_mib * MIB)}"
    return first_obstacle(
        (not cards, "unknown-cards", "the engine does not list the cards"),
        (not all(card.id.startswith("CUDA") for card in cards), "not-cuda", "it needs CUDA cards"),
        (len(cards) < 2, "one-card", "it needs two cards or more"),
        (not state_of(inputs).per_token, "unknown-state", "the KV cache's size is unknown"),
        (not fits_vram(needed, vram_mib), "vram", shortage),
    )


def _has_every_layer(inputs: Inputs) -> bool:
    if inputs.extra.has("-ngl"):
        layers = inputs.extra.value("-ngl").lower()
    elif (layers := inputs.keyword("NGL")) in ("", "auto"):
        return True
    return layers in ("all", placement.EVERY_LAYER) or positive(layers) > inputs.shape.block_count


def _cards(inputs: Inputs) -> list[Device]:
    """Empty if the user's list names one that the engine does not."""
    known = {device.id.lower(): device for device in inputs.facts.devices}
    names = [name.lower() for name in placement.device_list(inputs)] or list(known)
    return [known[name] for name in names] if set(names) <= set(known) else []


def _needed(inputs: Inputs) -> float:
    weights = inputs.facts.model_bytes + inputs.facts.projector_bytes
    return weights + state_of(inputs).of(inputs.fixed_context)
