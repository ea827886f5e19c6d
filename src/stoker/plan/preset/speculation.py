"""SPEC: drafting tokens ahead for the model to verify, which leaves its output unchanged."""

from stoker.facts.launch import Option
from stoker.facts.reports import Note
from stoker.plan.preset import drafts, placement
from stoker.plan.preset.environment import offload_threshold
from stoker.plan.preset.inputs import (
    SWITCHED_OFF,
    Decisions,
    Inputs,
    Obstacle,
    first_obstacle,
    warning,
)

MODES = ("auto", "mtp", "ngram", "mtp+ngram", "ngram+mtp")
_NGRAM_SETTINGS = {
    "--spec-ngram-mod-n-match": 24,
    "--spec-ngram-mod-n-min": 48,
    "--spec-ngram-mod-n-max": drafts.MOST_DRAFTED,
}
_MANUAL_FLAGS = (
    *("--spec-type", "--spec_type", "-md", "--model-draft", "--spec-draft-model"),
    *("-hfd", "-hfrd", "--spec-draft-hf", "--hf-repo-draft", "--spec-default"),
)
_MANUAL_VARIABLES = ("SPEC_TYPE", "SPEC_DRAFT_MODEL", "SPEC_DRAFT_HF_REPO")
OLDEST_AUTOMATIC_BUILD = 11009


def is_speculating(inputs: Inputs) -> bool:
    """A mistyped mode counts, though it drafts nothing."""
    return not _is_off(inputs) or _is_manual(inputs)


def _is_off(inputs: Inputs) -> bool:
    return inputs.keyword("SPEC") in ("", *SWITCHED_OFF)


def _is_manual(inputs: Inputs) -> bool:
    return (
        inputs.extra.has(*_MANUAL_FLAGS)
        or bool(inputs.extra.starting("--spec-ngram-", "--spec_ngram_"))
        or any(map(inputs.variable, _MANUAL_VARIABLES))
    )


def speculation(inputs: Inputs) -> Decisions:
    mode = inputs.keyword("SPEC")
    if inputs.key("MODEL_DRAFT") and inputs.facts.draft.is_main_model:
        text = "MODEL_DRAFT is ignored: it is the model itself, whose own head drafts. Remove it."
        yield warning("draft-is-model", text)
    if _is_off(inputs):
        if drafts.has_separate_draft(inputs):
            yield warning("draft-unused", "MODEL_DRAFT is ignored while SPEC is off. Use SPEC=mtp.")
    elif mode not in MODES:
        yield inputs.bad_value("SPEC", "off, auto, mtp, ngram or mtp+ngram")
    elif _is_manual(inputs):
        yield warning("spec-overridden", "SPEC is ignored: speculation is already set up by hand.")
    elif "ngram" in mode and (obstacle := _ngram_obstacle(inputs)):
        yield _refusal(inputs, obstacle)
    elif mode == "ngram":
        yield from _ngrams_alone(inputs)
        yield from _unused_by_ngrams(inputs)
    elif "ngram" in mode:
        yield from _head_and_ngrams(inputs)
    else:
        yield from _drafter_alone(inputs)


def _refusal(inputs: Inputs, obstacle: Obstacle) -> Note:
    text = f"SPEC={inputs.key('SPEC')} is refused: {obstacle.text}."
    return warning(f"spec-{obstacle.code}", text)


def _ngram_obstacle(inputs: Inputs) -> Obstacle | None:
    flag, on_cpu = "--spec-ngram-mod-n-match", placement.weights_on_cpu(inputs)
    draft_flag = inputs.extra.starting("--spec-draft-", "--spec_draft_")
    # Verifying a draft is one batch of its tokens and one more.
    copies_weights = on_cpu and offload_threshold(inputs) <= drafts.MOST_DRAFTED + 1
    copying = f"{on_cpu}, and every draft would copy that to the GPU (try OP_OFFLOAD_MIN_BATCH=128)"
    return first_obstacle(
        (not inputs.engine_has(flag), "ngram-unsupported", f"this engine has no {flag}"),
        (draft_flag and inputs.keyword("SPEC") == "ngram", "draft-flag", f"{draft_flag} is given"),
        (copies_weights, "weights-on-cpu", copying),
    )


def _ngrams_alone(inputs: Inputs) -> Decisions:
    yield inputs.option("--spec-type", "SPEC", "ngram-mod")
    yield from _ngram_settings(inputs)
    yield Note("spec-ngram", "Text that repeats the context is drafted, which helps most in code.")


def _ngram_settings(inputs: Inputs) -> Decisions:
    for flag, value in _NGRAM_SETTINGS.items():
        yield Option(flag, (str(value),), "planner", "long drafts, from long matches only")
    if inputs.shape.is_hybrid:
        yield Note(
            "spec-ngram-hybrid",
            "On a hybrid model each n-gram draft copies the recurrent state: compare whole turns.",
        )


def _unused_by_ngrams(inputs: Inputs) -> Decisions:
    both = "with SPEC=ngram. SPEC=mtp+ngram uses both."
    if drafts.has_separate_draft(inputs):
        yield warning("draft-unused", f"MODEL_DRAFT is ignored {both}")
    elif inputs.shape.has_mtp_head:
        yield Note("spec-head-unused", f"The model's MTP head is idle {both}")
    if inputs.key("SPEC_N_MAX") or inputs.key("SPEC_SAMPLING"):
        yield warning("spec-tuning-unused", "SPEC_N_MAX and SPEC_SAMPLING do not apply to n-grams.")


def _head_and_ngrams(inputs: Inputs) -> Decisions:
    found = drafts.find_drafter(inputs)
    if isinstance(found, drafts.Drafter) and found.spec_type == drafts.MTP:
        yield from _drafting(inputs, found, with_ngrams=True)
        return
    cause = found.text if isinstance(found, Obstacle) else "MODEL_DRAFT is not an MTP head"
    yield warning("spec-ngram-only", f"Only n-grams draft: {cause}.")
    yield from _ngrams_alone(inputs)


def _drafter_alone(inputs: Inputs) -> Decisions:
    found, is_automatic = drafts.find_drafter(inputs), inputs.keyword("SPEC") == "auto"
    if isinstance(found, Obstacle):
        # Most models have no head, and `auto` asks for one only where there is one.
        if not (is_automatic and found.code == "no-head"):
            yield _refusal(inputs, found)
    elif is_automatic and (obstacle := _automatic_obstacle(inputs)):
        yield _refusal(inputs, obstacle)
    else:
        yield from _drafting(inputs, found, with_ngrams=False)


def _automatic_obstacle(inputs: Inputs) -> Obstacle | None:
    facts, disabled = inputs.facts, placement.fit_disabled(inputs)
    is_old = facts.engine_build < OLDEST_AUTOMATIC_BUILD
    obstacle = first_obstacle(
        (inputs.shape.architecture == "qwen4exp", "architecture", "qwen4exp is left out"),
        (disabled, "fit-disabled", f"--fit cannot make room for the draft, since {disabled}"),
        (placement.device_list(inputs), "devices", "the devices are chosen by hand"),
        (not inputs.fixed_context, "context", "it needs CTX to be a number of tokens"),
        (inputs.has_projector, "projector", "a projector is loaded"),
        (is_old, "old-build", f"it needs an official build, {OLDEST_AUTOMATIC_BUILD} or later"),
        (facts.speculation_failure, "failed-before", facts.speculation_failure),
    )
    return obstacle and obstacle._replace(text=f"{obstacle.text} (SPEC=mtp insists)")


def _drafting(inputs: Inputs, drafter: drafts.Drafter, *, with_ngrams: bool) -> Decisions:
    if drafter.path:
        yield inputs.option("-md", "MODEL_DRAFT", drafter.path)
    spec_type = f"{drafter.spec_type},ngram-mod" if with_ngrams else drafter.spec_type
    yield inputs.option("--spec-type", "SPEC", spec_type)
    if with_ngrams:
        yield from _ngram_settings(inputs)
    yield from drafts.draft_length(inputs)
    yield from drafts.draft_sampling(inputs)
    source = "An MTP head" if drafter.spec_type == drafts.MTP else inputs.key("MODEL_DRAFT")
    yield Note("spec-draft", f"{source} drafts tokens, which takes memory. SPEC=off stops it.")
    if disabled := placement.fit_disabled(inputs):
        yield warning(
            "spec-draft-unplaced",
            f"--fit makes no room for the draft, since {disabled}. If VRAM runs out, place it "
            "with -devd and -ngld.",
        )
