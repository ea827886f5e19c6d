"""Decides what each launch does for warm conversations, and gives its engine the flags for it."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stoker.facts.reports import Note
from stoker.launch.config import Choice, ModelConfig, Source
from stoker.launch.plan import LaunchPlan
from stoker.runtime.launch import Launch
from stoker.runtime.warm.callers import caller
from stoker.runtime.warm.conversations import Conversations
from stoker.runtime.warm.costs import Costs
from stoker.runtime.warm.identity import key_of
from stoker.runtime.warm.transfers import Call, Transfers
from stoker.runtime.warm.vault import Vault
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


@dataclass(frozen=True)
class Arrangement:
    launch: Launch
    vault: Vault | None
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


class Warmth:
    """One for a server."""

    def __init__(self, settings: Settings, has_several_owners: bool) -> None:
        """Knowing of several owners now spares the reload that a second one would cause."""
        self.vault = Vault(settings)
        self._persists = settings.cache and settings.cache_size > 0 and settings.cache_expiry > 0
        self._has_several_owners = has_several_owners
        self._first_owner: str | None = None

    def meets_second_owner(self) -> bool:
        """True once, for a caller whom no engine that was launched so far may serve."""
        owner = caller.get().owner
        self._first_owner = self._first_owner or owner
        if self._has_several_owners or owner == self._first_owner:
            return False
        log.info("A second key is in use. Models are loaded again, to keep conversations apart")
        self._has_several_owners = True
        return True

    def arrange(self, launch: Launch, *, is_dry_run: bool = False) -> Arrangement:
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
        return Arrangement(replace(launch, plan=plan), vault, key, separates, isolates)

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
