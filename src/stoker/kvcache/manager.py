"""Decides what each launch does for warm conversations, and gives its engine the flags for it.

When one launch may use another's snapshots. The engine checks only the shape of a state.
"""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stoker.kvcache.allocator import Conversations
from stoker.kvcache.slots import Costs
from stoker.kvcache.transfers import Call, SnapshotStore, Transfers
from stoker.launch.config import Choice, ModelConfig, Source
from stoker.launch.flags import Option, read_flags
from stoker.launch.plan import LaunchPlan
from stoker.launch.render import render
from stoker.models.in_place import file_signature, identity_of
from stoker.notes import Note
from stoker.scheduler.launch import Launch
from stoker.settings import Settings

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


def key_of(launch: Launch) -> str:
    planned, model = launch.plan, launch.model
    flags, environment = read_flags(planned.engine.help), {**os.environ, **planned.env}
    options = [
        option
        for option, _ in render(planned.config.for_launch())
        if not any(map(_IRRELEVANT.fullmatch, flags.spellings(option.flag)))
    ]
    # Such a model's identity is its size and time, which a copy over it can preserve.
    in_place = model.weights if model.origin in ("file", "hf-cache") else ()
    rewrites = [path.stat().st_ctime_ns for path in in_place]
    parts = (
        model.identity,
        rewrites,
        planned.engine.identity,
        # They decide what `--flash-attn auto` comes to, and so the layout of the values.
        [device.name for device in planned.devices if device.use.kv],
        1 if planned.is_unified else planned.slots,
        [environment.get(name) for name in _VARIABLES],
        [(o.flag, *o.values, *_files(o)) for o in sorted(options, key=lambda o: o.flag)],
    )
    return identity_of(map(str, parts))[:32]


def _files(option: Option) -> Iterator[str]:
    """Projectors, adapters, control vectors and drafts, also in lists of `FILE:SCALE`."""
    for value in option.values:
        for item in dict.fromkeys((value, *value.split(","))):
            for name in (item, item.rpartition(":")[0]):
                with contextlib.suppress(OSError, ValueError):
                    if Path(name).is_file():
                        yield file_signature(Path(name))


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


@dataclass(frozen=True)
class CacheSetup:
    launch: Launch
    vault: SnapshotStore | None
    key: str
    separates: bool
    isolates: bool
    """Whether the slots serve several keys, or several scales of adapters."""

    def conversations(self, call: Call) -> Conversations | None:
        """None leaves the slots to the engine."""
        if not (self.vault or self.isolates):
            return None
        planned, model = self.launch.plan, self.launch.model
        costs = Costs(planned.use.kv / planned.context, planned.use.recurrent // planned.slots)
        transfers = Transfers(self.vault, self.key, model, call, costs) if self.vault else None
        return Conversations(planned, call, costs, transfers, self.separates, self.isolates)


class CacheManager:
    """One for a server."""

    def __init__(self, settings: Settings, has_several_owners: bool) -> None:
        """Knowing of several owners now spares the reload that a second one would cause."""
        self.vault = SnapshotStore(settings)
        self._persists = settings.cache and settings.cache_size > 0 and settings.cache_expiry > 0
        self._has_several_owners = has_several_owners
        self._first_owner: str | None = None

    def meets_second_owner(self, owner: str) -> bool:
        """True once, for a caller whom no engine that was launched so far may serve."""
        self._first_owner = self._first_owner or owner
        if self._has_several_owners or owner == self._first_owner:
            return False
        log.info("A second key is in use. Models are loaded again, to keep conversations apart")
        self._has_several_owners = True
        return True

    def arrange(self, launch: Launch, *, is_dry_run: bool = False) -> CacheSetup:
        """Returns the launch with the flags that stoker's handling of the KV cache needs."""
        plan, config = launch.plan, launch.plan.config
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
        vault, key = (self.vault, key_of(replace(launch, plan=plan))) if persists else (None, "")
        needed = _needed(vault.folder.path if vault else None, isolates)
        plan = plan.putting(*(choice for choice in needed if config.supports(choice.setting)))
        return CacheSetup(replace(launch, plan=plan), vault, key, separates, isolates)

    def _has_folder(self) -> bool:
        try:
            self.vault.folder.create()
        except OSError as error:
            log.warning("Conversations are not being saved: %s. Check the folder.", error)
            return False
        return True


def _needed(folder: Path | None, isolates: bool) -> Iterator[Choice[Any]]:
    if folder:
        yield Choice(
            _C.snapshot_folder, str(folder), Source.STOKER, "where conversations are saved"
        )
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
