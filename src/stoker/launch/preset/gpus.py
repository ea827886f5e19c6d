"""The preset rules for GPUs: layers, margins, tensor mode, and the CUDA back end's variables."""

from stoker.engine.info import Device
from stoker.launch.config import Choice, ModelConfig, Source
from stoker.launch.preset.inputs import (
    EVERY_LAYER,
    Decisions,
    EngineVariable,
    Inputs,
    Obstacle,
    first_obstacle,
    fits_vram,
    warning,
)
from stoker.launch.preset.keys import QUEUE_SCALES
from stoker.launch.values import PER_GPU, Layers
from stoker.notes import Note
from stoker.units import MIB, format_bytes

_C = ModelConfig
_SMALLEST_MARGIN_MIB = 1024
_LAYER_HELP_LENGTH = 400
_ENGINE_OFFLOAD_THRESHOLD = 32
_QUEUES = "CUDA_SCALE_LAUNCH_QUEUES"
_GRAPHS = "GGML_CUDA_GRAPH_OPT"
_OFFLOAD = "GGML_OP_OFFLOAD_MIN_BATCH"
_UNQUANTISED = {"f16", "bf16", "f32"}
# llama.cpp refuses to split these by tensor.
_EXCLUDED_ARCHITECTURES = {
    *("grok", "mpt", "plamo2", "minicpm3", "gemma3n", "mamba", "mamba2", "jamba", "falcon-h1"),
    *("olmo2", "olmoe", "deepseek2", "deepseek32", "hy_v4", "dots3note", "glm-dsa", "bitnet"),
    *("t5", "nemotron_h", "nemotron_h_moe", "granitehybrid", "minimax-01", "minimax-m2"),
    *("minimax-m3", "mistral4", "kimi-linear", "bailingmoe3", "kimi-k3", "glm5-next"),
    *("qwen3tts", "qwen4exp"),
}


def gpu_layers(inputs: Inputs) -> Decisions:
    if choice := _layer_choice(inputs):
        yield choice
        if inputs.keys.gpu_layers == EVERY_LAYER and choice.value == "auto":
            yield Note(
                "ngl-auto",
                "NGL=999 became -ngl auto, as this engine measures free VRAM itself. "
                "NGL=all forces every layer onto the GPU.",
            )


def _layer_choice(inputs: Inputs) -> Choice[Layers] | None:
    if inputs.flags.has(_C.gpu_layers):
        return None
    if inputs.is_tensor_mode:
        reason = "tensor mode needs every layer on the GPUs"
        return Choice[Layers](_C.gpu_layers, "all", Source.RULE, reason)
    if not inputs.keys.has(_C.gpu_layers) or inputs.keys.gpu_layers == EVERY_LAYER:
        layers: Layers = "auto" if _engine_places_layers(inputs) else EVERY_LAYER
        return inputs.honour(_C.gpu_layers, layers)
    return None if inputs.keys.gpu_layers == "auto" else inputs.as_written(_C.gpu_layers)


def _engine_places_layers(inputs: Inputs) -> bool:
    text = inputs.facts.help
    start = next((text.index(flag) for flag in ("--n-gpu-layers", "-ngl") if flag in text), None)
    entry = "" if start is None else text[start : start + _LAYER_HELP_LENGTH]
    return "--load-mode" in text or "'auto'" in entry


def fit_disabled(inputs: Inputs) -> str:
    """Says why the engine's --fit would not be free to place the weights."""
    planned = _layer_choice(inputs)
    layers, mode = planned.value if planned else inputs.given.gpu_layers, inputs.split_mode
    causes = (
        "--fit is off" if inputs.given.engine_fits == "off" else "",
        f"-ngl is {layers}" if layers not in _C.gpu_layers.automatic else "",
        "--tensor-split is given" if inputs.given.has(_C.tensor_split) else "",
        inputs.placed_by_hand,
        f"the split mode is {mode}" if mode in ("row", "tensor") else "",
    )
    return next(filter(None, causes), "")


def margins(inputs: Inputs) -> Decisions:
    yield from inputs.unreadable(_C.gpu_margins)
    if not (asked := inputs.keys.gpu_margins):
        return
    disabled = fit_disabled(inputs)
    if obstacle := first_obstacle(
        (not inputs.engine_has("--fit-target"), "unsupported", "this engine has no --fit-target"),
        (inputs.given.has(_C.gpu_margins), "overridden", "--fit-target is already given"),
        (not inputs.context, "context", "--fit could shrink a context that is not fixed"),
        (disabled, "fit-disabled", f"--fit places nothing, since {disabled}"),
    ):
        yield obstacle.note("fit-target", "FIT_TARGET is ignored")
        return
    raised = tuple(max(margin, _SMALLEST_MARGIN_MIB) for margin in asked)
    yield inputs.honour(_C.gpu_margins, raised)
    text = f"The engine leaves {PER_GPU.format(raised)} MiB free, card by card in its order."
    yield Note("fit-target", text)
    if raised != asked:
        yield Note("fit-target-raised", f"Margins under {_SMALLEST_MARGIN_MIB} MiB were raised.")


def tensor_mode(inputs: Inputs) -> Decisions:
    """In tensor mode every GPU works on every layer. --fit is off, so all of it must fit."""
    yield from inputs.unreadable(_C.tensor_mode)
    if inputs.is_tensor_mode:
        yield from _split_by_tensor(inputs)
    elif inputs.keys.tensor_mode and (obstacle := tensor_mode_obstacle(inputs)):
        yield warning(
            f"tensor-mode-{obstacle.code}",
            f"SPLIT_MODE=tensor is refused: {obstacle.text}. The model is split by layers.",
        )


def _split_by_tensor(inputs: Inputs) -> Decisions:
    sizes = [gpu.total_mib for gpu in _gpus(inputs)]
    yield inputs.honour(_C.split_mode, "tensor", key=_C.tensor_mode, flag="-sm")
    if not inputs.given.has(_C.tensor_split):
        shares = tuple(float((200 * size + sum(sizes)) // (2 * sum(sizes))) for size in sizes)
        yield Choice(_C.tensor_split, shares, Source.RULE, "each card's share of the VRAM", "-ts")
    if not inputs.given.has(_C.flash_attention):
        reason = "tensor mode needs flash attention"
        yield Choice(_C.flash_attention, "on", Source.RULE, reason, "-fa")
    if not inputs.inherited("GGML_CUDA_ALLREDUCE"):
        # NCCL would round the sums to bf16.
        yield EngineVariable("GGML_CUDA_ALLREDUCE", "internal")
    yield Note(
        "tensor-mode",
        f"Tensor mode is experimental. It spreads every layer over {len(sizes)} cards, for faster "
        "decoding and slower prefill: compare whole turns.",
    )
    if inputs.model.has_ssm:
        yield warning(
            "tensor-mode-hybrid",
            "llama.cpp has not validated tensor mode on a hybrid model. Check its answers.",
        )


def tensor_mode_obstacle(inputs: Inputs) -> Obstacle | None:
    given, types, architecture = inputs.given, inputs.cache_types, inputs.model.architecture
    facts, gpus, is_flash_off = inputs.facts, _gpus(inputs), given.flash_attention == "off"
    needed = facts.model_bytes + facts.projector_bytes + inputs.state.of(inputs.context)
    vram_mib = sum(gpu.total_mib for gpu in gpus)
    shortage = f"{format_bytes(needed)} is over 90% of the cards' {format_bytes(vram_mib * MIB)}"
    return first_obstacle(
        (facts.is_external, "external", "the preset is for a remote API"),
        (not inputs.engine_has("{none,layer,row,tensor}"), "unsupported", "this engine lacks it"),
        (given.has(_C.split_mode), "overridden", "--split-mode is already given"),
        (is_flash_off, "flash-attention", "it needs flash attention, which is off"),
        (given.samples_on_gpu, "backend-sampling", "it cannot work with --backend-sampling"),
        (set(types) - _UNQUANTISED, "cache-type", f"the KV cache is {'/'.join(types)}, not f16"),
        (inputs.placed_by_hand, "override", inputs.placed_by_hand),
        (inputs.kv_on_cpu, "kv-on-cpu", inputs.kv_on_cpu),
        (not inputs.knows_model, "unknown-model", "the model's header or size is unknown"),
        (architecture in _EXCLUDED_ARCHITECTURES, "architecture", f"{architecture} cannot use it"),
        (not _has_every_layer(inputs), "layers", "it needs every layer on the GPUs (NGL=all)"),
        (not inputs.context, "context", "it needs CTX to be a number of tokens"),
        (inputs.keys.side_slot, "side-slot", "SIDE_SLOT is on"),
        (inputs.is_speculating, "speculation", "it cannot work with speculation"),
        (not gpus, "unknown-cards", "the engine does not list the cards"),
        (not all(gpu.id.startswith("CUDA") for gpu in gpus), "not-cuda", "it needs CUDA cards"),
        (len(gpus) < 2, "one-card", "it needs two cards or more"),
        (not inputs.state.per_token, "unknown-state", "the KV cache's size is unknown"),
        (not fits_vram(needed, vram_mib), "vram", shortage),
    )


def _has_every_layer(inputs: Inputs) -> bool:
    is_flag = inputs.flags.has(_C.gpu_layers)
    layers = (inputs.flags if is_flag else inputs.keys).gpu_layers
    if isinstance(layers, str):
        return layers == "all" or not is_flag
    return layers == EVERY_LAYER or layers > inputs.model.blocks


def _gpus(inputs: Inputs) -> list[Device]:
    """Returns the GPUs to use, and none if the user names one that the engine does not list."""
    known = {device.id.lower(): device for device in inputs.facts.devices}
    names = [name.lower() for name in inputs.given.devices] or list(known)
    return [known[name] for name in names] if set(names) <= set(known) else []


def visible_gpus(inputs: Inputs) -> Decisions:
    yield from map(EngineVariable._make, visibility_variables(inputs.keys).items())


def visibility_variables(config: ModelConfig) -> dict[str, str]:
    if not config.visible_gpus:
        return {}
    # With this order the numbers are nvidia-smi's; CUDA's own is fastest first.
    return {"CUDA_VISIBLE_DEVICES": config.visible_gpus, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def launch_queues(inputs: Inputs) -> Decisions:
    asked = inputs.keys.cuda_launch_queues
    if inputs.inherited(_QUEUES) or asked == "off":
        return
    if asked in QUEUE_SCALES:
        yield EngineVariable(_QUEUES, asked)
        yield Note("launch-queues", f"CUDA's launch queues are scaled by {asked}.")
        return
    yield from inputs.unreadable(_C.cuda_launch_queues)
    if _is_pipelined(inputs):
        yield EngineVariable(_QUEUES, "4x")
        yield Note(
            "launch-queues-auto",
            "CUDA's launch queues are scaled by 4x, so the cards can work on a prompt together. "
            "CUDA_LAUNCH_QUEUES=off undoes it.",
        )


def _is_pipelined(inputs: Inputs) -> bool:
    listed = inputs.given.devices
    gpus = sum(name.upper().startswith("CUDA") for name in listed) if listed else inputs.facts.gpus
    return (
        gpus >= 2
        and not (inputs.placed_by_hand or inputs.kv_on_cpu)
        and inputs.split_mode == "layer"
        and inputs.asked_layers in ("auto", "all", EVERY_LAYER)
    )


def graph_optimisation(inputs: Inputs) -> Decisions:
    yield from inputs.unreadable(_C.cuda_graph_optimisation)
    if not inputs.keys.cuda_graph_optimisation or inputs.inherited(_GRAPHS):
        return
    if (mode := inputs.split_mode) in ("row", "tensor"):
        yield warning("graph-opt-split", f"CUDA_GRAPH_OPT is ignored with the split mode {mode}.")
    elif any("attn" in str(override) for override in inputs.given.tensor_overrides):
        text = "CUDA_GRAPH_OPT is ignored: -ot may put a layer's Q, K and V on different cards."
        yield warning("graph-opt-attention", text)
    else:
        yield EngineVariable(_GRAPHS, "1")
        text = "CUDA_GRAPH_OPT is experimental. Turn it off if the engine stops on a GGML_ASSERT."
        yield Note("graph-opt", text)


def offload_threshold(inputs: Inputs) -> int:
    """Returns the batch size from which weights in RAM are copied to the GPU to be used."""
    if (inherited := inputs.inherited(_OFFLOAD)).isdecimal():
        return int(inherited)
    return inputs.keys.offload_threshold or _ENGINE_OFFLOAD_THRESHOLD


def operation_offload(inputs: Inputs) -> Decisions:
    if inputs.inherited(_OFFLOAD):
        return
    yield from inputs.unreadable(_C.offload_threshold)
    if tokens := inputs.keys.offload_threshold:
        yield EngineVariable(_OFFLOAD, str(tokens))
        text = f"Batches under {tokens} tokens are computed on the CPU for weights in RAM."
        yield Note("offload-threshold", text)


def experts_by_hand(inputs: Inputs) -> Decisions:
    by_pattern = any("exps" in pattern for pattern in inputs.patterns_on_cpu)
    if inputs.model.largest("expert_count") and (by_pattern or inputs.experts_on_cpu):
        yield Note(
            "experts-by-hand",
            "Experts are placed by hand, so nothing moves them to make room. Before raising "
            "UBATCH, raise --n-cpu-moe, or leave the placement automatic.",
        )
