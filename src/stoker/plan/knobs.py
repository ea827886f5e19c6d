"""The settings that tuning may change. None of them alters what a model can read or writes."""

from collections.abc import Iterable
from dataclasses import dataclass

from stoker.facts.launch import Option
from stoker.facts.preset import Preset
from stoker.plan.choices import Choices
from stoker.plan.flags import Flags


@dataclass(frozen=True)
class Knob:
    flag: str
    keys: tuple[str, ...] = ()
    """The preset's keys for it."""
    also_set_by: tuple[str, ...] = ()
    """Other flags, and keys that may give no flag, with which the user decides it."""
    yields_to: tuple[str, ...] = ()
    """Other settings of the user's, beside which a tuned value is unwanted or unsafe."""

    def is_the_users(self, choices: Choices, preset: Preset) -> bool:
        return any(_is_set(name, choices, preset) for name in (self.flag, *self.also_set_by))

    def may_be_tuned(self, choices: Choices, preset: Preset) -> bool:
        return not self.is_the_users(choices, preset) and not any(
            _is_set(name, choices, preset) for name in self.yields_to
        )

    def covers(self, option: Option, flags: Flags) -> bool:
        return any(option.flag in flags.spellings(name) for name in (self.flag, *self.also_set_by))


_AFFINITY = ("--cpu-mask", "--cpu-range", "--cpu-mask-batch", "--cpu-range-batch")
_BY_HAND = ("--override-tensor", "--split-mode", "--main-gpu", "--rpc", "CUDA_VISIBLE_DEVICES")

THREADS = Knob("--threads", ("THREADS",), yields_to=_AFFINITY)
PREFILL_THREADS = Knob("--threads-batch", ("THREADS_BATCH",), yields_to=("--threads", *_AFFINITY))
MICRO_BATCH = Knob("--ubatch-size", ("UBATCH",))
BATCH = Knob("--batch-size", ("BATCH",))
# A quantised V cache and the tensor split both need it on.
FLASH_ATTENTION = Knob("--flash-attn", yields_to=("--cache-type-v", "--split-mode"))
REPACKING = Knob("--repack")
SPECULATION = Knob("--spec-type", ("SPEC",), ("SPEC", "--spec-default"), ("--model-draft",))
NGRAM_LENGTH = Knob("--spec-ngram-simple-size-m", yields_to=("--spec-type",))
DRAFT_LENGTH = Knob("--spec-draft-n-max", ("SPEC_N_MAX",))
PLACEMENT = Knob(
    "--device", ("NGL",), ("--gpu-layers", "--tensor-split", "--cpu-moe", "--n-cpu-moe"), _BY_HAND
)
OFFLOADING = Knob("--op-offload")

KNOBS = (
    *(THREADS, PREFILL_THREADS, PLACEMENT, OFFLOADING, FLASH_ATTENTION, REPACKING),
    *(MICRO_BATCH, BATCH, SPECULATION, NGRAM_LENGTH, DRAFT_LENGTH),
)


def by_knob(options: Iterable[Option], flags: Flags) -> dict[Knob, Option]:
    """The last option for each knob, in the order of `KNOBS`."""
    listed = list(options)
    return {k: o for k in KNOBS for o in listed if o.flag in flags.spellings(k.flag)}


def _is_set(name: str, choices: Choices, preset: Preset) -> bool:
    if not name.startswith("-"):
        return preset.get(name, "").strip().lower() not in ("", "auto")
    option = choices.get(name)
    return bool(option and option.source != "tuned" and not choices.is_open(name))
