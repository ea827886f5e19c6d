"""Decides how each launch's KV cache is kept, and gives its engine the flags for that."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stoker.files import file_signature, identity_of
from stoker.kvcache.allocator import SlotAllocator
from stoker.kvcache.slots import Costs
from stoker.kvcache.snapshots import FEWEST_CHECKPOINTS
from stoker.kvcache.transfers import EngineCall, SnapshotStore, Transfers
from stoker.launch.config import Choice, ModelConfig, Source
from stoker.launch.flags import Option, read_flags
from stoker.launch.plan import LaunchPlan, render
from stoker.models.model import Model
from stoker.notes import Note
from stoker.settings import Settings

log = logging.getLogger("stoker")

_C = ModelConfig
# How many drafts from such a table are accepted shows what others wrote.
_DRAFTS_WITH_A_TABLE = ("ngram-mod", "ngram-map-k", "ngram-map-k4v", "ngram-cache")
_DRAFTS_LEFT_OUT = Note(
    "speculation-private",
    "N-gram drafts that remember earlier requests are off, since several keys use this server. "
    "Choose --spec-type ngram-simple, or let the keys share with CACHE_ISOLATE=off.",
    "warning",
)
# What cannot change the meaning of a saved state. Any other flag, known or not, is in the key.
_IRRELEVANT = re.compile(
    r"""--(no-)?(
        model | alias | ctx-size | parallel | kv-unified | u?batch-size | keep | context-shift
        | threads.* | cpu-.* | poll.* | prio.* | numa | load-mode | mmap | mlock | repack | warmup
        | (n-)?gpu-layers | (n-)?cpu-moe | tensor-split | main-gpu | fit.*
        | cache-(ram|idle-slots) | (ctx-)?checkpoint.* | spec-(type|ngram-.*|draft-[np]-.*)
        | log-.* | verbos.* | metrics | slots | (web)?ui | timeout
        | jinja | chat-template.* | reasoning.* | predict | seed | temp | top-.* | min-p | typical.*
        | repeat-.* | (presence|frequency)-penalty | dry-.* | mirostat.* | xtc-.*
    )""",
    re.VERBOSE,
)
_VARIABLES = ("LLAMA_ATTN_ROT_DISABLE",)


@dataclass(frozen=True)
class CacheSetup:
    """How one launch's KV cache is kept."""

    model: Model
    plan: LaunchPlan
    """The launch's plan, with the flags that this needs."""
    store: SnapshotStore | None
    key: str
    separates: bool
    """Whether each key has its own snapshots."""
    isolates: bool
    """Whether the slots serve several keys, or several scales of adapters."""

    def allocator(self, call: EngineCall) -> SlotAllocator | None:
        """Returns None where the slots can be left to the engine."""
        if not (self.store or self.isolates):
            return None
        plan, model, store, key = self.plan, self.model, self.store, self.key
        fixed = plan.checkpoint * (1 + FEWEST_CHECKPOINTS)
        costs = Costs(plan.use.kv / plan.padded_context, fixed, has_checkpoints=fixed > 0)
        transfers = Transfers(store, key, model, call, costs, self.isolates) if store else None
        return SlotAllocator(plan, call, costs, transfers, self.separates, self.isolates)


class CacheManager:
    """Holds what all of a server's launches share: the snapshots, and who has called."""

    def __init__(self, settings: Settings, has_several_owners: bool) -> None:
        """With `has_several_owners`, engines isolate from the start, which spares a reload."""
        self.store = SnapshotStore(settings)
        self._persists = settings.cache and settings.cache_size > 0 and settings.cache_expiry > 0
        self._has_several_owners = has_several_owners
        self._first_owner: str | None = None

    def requires_reload(self, owner: str) -> bool:
        """Notes a request's owner, and returns True once: when a second one first appears.

        The engines that were launched for one owner have a prompt cache that serves anybody.
        """
        self._first_owner = self._first_owner or owner
        if self._has_several_owners or owner == self._first_owner:
            return False
        log.info("A second key is in use. Models are loaded again, to keep conversations apart")
        self._has_several_owners = True
        return True

    def configure(self, model: Model, plan: LaunchPlan, *, is_dry_run: bool = False) -> CacheSetup:
        """Returns the setup for a launch. Unless it is a dry run, the folder is created."""
        config = plan.config
        generates = plan.facts.kind == "generation"
        separates = generates and config.isolates_keys
        persists = (
            generates
            and self._persists
            and config.saves_snapshots
            and config.supports(_C.snapshot_folder)
            and (is_dry_run or self._has_folder())
        )
        has_several_owners = separates and self._has_several_owners
        isolates = has_several_owners or (generates and config.has_adapters)
        if has_several_owners:
            plan = _without_shared_drafts(plan)
        store, key = (self.store, _snapshot_key(model, plan)) if persists else (None, "")
        needed = _needed(store.folder.path if store else None, isolates)
        plan = plan.putting(*(choice for choice in needed if config.supports(choice.setting)))
        return CacheSetup(model, plan, store, key, separates, isolates)

    def _has_folder(self) -> bool:
        try:
            self.store.folder.create()
        except OSError as error:
            log.warning("Conversations are not being saved: %s. Check the folder.", error)
            return False
        return True


def _needed(folder: Path | None, isolates: bool) -> Iterator[Choice[Any]]:
    if folder:
        reason = "where conversations are saved"
        yield Choice(_C.snapshot_folder, str(folder), Source.STOKER, reason)
    if isolates:
        # In the embedded engine (b11549) the RAM cache also serves a prefix at any LoRA scale.
        reason = "it would serve one key's prompt to another"
        yield Choice[int | None](_C.cache_ram, 0, Source.STOKER, reason)
        yield Choice(_C.slot_similarity, 0.0, Source.STOKER, "the chosen slot would show who asked")
    if folder or isolates:
        yield Choice(_C.empties_idle_slots, False, Source.STOKER, "stoker chooses the slots")


def _without_shared_drafts(plan: LaunchPlan) -> LaunchPlan:
    config = plan.config
    kinds = tuple(kind for kind in config.draft_kinds if kind not in _DRAFTS_WITH_A_TABLE)
    if kinds == config.draft_kinds and not config.default_drafts:
        return plan
    if given := config.choice(_C.draft_kinds):
        config = config.put(replace(given, value=kinds or ("none",)))
    notes = tuple(note for note in plan.notes if not note.code.startswith("spec-ngram"))
    return replace(plan, config=config.without(_C.default_drafts), notes=(*notes, _DRAFTS_LEFT_OUT))


def _snapshot_key(model: Model, plan: LaunchPlan) -> str:
    """Returns a key that is equal for launches that may use each other's snapshots.

    The engine checks only the shape of a state. A change here orphans users' saved conversations.
    """
    flags, environment = read_flags(plan.engine.help), {**os.environ, **plan.env}
    options = [
        option
        for option, _ in render(plan.config.for_launch())
        if not any(map(_IRRELEVANT.fullmatch, flags.spellings(option.flag)))
    ]
    # Such a model's identity is its size and time, which a copy over it can preserve.
    in_place = model.weights if model.origin in ("file", "hf-cache") else ()
    rewrites = [path.stat().st_ctime_ns for path in in_place]
    parts = (
        model.identity,
        rewrites,
        plan.engine.identity,
        # They decide what `--flash-attn auto` comes to, and so the layout of the values.
        [device.name for device in plan.devices if device.use.kv],
        1 if plan.is_unified else plan.slots,
        [environment.get(name) for name in _VARIABLES],
        [(o.flag, *o.values, *_files(o)) for o in sorted(options, key=lambda o: o.flag)],
    )
    return identity_of(map(str, parts))[:32]


def _files(option: Option) -> Iterator[str]:
    """Yields the signature of each file that a flag names, also in lists of `FILE:SCALE`."""
    for value in option.values:
        for item in dict.fromkeys((value, *value.split(","))):
            for name in (item, item.rpartition(":")[0]):
                with contextlib.suppress(OSError, ValueError):
                    if Path(name).is_file():
                        yield file_signature(Path(name))
