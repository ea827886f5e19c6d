"""The preset rules for SPEC: drafts from an MTP head, from a small model, or from n-grams."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker.gguf.header import ModelFacts
from stoker.launch.config import Choice, ModelConfig, Setting, Source
from stoker.launch.preset.gpus import fit_disabled, offload_threshold
from stoker.launch.preset.inputs import Decisions, Inputs, Obstacle, first_obstacle, warning
from stoker.launch.preset.keys import MOST_DRAFTED
from stoker.notes import Note

_C = ModelConfig
MTP = "draft-mtp"
OLDEST_AUTOMATIC_BUILD = 11009
_HEADS_SET_UP_BY_HAND = ("eagle3", "dflash")
_NGRAM_SETTINGS = {
    _C.ngram_mod_match: 24,
    _C.ngram_mod_min_length: 48,
    _C.ngram_mod_length: MOST_DRAFTED,
}


class Drafter(NamedTuple):
    kind: str
    path: str = ""
    """Empty for the model's own head."""


def speculation(inputs: Inputs) -> Decisions:
    mode = inputs.keys.speculation
    if inputs.keys.draft_name and inputs.facts.draft.is_main_model:
        text = "MODEL_DRAFT is ignored: it is the model itself, whose own head drafts. Remove it."
        yield warning("draft-is-model", text)
    if notes := inputs.unreadable(_C.speculation):
        yield from notes
    elif mode in ("", "off"):
        if has_separate_draft(inputs):
            yield warning("draft-unused", "MODEL_DRAFT is ignored while SPEC is off. Use SPEC=mtp.")
    elif inputs.speculates_by_hand:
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


def synthetic_drafts(inputs: Inputs) -> Decisions:
    given = inputs.given
    if choice := given.choice(_C.synthetic_draft_length) or given.choice(_C.synthetic_draft_rates):
        yield warning(
            "spec-synthetic",
            f"{choice.flag} accepts drafted tokens at random, so answers are not the model's. "
            "Remove it unless you are measuring.",
        )


def has_separate_draft(inputs: Inputs) -> bool:
    return bool(inputs.keys.draft_name) and not inputs.facts.draft.is_main_model


def find_drafter(inputs: Inputs) -> Drafter | Obstacle:
    draft = inputs.facts.draft
    if has_separate_draft(inputs):
        if draft.path and draft.header:
            return drafter_of(inputs, draft.header, draft.path)
        cause = f" ({draft.error.rstrip('.')})" if draft.error else ""
        text = f"MODEL_DRAFT={inputs.keys.draft_name} cannot be read{cause}"
        return Obstacle("draft-missing", text)
    if inputs.facts.header is None:
        return Obstacle("unknown-model", "the model's header is unknown")
    if not inputs.facts.header.has_mtp_head:
        return Obstacle("no-head", "the model has no MTP head (MODEL_DRAFT can name one)")
    return drafter_of(inputs, inputs.facts.header, "")


def drafter_of(inputs: Inputs, header: ModelFacts, path: str) -> Drafter | Obstacle:
    if header.has_mtp_head:
        if inputs.engine_has(MTP) and inputs.engine_has("--spec-draft-n-max"):
            return Drafter(MTP, path)
        return Obstacle("unsupported", f"this engine has no {MTP}")
    if (kind := header.architecture) in _HEADS_SET_UP_BY_HAND:
        return Obstacle("draft-kind", f"an {kind} head needs -md and --spec-type in EXTRA_ARGS")
    if not (inputs.engine_has("--spec-type") and inputs.engine_has("draft-simple")):
        return Obstacle("unsupported", "this engine has no draft-simple")
    return Drafter("draft-simple", path)


def draft_length(inputs: Inputs) -> Decisions:
    return inputs.passed_on(_C.draft_length)


def _refusal(inputs: Inputs, obstacle: Obstacle) -> Note:
    return obstacle.note("spec", f"SPEC={inputs.keys.speculation} is refused")


def _ngram_obstacle(inputs: Inputs) -> Obstacle | None:
    flag, on_cpu = "--spec-ngram-mod-n-match", inputs.weights_on_cpu
    draft_flag = inputs.flag_starting("--spec-draft-")
    # Verifying a draft is one batch of its tokens and one more.
    copies_weights = on_cpu and offload_threshold(inputs) <= MOST_DRAFTED + 1
    copying = f"{on_cpu}, and every draft would copy that to the GPU (try OP_OFFLOAD_MIN_BATCH=128)"
    return first_obstacle(
        (not inputs.engine_has(flag), "ngram-unsupported", f"this engine has no {flag}"),
        (draft_flag and inputs.keys.speculation == "ngram", "draft-flag", f"{draft_flag} is given"),
        (copies_weights, "weights-on-cpu", copying),
    )


def _kinds(inputs: Inputs, *kinds: str) -> Choice[tuple[str, ...]]:
    return inputs.honour(_C.draft_kinds, kinds, key=_C.speculation)


def _ngrams_alone(inputs: Inputs) -> Decisions:
    yield _kinds(inputs, "ngram-mod")
    yield from _ngram_settings(inputs)
    yield Note("spec-ngram", "Text that repeats the context is drafted, which helps most in code.")


def _ngram_settings(inputs: Inputs) -> Decisions:
    for setting, value in _NGRAM_SETTINGS.items():
        yield Choice(setting, value, Source.RULE, "long drafts, from long matches only")
    if inputs.model.has_ssm:
        yield Note(
            "spec-ngram-hybrid",
            "On a hybrid model each n-gram draft copies the recurrent state: compare whole turns.",
        )


def _unused_by_ngrams(inputs: Inputs) -> Decisions:
    both = "with SPEC=ngram. SPEC=mtp+ngram uses both."
    if has_separate_draft(inputs):
        yield warning("draft-unused", f"MODEL_DRAFT is ignored {both}")
    elif inputs.facts.header and inputs.facts.header.has_mtp_head:
        yield Note("spec-head-unused", f"The model's MTP head is idle {both}")
    tuning: tuple[Setting[Any], ...] = (_C.draft_length, _C.draft_sampling)
    if inputs.keys.has(*tuning) or any(map(inputs.unreadable, tuning)):
        yield warning("spec-tuning-unused", "SPEC_N_MAX and SPEC_SAMPLING do not apply to n-grams.")


def _head_and_ngrams(inputs: Inputs) -> Decisions:
    found = find_drafter(inputs)
    if isinstance(found, Drafter) and found.kind == MTP:
        yield from _drafting(inputs, found, with_ngrams=True)
        return
    cause = found.text if isinstance(found, Obstacle) else "MODEL_DRAFT is not an MTP head"
    yield warning("spec-ngram-only", f"Only n-grams draft: {cause}.")
    yield from _ngrams_alone(inputs)


def _drafter_alone(inputs: Inputs) -> Decisions:
    found, is_automatic = find_drafter(inputs), inputs.keys.speculation == "auto"
    if isinstance(found, Obstacle):
        # Most models have no head, and `auto` asks for one only where there is one.
        if not (is_automatic and found.code == "no-head"):
            yield _refusal(inputs, found)
    elif is_automatic and (obstacle := _automatic_obstacle(inputs)):
        yield _refusal(inputs, obstacle)
    else:
        yield from _drafting(inputs, found, with_ngrams=False)


def _automatic_obstacle(inputs: Inputs) -> Obstacle | None:
    facts, disabled = inputs.facts, fit_disabled(inputs)
    is_old = facts.engine_build < OLDEST_AUTOMATIC_BUILD
    minds_projector = inputs.has_projector and not facts.drafts_beside_projector
    obstacle = first_obstacle(
        (inputs.model.architecture == "qwen4exp", "architecture", "qwen4exp is left out"),
        (disabled, "fit-disabled", f"--fit cannot make room for the draft, since {disabled}"),
        (inputs.given.devices, "devices", "the devices are chosen by hand"),
        (not inputs.context, "context", "it needs CTX to be a number of tokens"),
        (minds_projector, "projector", "a projector is loaded"),
        (is_old, "old-build", f"it needs an official build, {OLDEST_AUTOMATIC_BUILD} or later"),
        (facts.speculation_failure, "failed-before", facts.speculation_failure),
    )
    return obstacle and obstacle._replace(text=f"{obstacle.text} (SPEC=mtp insists)")


def _drafting(inputs: Inputs, drafter: Drafter, *, with_ngrams: bool) -> Decisions:
    if drafter.path:
        yield inputs.honour(_C.draft_model, drafter.path, key=_C.draft_name)
    yield _kinds(inputs, drafter.kind, *(("ngram-mod",) if with_ngrams else ()))
    if with_ngrams:
        yield from _ngram_settings(inputs)
    yield from draft_length(inputs)
    yield from _draft_sampling(inputs)
    source = "An MTP head" if drafter.kind == MTP else inputs.keys.draft_name
    yield Note("spec-draft", f"{source} drafts tokens, which takes memory. SPEC=off stops it.")
    if disabled := fit_disabled(inputs):
        yield warning(
            "spec-draft-unplaced",
            f"--fit makes no room for the draft, since {disabled}. If VRAM runs out, place it "
            "with -devd and -ngld.",
        )


def _draft_sampling(inputs: Inputs) -> Decisions:
    if not inputs.engine_has("--spec-draft-sampling") or inputs.given.has(_C.draft_sampling):
        return
    if objection := next(_objections(inputs), None):
        yield objection
        yield Choice(_C.draft_sampling, "greedy", Source.RULE, "SPEC_SAMPLING is not possible")
    else:
        yield inputs.as_written(_C.draft_sampling)


def _objections(inputs: Inputs) -> Iterator[Note]:
    yield from inputs.unreadable(_C.draft_sampling)
    if (asked := inputs.keys.draft_sampling) == "greedy":
        return
    if inputs.keys.speculation == "auto":
        yield warning("spec-sampling-auto", "SPEC_SAMPLING is ignored with SPEC=auto. Use mtp.")
    if not inputs.engine_has(asked):
        yield inputs.unsupported(_C.draft_sampling, f"{asked} drafts")
    if _has_stateful_sampler(inputs.flags):
        yield warning(
            "spec-sampling-stateful",
            "SPEC_SAMPLING is ignored: mirostat and adaptive-p would learn from rejected tokens.",
        )


def _has_stateful_sampler(flags: ModelConfig) -> bool:
    def value(*names: str) -> str:
        return "".join(flags.unread(*names)[-1:])

    return (
        value("--mirostat") not in ("", "0")
        or "adaptive_p" in value("--samplers").lower().replace("-", "_")
        or "a" in value("--sampling-seq", "--sampler-seq")
    )
