"""Where weights and cache go, and whether the engine's --fit is free to decide it.

A function that finds a cause gives it in words, and "" when there is none.
"""

import re

from stoker.facts.launch import Option
from stoker.facts.reports import Note
from stoker.plan.arguments import FALSY, TRUTHY
from stoker.plan.preset.inputs import Decisions, Inputs, first_obstacle, integer, warning

EVERY_LAYER = "999"
FIT_TARGET = re.compile(r"[0-9]{1,7}(?: *[,/] *[0-9]{1,7}){0,7}")
_SMALLEST_MARGIN_MIB = 1024
_LAYER_HELP_LENGTH = 400


def split_mode(inputs: Inputs) -> str:
    return "tensor" if inputs.is_tensor_mode else inputs.given("-sm", "SPLIT_MODE").lower()


def device_list(inputs: Inputs) -> list[str]:
    return [item.strip() for item in inputs.given("-dev", "DEVICE").split(",") if item.strip()]


def tensor_overrides(inputs: Inputs) -> list[str]:
    """Each is `PATTERN=DEVICE`."""
    values = (*inputs.extra.values("-ot"), inputs.variable("OVERRIDE_TENSOR"))
    return [item for value in values for item in value.split(",") if item]


def cpu_overrides(inputs: Inputs) -> list[str]:
    overrides = tensor_overrides(inputs)
    return [o for o in overrides if o.partition("=")[2].strip().upper().startswith("CPU")]


def experts_on_cpu(inputs: Inputs) -> str:
    if inputs.extra.has("-cmoe") or inputs.variable("CPU_MOE").lower() in TRUTHY:
        return "--cpu-moe keeps weights on the CPU"
    for flag, variable in (("--n-cpu-moe", "N_CPU_MOE"), ("--n-cpu-ffn", "N_CPU_FFN")):
        if {*inputs.extra.values(flag), inputs.variable(variable)} - {"", "0"}:
            return f"{flag} keeps weights on the CPU"
    return ""


def override(inputs: Inputs) -> str:
    by_pattern = "-ot places tensors by hand" if inputs.is_given("-ot", "OVERRIDE_TENSOR") else ""
    return experts_on_cpu(inputs) or by_pattern


def kv_on_cpu(inputs: Inputs) -> str:
    if flag := inputs.extra.last("-kvo", "-nkvo"):
        is_on_cpu = flag == "-nkvo"
    else:
        is_switched_off = inputs.variable("KV_OFFLOAD").lower() in FALSY
        is_on_cpu = is_switched_off or bool(inputs.variable("NO_KV_OFFLOAD"))
    return "the KV cache is kept on the CPU" if is_on_cpu else ""


def asked_layers(inputs: Inputs) -> str:
    key = inputs.keyword("NGL")
    fallback = inputs.variable("N_GPU_LAYERS") if key == "auto" else key
    return (inputs.extra.value("-ngl") or fallback).lower()


def weights_on_cpu(inputs: Inputs) -> str:
    """By the user's choice: a model that is merely too big for the card does not count."""
    if cause := experts_on_cpu(inputs) or kv_on_cpu(inputs):
        return cause
    if cpu_overrides(inputs):
        return "-ot keeps weights on the CPU"
    layers, blocks = integer(asked_layers(inputs)), inputs.shape.block_count
    if layers is None or layers == int(EVERY_LAYER) or layers > blocks > 0:
        return ""
    return f"only {layers} layers go to the GPU"


def fit_disabled(inputs: Inputs) -> str:
    planned = _layer_option(inputs)
    layers = (
        inputs.extra.value("-ngl")
        or (planned.values[0] if planned else inputs.variable("N_GPU_LAYERS"))
    ).lower()
    mode = split_mode(inputs)
    causes = (
        "--fit is off" if inputs.given("-fit", "FIT").lower() in FALSY else "",
        f"-ngl is {layers}" if layers not in ("", "auto", "-1") else "",
        "--tensor-split is given" if inputs.is_given("-ts", "TENSOR_SPLIT") else "",
        override(inputs),
        f"the split mode is {mode}" if mode in ("row", "tensor") else "",
    )
    return next(filter(None, causes), "")


def gpu_layers(inputs: Inputs) -> Decisions:
    if option := _layer_option(inputs):
        yield option
        if inputs.key("NGL") == EVERY_LAYER and option.values == ("auto",):
            yield Note(
                "ngl-auto",
                "NGL=999 became -ngl auto, as this engine measures free VRAM itself. "
                "NGL=all forces every layer onto the GPU.",
            )


def _layer_option(inputs: Inputs) -> Option | None:
    if inputs.extra.has("-ngl"):
        return None
    if inputs.is_tensor_mode:
        return Option("-ngl", ("all",), "planner", "tensor mode needs every layer on the GPUs")
    if inputs.keyword("NGL") == "auto":
        return None
    if inputs.key("NGL") in ("", EVERY_LAYER):
        return inputs.option("-ngl", "NGL", "auto" if _places_layers(inputs) else EVERY_LAYER)
    return inputs.option("-ngl", "NGL")


def _places_layers(inputs: Inputs) -> bool:
    text = inputs.facts.help
    start = next((text.index(flag) for flag in ("--n-gpu-layers", "-ngl") if flag in text), None)
    entry = "" if start is None else text[start : start + _LAYER_HELP_LENGTH]
    return "--load-mode" in text or "'auto'" in entry


def fit_target(inputs: Inputs) -> Decisions:
    text = inputs.key("FIT_TARGET")
    if not text:
        return
    if not FIT_TARGET.fullmatch(text):
        yield inputs.bad_value("FIT_TARGET", "MiB for each of up to 8 cards, such as 1024,2048")
        return
    disabled = fit_disabled(inputs)
    if obstacle := first_obstacle(
        (not inputs.engine_has("--fit-target"), "unsupported", "this engine has no --fit-target"),
        (inputs.is_given("-fitt", "FIT_TARGET"), "overridden", "--fit-target is already given"),
        (not inputs.fixed_context, "context", "--fit could shrink a context that is not fixed"),
        (disabled, "fit-disabled", f"--fit places nothing, since {disabled}"),
    ):
        yield warning(f"fit-target-{obstacle.code}", f"FIT_TARGET is ignored: {obstacle.text}.")
        return
    asked = [int(number) for number in re.findall("[0-9]+", text)]
    margins = ",".join(str(max(margin, _SMALLEST_MARGIN_MIB)) for margin in asked)
    yield inputs.option("--fit-target", "FIT_TARGET", margins)
    yield Note("fit-target", f"The engine leaves {margins} MiB free, card by card in its order.")
    if min(asked) < _SMALLEST_MARGIN_MIB:
        yield Note("fit-target-raised", f"Margins under {_SMALLEST_MARGIN_MIB} MiB were raised.")
