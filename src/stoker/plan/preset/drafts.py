"""What drafts tokens for speculation: the model's own MTP head, a separate head, a small model."""

from collections.abc import Iterator
from typing import NamedTuple

from stoker.facts.launch import Option
from stoker.facts.preset import Shape
from stoker.facts.reports import Note
from stoker.plan.preset.inputs import Decisions, Inputs, Obstacle, positive, warning

MOST_DRAFTED = 64
MTP = "draft-mtp"
_HEADS_SET_UP_BY_HAND = ("eagle3", "dflash")


class Drafter(NamedTuple):
    spec_type: str
    path: str = ""
    """Empty for the model's own head."""


def has_separate_draft(inputs: Inputs) -> bool:
    return bool(inputs.key("MODEL_DRAFT")) and not inputs.facts.draft.is_main_model


def find_drafter(inputs: Inputs) -> Drafter | Obstacle:
    if has_separate_draft(inputs):
        return _separate_drafter(inputs)
    if inputs.facts.shape is None:
        return Obstacle("unknown-model", "the model's header is unknown")
    if not inputs.shape.has_mtp_head:
        return Obstacle("no-head", "the model has no MTP head (MODEL_DRAFT can name one)")
    return _head(inputs, "")


def _separate_drafter(inputs: Inputs) -> Drafter | Obstacle:
    draft, name = inputs.facts.draft, inputs.key("MODEL_DRAFT")
    if not draft.path or draft.shape is None:
        cause = f" ({draft.error.rstrip('.')})" if draft.error else ""
        return Obstacle("draft-missing", f"MODEL_DRAFT={name} cannot be read{cause}")
    return drafter_of(inputs, draft.shape, draft.path)


def drafter_of(inputs: Inputs, shape: Shape, path: str) -> Drafter | Obstacle:
    if shape.has_mtp_head:
        return _head(inputs, path)
    if (kind := shape.architecture) in _HEADS_SET_UP_BY_HAND:
        return Obstacle("draft-kind", f"an {kind} head needs -md and --spec-type in EXTRA_ARGS")
    if not (inputs.engine_has("--spec-type") and inputs.engine_has("draft-simple")):
        return Obstacle("unsupported", "this engine has no draft-simple")
    return Drafter("draft-simple", path)


def _head(inputs: Inputs, path: str) -> Drafter | Obstacle:
    if inputs.engine_has(MTP) and inputs.engine_has("--spec-draft-n-max"):
        return Drafter(MTP, path)
    return Obstacle("unsupported", f"this engine has no {MTP}")


def draft_length(inputs: Inputs) -> Decisions:
    flag, length = "--spec-draft-n-max", positive(inputs.key("SPEC_N_MAX"))
    if not inputs.key("SPEC_N_MAX") or inputs.is_given(flag, "SPEC_DRAFT_N_MAX"):
        return
    if not 1 <= length <= MOST_DRAFTED:
        yield inputs.bad_value("SPEC_N_MAX", f"1 to {MOST_DRAFTED} tokens")
    elif inputs.engine_has(flag):
        yield inputs.option(flag, "SPEC_N_MAX", length)
    else:
        yield inputs.unsupported("SPEC_N_MAX", flag)


def draft_sampling(inputs: Inputs) -> Decisions:
    flag = "--spec-draft-sampling"
    if not inputs.engine_has(flag) or inputs.is_given(flag, "SPEC_DRAFT_SAMPLING"):
        return
    asked = inputs.keyword("SPEC_SAMPLING")
    if asked and (objection := next(_sampling_objections(inputs, asked), None)):
        yield objection
        yield Option(flag, ("greedy",), "planner", f"SPEC_SAMPLING={asked} is not possible")
    else:
        yield inputs.option(flag, "SPEC_SAMPLING", asked or "greedy")


def _sampling_objections(inputs: Inputs, asked: str) -> Iterator[Note]:
    if asked == "greedy":
        return
    if asked != "probabilistic":
        yield inputs.bad_value("SPEC_SAMPLING", "greedy or probabilistic")
    if inputs.keyword("SPEC") == "auto":
        yield warning("spec-sampling-auto", "SPEC_SAMPLING is ignored with SPEC=auto. Use mtp.")
    if not inputs.engine_has(asked):
        yield inputs.unsupported("SPEC_SAMPLING", f"{asked} drafts")
    if _has_stateful_sampler(inputs):
        yield warning(
            "spec-sampling-stateful",
            "SPEC_SAMPLING is ignored: mirostat and adaptive-p would learn from rejected tokens.",
        )


def _has_stateful_sampler(inputs: Inputs) -> bool:
    extra = inputs.extra
    return (
        extra.value("--mirostat") not in ("", "0")
        or "adaptive_p" in extra.value("--samplers").lower().replace("-", "_")
        or "a" in extra.value("--sampling-seq", "--sampler-seq")
    )
