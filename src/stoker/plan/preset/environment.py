"""Variables for the CUDA back end. One that the engine already inherits is left as it is."""

from stoker.facts.reports import Note
from stoker.plan.preset import placement
from stoker.plan.preset.inputs import Decisions, Inputs, Variable, integer, positive, warning

QUEUE_SCALES = ("0.25x", "0.5x", "2x", "4x")
LARGEST_OFFLOAD_THRESHOLD = 2**20
_ENGINE_OFFLOAD_THRESHOLD = 32
_QUEUES = "CUDA_SCALE_LAUNCH_QUEUES"
_GRAPHS = "GGML_CUDA_GRAPH_OPT"
_OFFLOAD = "GGML_OP_OFFLOAD_MIN_BATCH"


def visible_devices(inputs: Inputs) -> Decisions:
    if cards := inputs.key("CUDA_VISIBLE_DEVICES"):
        yield Variable("CUDA_VISIBLE_DEVICES", cards)
        # So that the numbers are nvidia-smi's; CUDA's own order is fastest first.
        yield Variable("CUDA_DEVICE_ORDER", "PCI_BUS_ID")


def launch_queues(inputs: Inputs) -> Decisions:
    asked = inputs.keyword("CUDA_LAUNCH_QUEUES")
    if inputs.inherited(_QUEUES) or asked == "off":
        return
    if asked in QUEUE_SCALES:
        yield Variable(_QUEUES, asked)
        yield Note("launch-queues", f"CUDA's launch queues are scaled by {asked}.")
        return
    if asked not in ("", "auto"):
        yield inputs.bad_value("CUDA_LAUNCH_QUEUES", f"{', '.join(QUEUE_SCALES)}, auto or off")
    if _is_pipelined(inputs):
        yield Variable(_QUEUES, "4x")
        yield Note(
            "launch-queues-auto",
            "CUDA's launch queues are scaled by 4x, so the cards can work on a prompt together. "
            "CUDA_LAUNCH_QUEUES=off undoes it.",
        )


def _is_pipelined(inputs: Inputs) -> bool:
    listed = placement.device_list(inputs)
    gpus = sum(name.upper().startswith("CUDA") for name in listed) if listed else inputs.facts.gpus
    return (
        gpus >= 2
        and not placement.override(inputs)
        and not placement.kv_on_cpu(inputs)
        and placement.split_mode(inputs) in ("", "layer")
        and placement.asked_layers(inputs) in ("", "auto", "all", placement.EVERY_LAYER)
    )


def graph_optimisation(inputs: Inputs) -> Decisions:
    asked, mode = inputs.keyword("CUDA_GRAPH_OPT"), placement.split_mode(inputs)
    if asked not in ("", "on", "off"):
        yield inputs.bad_value("CUDA_GRAPH_OPT", "on or off")
    if asked != "on" or inputs.inherited(_GRAPHS):
        return
    if mode in ("row", "tensor"):
        yield warning("graph-opt-split", f"CUDA_GRAPH_OPT is ignored with the split mode {mode}.")
    elif any("attn" in override for override in placement.tensor_overrides(inputs)):
        text = "CUDA_GRAPH_OPT is ignored: -ot may put a layer's Q, K and V on different cards."
        yield warning("graph-opt-attention", text)
    else:
        yield Variable(_GRAPHS, "1")
        text = "CUDA_GRAPH_OPT is experimental. Turn it off if the engine stops on a GGML_ASSERT."
        yield Note("graph-opt", text)


def offload_threshold(inputs: Inputs) -> int:
    """The batch size from which weights in RAM are copied to the GPU to be used."""
    inherited = integer(inputs.inherited(_OFFLOAD))
    if inherited is not None:
        return inherited
    return _asked_threshold(inputs) or _ENGINE_OFFLOAD_THRESHOLD


def _asked_threshold(inputs: Inputs) -> int:
    tokens = positive(inputs.key("OP_OFFLOAD_MIN_BATCH"))
    return tokens if tokens <= LARGEST_OFFLOAD_THRESHOLD else 0


def operation_offload(inputs: Inputs) -> Decisions:
    if not inputs.key("OP_OFFLOAD_MIN_BATCH") or inputs.inherited(_OFFLOAD):
        return
    if not (tokens := _asked_threshold(inputs)):
        yield inputs.bad_value("OP_OFFLOAD_MIN_BATCH", "a number of tokens, such as 128")
    else:
        yield Variable(_OFFLOAD, str(tokens))
        text = f"Batches under {tokens} tokens are computed on the CPU for weights in RAM."
        yield Note("offload-threshold", text)
