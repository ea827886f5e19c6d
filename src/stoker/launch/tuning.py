"""The settings that `stoker tune` may change, its stored profiles, and when a plan takes them.

None of the settings alters what a model answers.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from stoker import hardware
from stoker.engine.info import Engine
from stoker.engine.registry import Engines
from stoker.errors import StokerError
from stoker.files import load_record, save_record
from stoker.launch.candidates import Candidate, Candidates
from stoker.launch.config import Choice, ModelConfig, Setting, Source, draft_kinds, longest_draft
from stoker.launch.flags import NO_FLAGS, Option
from stoker.launch.plan import as_option
from stoker.launch.sources import from_flags
from stoker.launch.speculation import NGRAMS
from stoker.models.in_place import tuning_folder
from stoker.models.model import Model
from stoker.notes import Note
from stoker.settings import Settings

_C = ModelConfig
_AFFINITY = ("-C", "--cpu-mask", "-Cr", "--cpu-range")
_BATCH_AFFINITY = ("-Cb", "--cpu-mask-batch", "-Crb", "--cpu-range-batch")

_FORMAT = 1
_PATTERN = "profile-*.json"


@dataclass(frozen=True)
class Knob:
    """A setting that may be tuned, unless the user has decided it."""

    setting: Setting[Any]
    flag: str
    """The spelling under which a profile stores it."""
    also_set_by: tuple[Setting[Any], ...] = ()
    """Other settings with which the user decides it."""
    yields_to: tuple[Setting[Any], ...] = ()
    """Other settings of the user's, beside which a tuned value is unwanted or unsafe."""
    yields_to_affinity: bool = False

    @property
    def settings(self) -> tuple[Setting[Any], ...]:
        return (self.setting, *self.also_set_by)

    def is_the_users(self, config: ModelConfig) -> bool:
        return any(_is_set(setting, config) for setting in self.settings)

    def may_be_tuned(self, config: ModelConfig) -> bool:
        is_pinned = self.yields_to_affinity and config.unread(*_AFFINITY, *_BATCH_AFFINITY)
        return not is_pinned and not any(
            _is_set(setting, config) for setting in (*self.settings, *self.yields_to)
        )


THREADS = Knob(_C.threads, "--threads", yields_to_affinity=True)
PREFILL_THREADS = Knob(
    _C.prefill_threads, "--threads-batch", yields_to=(_C.threads,), yields_to_affinity=True
)
MICRO_BATCH = Knob(_C.micro_batch, "--ubatch-size")
BATCH = Knob(_C.batch, "--batch-size")
# A quantised V cache and the tensor split both need it on.
FLASH_ATTENTION = Knob(_C.flash_attention, "--flash-attn", yields_to=(_C.value_type, _C.split_mode))
REPACKING = Knob(_C.repack, "--repack")
SPECULATION = Knob(
    _C.draft_kinds, "--spec-type", (_C.speculation, _C.default_drafts), (_C.draft_model,)
)
NGRAM_LENGTH = Knob(_C.ngram_length, "--spec-ngram-simple-size-m", yields_to=(_C.draft_kinds,))
DRAFT_LENGTH = Knob(_C.draft_length, "--spec-draft-n-max")
PLACEMENT = Knob(
    _C.devices,
    "--device",
    (_C.gpu_layers, _C.tensor_split, _C.all_experts_on_cpu, _C.cpu_experts),
    (_C.tensor_overrides, _C.split_mode, _C.main_gpu, _C.workers, _C.visible_gpus),
)
OFFLOADING = Knob(_C.op_offload, "--op-offload")
KNOBS = (
    *(THREADS, PREFILL_THREADS, PLACEMENT, OFFLOADING, FLASH_ATTENTION, REPACKING),
    *(MICRO_BATCH, BATCH, SPECULATION, NGRAM_LENGTH, DRAFT_LENGTH),
)
_TAKE_NO_MEMORY = (THREADS, PREFILL_THREADS, OFFLOADING)
_KINDS_OF_DRAFT = {NGRAM_LENGTH: NGRAMS, DRAFT_LENGTH: "draft-"}


def by_knob(choices: Iterable[Choice[Any]]) -> dict[Knob, Choice[Any]]:
    """Returns the last choice for each knob, in the order of `KNOBS`."""
    last = {choice.setting: choice for choice in choices}
    return {knob: last[knob.setting] for knob in KNOBS if knob.setting in last}


def _is_set(setting: Setting[Any], config: ModelConfig) -> bool:
    choice = config.choice(setting)
    if choice is None or choice.source is Source.TUNED or config.is_automatic(setting):
        return False
    return bool(setting.flags) or choice.value != "auto"


def apply_tuned(
    candidates: Candidates, chosen: Candidate, tuned: Iterable[Choice[Any]], *, is_shrunk: bool
) -> Candidate:
    """Puts measured values in place of automatic ones, where they cost the launch nothing else.

    The context is chosen before this, so that no tuned value can make it smaller.
    """
    for knob, choice in by_knob(tuned).items():
        if not _is_wanted(knob, choice, candidates, chosen.config):
            continue
        config = _with(knob, choice, chosen.config)
        if knob in _TAKE_NO_MEMORY:
            chosen = replace(chosen, config=config)
            continue
        revised = None if is_shrunk else candidates.best(config, chosen.params.ctx_size)
        if revised and _loses_nothing(revised, chosen, candidates):
            chosen = replace(revised, notes=chosen.notes)
        else:
            words = " ".join(as_option(choice).words)
            text = f"The tuned {words} is left out: it does not fit this time."
            chosen = replace(chosen, notes=(*chosen.notes, Note("tuned-value-unused", text)))
    return chosen


def _is_wanted(
    knob: Knob, choice: Choice[Any], candidates: Candidates, config: ModelConfig
) -> bool:
    if not (config.supports(knob.setting) and knob.may_be_tuned(config)):
        return False
    kinds = draft_kinds(config)
    if knob is PLACEMENT:
        known = {"none", *(card.id for card in candidates.facts.machine.gpus)}
        return known.issuperset(choice.value)
    if knob is SPECULATION:  # It may take a kind away, but not add one that was ruled out.
        return set(kinds).issuperset(draft_kinds(config.put(choice)))
    if knob in _KINDS_OF_DRAFT:
        return any(kind.startswith(_KINDS_OF_DRAFT[knob]) for kind in kinds)
    return True


def _with(knob: Knob, choice: Choice[Any], config: ModelConfig) -> ModelConfig:
    if knob is THREADS and choice.value != config.threads:
        config = config.choose(_C.prefill_threads, config.threads, "prefill is tuned apart")
    config = config.put(choice)
    if knob is SPECULATION and not draft_kinds(config):
        return config.only(
            lambda c: not (c.source is Source.AUTO and c.setting.flags.startswith("--spec-"))
        )
    return config


def _loses_nothing(revised: Candidate, chosen: Candidate, candidates: Candidates) -> bool:
    ours, theirs = revised.params, chosen.params
    has_same_gpus = revised.placement.gpus == chosen.placement.gpus
    moves_weights = (
        revised.placement.layers < chosen.placement.layers
        or revised.placement.cpu_experts > chosen.placement.cpu_experts
    )
    drafted = ours.slots * (longest_draft(revised.config) + 1)
    return (
        revised.fits
        and (ours.ctx_size, ours.slots) == (theirs.ctx_size, theirs.slots)
        and revised.is_reduced <= chosen.is_reduced
        and not (moves_weights and (has_same_gpus or revised.is_spilled))
        # The tokens of a picture may have to fit one micro-batch, and all slots' drafts one batch.
        and not (candidates.facts.projector and ours.ubatch < theirs.ubatch)
        and drafted <= min(revised.config.batch, ours.ctx_size)
    )


@dataclass(frozen=True)
class TunedValue:
    flag: str
    values: tuple[str, ...]
    gain: float


@dataclass(frozen=True)
class BetterEngine:
    name: str
    identity: str
    gain: float


@dataclass(frozen=True)
class Profile:
    values: tuple[TunedValue, ...] = ()
    better_engine: BetterEngine | None = None
    """That engine has a profile of its own."""

    @property
    def choices(self) -> tuple[Choice[Any], ...]:
        options = (Option(v.flag, v.values, f"measured {v.gain:.2f}x as fast") for v in self.values)
        return from_flags(options, Source.TUNED, NO_FLAGS).choices


class Profiles:
    """One model's profiles for this hardware. Those for other hardware lie beside them."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._settings = settings
        self._folder = tuning_folder(settings.paths, model.identity)

    def exist(self) -> bool:
        return any(self._folder.glob(_PATTERN))

    def load(self, engine: Engine) -> Profile:
        return load_record(self._path(engine), Profile, _FORMAT) or Profile()

    def save(self, engine: Engine, profile: Profile) -> None:
        save_record(self._path(engine), profile, _FORMAT)

    def clear(self) -> int:
        """Deletes the profiles, and returns how many there were."""
        paths = list(self._folder.glob(_PATTERN))
        for path in paths:
            path.unlink(missing_ok=True)
        return len(paths)

    def better_engine(self, profile: Profile) -> Engine | None:
        """Returns it only if the user names no engine, and it is still what was measured."""
        better = profile.better_engine
        if better is None or self._settings.engine:
            return None
        try:
            engine = Engines(self._settings).get(better.name)
        except StokerError:
            return None
        return engine if engine.identity == better.identity else None

    @cached_property
    def _hardware(self) -> str:
        """The key leaves RAM out, since every launch checks that the tuned values fit."""
        found = hardware.detect()
        gpus = [(gpu.name, 0 if gpu.integrated else gpu.total_bytes) for gpu in found.gpus]
        return ascii((found.cpu.name, found.cpu.cores, sorted(found.cpu.simd), gpus))

    def _path(self, engine: Engine) -> Path:
        kernels = "" if engine.kernels.are_stock else f" {engine.kernels.name}"
        key = hashlib.sha256(f"{engine.identity} {self._hardware}{kernels}".encode()).hexdigest()
        return self._folder / _PATTERN.replace("*", key[:24])
