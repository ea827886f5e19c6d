"""What a finished plan drafts with, and the same plan with less of that."""

from dataclasses import replace

from stoker.facts.launch import LaunchPlan, Option, Probabilities
from stoker.facts.reports import Note
from stoker.plan.choices import Choices
from stoker.plan.flags import read_flags

_NGRAM_FLAGS = "--spec-ngram-"
# For each kind of n-gram, the flag that bounds a draft and the engine's default for it.
_LONGEST_NGRAM_DRAFT = {
    "ngram-simple": ("--spec-ngram-simple-size-m", 48),
    "ngram-map-k": ("--spec-ngram-map-k-size-m", 48),
    "ngram-map-k4v": ("--spec-ngram-map-k4v-size-m", 48),
    "ngram-mod": ("--spec-ngram-mod-n-max", 64),
    "ngram-cache": ("", 8),
}
_LONGEST_MODEL_DRAFT = ("--spec-draft-n-max", 3)
# Older engines give every drafted token a probability of 1, and no --help says when that ended.
# An engine that lists this kind of draft is known to be past it.
_REPORTS_DRAFTED_LOGITS = "draft-lilicorr"
_DESCRIBE_DRAFTING = ("spec-draft", "spec-draft-unplaced", "spec-ngram", "spec-ngram-hybrid")


def draft_kinds(choices: Choices) -> list[str]:
    kinds = [kind for kind in choices.values("--spec-type") if kind != "none"]
    is_implied = choices.get("--model-draft") and not choices.get("--spec-type")
    return ["draft-simple"] if is_implied else kinds


def longest_draft(choices: Choices) -> int:
    bounds = (_LONGEST_NGRAM_DRAFT.get(kind, _LONGEST_MODEL_DRAFT) for kind in draft_kinds(choices))
    return max((max(choices.number(*bound), 1) for bound in bounds), default=0)


def choices_of(launch: LaunchPlan) -> Choices:
    return Choices(launch.plan.options, read_flags(launch.engine.help))


def is_drafting(launch: LaunchPlan) -> bool:
    return bool(draft_kinds(choices_of(launch)))


def has_drafter(launch: LaunchPlan) -> bool:
    """A head or a second model, which unlike n-grams has to be loaded."""
    return any(kind not in _LONGEST_NGRAM_DRAFT for kind in draft_kinds(choices_of(launch)))


def drafting_options(launch: LaunchPlan) -> list[Option]:
    flags = read_flags(launch.engine.help)
    return [
        option
        for option in launch.plan.options
        if any(
            name.startswith("--spec-") or "-draft" in name for name in flags.spellings(option.flag)
        )
    ]


def spoils(launch: LaunchPlan, wanted: Probabilities) -> bool:
    """No engine reports a drafted token's probability after sampling."""
    is_reported = wanted == "logits" and _REPORTS_DRAFTED_LOGITS in launch.engine.help
    return wanted != "none" and not is_reported and is_drafting(launch)


def without_speculation(launch: LaunchPlan, note: Note) -> LaunchPlan:
    return _with_drafting(launch, [], note)


def after_failure(launch: LaunchPlan, cause: str) -> LaunchPlan:
    """One step back: n-grams stay if there is a head or a draft model to take the blame."""
    ngrams = [kind for kind in draft_kinds(choices_of(launch)) if kind in _LONGEST_NGRAM_DRAFT]
    kept, left = [], "Speculation is off"
    if ngrams and has_drafter(launch):
        left = "Speculation uses n-grams only"
        kept = [Option("--spec-type", (",".join(ngrams),), "auto", "what is left after a failure")]
        kept += [o for o in drafting_options(launch) if o.flag.startswith(_NGRAM_FLAGS)]
    tried = ",".join(draft_kinds(choices_of(launch)))
    text = f"{left}, because the model failed to load with {tried}. {cause}"
    return _with_drafting(launch, kept, Note("speculation-failed", text, "warning"))


def _with_drafting(launch: LaunchPlan, options: list[Option], note: Note) -> LaunchPlan:
    dropped = drafting_options(launch)
    outdated = (*_DESCRIBE_DRAFTING, note.code)
    plan = replace(
        launch.plan,
        options=(*(option for option in launch.plan.options if option not in dropped), *options),
        notes=(*(old for old in launch.plan.notes if old.code not in outdated), note),
    )
    devices = tuple(replace(device, use=replace(device.use, draft=0)) for device in launch.devices)
    return replace(launch, plan=plan, devices=devices)
