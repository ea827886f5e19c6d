"""Decides what each launch does for warm conversations, and gives its engine the flags for it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from stoker.plan.arguments import FALSY
from stoker.plan.flags import read_flags
from stoker.plan.preset.inputs import SWITCHED_OFF
from stoker.runtime.launch import Launch
from stoker.runtime.warm.callers import caller
from stoker.runtime.warm.conversations import Conversations, has_adapters
from stoker.runtime.warm.costs import Costs
from stoker.runtime.warm.drafts import without_shared_drafts
from stoker.runtime.warm.identity import key_of
from stoker.runtime.warm.transfers import Call, Transfers
from stoker.runtime.warm.vault import Vault
from stoker.settings import Settings

log = logging.getLogger("stoker")

_FOLDER_FLAG = "--slot-save-path"
# Or the engine would empty idle slots whenever a request starts. Its older name is last.
_KEEP_IDLE_FLAGS = ("--no-cache-idle-slots", "--no-clear-idle")
# The RAM cache serves a prefix to anybody, and in the embedded engine (b11549) at any LoRA scale.
# A slot chosen by similarity shows its number.
_ZERO_FOR_SEVERAL = ("--cache-ram", "--slot-prompt-similarity")


@dataclass(frozen=True)
class Arrangement:
    launch: Launch
    vault: Vault | None
    key: str
    separates: bool
    isolates: bool
    """Whether the slots serve several keys, or several scales of adapters."""

    @property
    def arguments(self) -> list[str]:
        """They follow the plan's, and so win."""
        flags, words = read_flags(self.launch.planned.engine.help), []
        if self.vault:
            words += [_FOLDER_FLAG, str(self.vault.folder.path)]
        if self.isolates:
            words += [word for flag in _ZERO_FOR_SEVERAL if flag in flags for word in (flag, "0")]
        if self.vault or self.isolates:
            words += [flag for flag in _KEEP_IDLE_FLAGS if flag in flags][:1]
        return words

    def conversations(self, call: Call) -> Conversations | None:
        """None leaves the slots to the engine."""
        if not (self.vault or self.isolates):
            return None
        planned, model = self.launch.planned, self.launch.model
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

    def arrange(self, launch: Launch, preset: Mapping[str, str]) -> Arrangement:
        keys, planned = {**launch.model.settings, **preset}, launch.planned
        generates = planned.facts.kind == "generation"
        separates = generates and not _is_off(keys, "CACHE_ISOLATE")
        persists = (
            generates
            and self._persists
            and not _is_off(keys, "SLOT_PERSIST")
            and _FOLDER_FLAG in read_flags(planned.engine.help)
            and self._has_folder()
        )
        has_several_owners = separates and self._has_several_owners
        isolates = has_several_owners or (generates and has_adapters(planned))
        if has_several_owners:
            launch = replace(launch, planned=without_shared_drafts(planned))
        vault, key = (self.vault, key_of(launch)) if persists else (None, "")
        return Arrangement(launch, vault, key, separates, isolates)

    def _has_folder(self) -> bool:
        try:
            self.vault.folder.create()
        except OSError as error:
            log.warning("Conversations are not being saved: %s. Check the folder.", error)
            return False
        return True


def _is_off(keys: Mapping[str, str], name: str) -> bool:
    return keys.get(name, "").strip().lower() in (*FALSY, *SWITCHED_OFF)
