"""What stoker believes the engine's slots hold, and the steps that change it."""

from dataclasses import dataclass, field

from stoker.runtime.warm.callers import Caller
from stoker.runtime.warm.prompts import Prompt, Trace
from stoker.runtime.warm.snapshots import Snapshot

UNKNOWN = "?"
"""The scope of a slot that may hold anybody's tokens."""


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    scope: str
    is_cached: bool = True
    """False for `cache_prompt: false`."""
    may_be_saved: bool = True
    strays: bool = False
    """The engine gives it slots of its own choosing."""
    caller: Caller = field(default_factory=Caller)


@dataclass(frozen=True)
class Content:
    trace: Trace
    tokens: int
    prompt: Prompt | None = None
    """None if it was restored, and no request has run on it."""
    is_returning: bool = False
    """Its caller has come back to it before, and so is likely to again."""
    caller: Caller = field(default_factory=Caller)


@dataclass(eq=False)
class Slot:
    number: int
    scope: str | None = None
    """None while it is certainly empty."""
    content: Content | None = None
    is_unsaved: bool = False
    can_be_saved: bool = True
    """False if its caller forbade that, an attempt failed, or `content` is only a guess."""
    is_busy: bool = False
    used: int = 0

    @property
    def tokens(self) -> int:
        return self.content.tokens if self.content else 0

    def hold(self, scope: str | None, content: Content | None, is_unsaved: bool = False) -> None:
        self.scope, self.content, self.is_unsaved = scope, content, is_unsaved
        self.can_be_saved = True


@dataclass(frozen=True)
class Save:
    slot: Slot
    scope: str
    content: Content


@dataclass(frozen=True)
class Erase:
    slot: Slot


@dataclass(frozen=True)
class Restore:
    slot: Slot
    snapshot: Snapshot


Step = Save | Erase | Restore


@dataclass(frozen=True, eq=False)
class Admission:
    request: Request
    slot: Slot
    steps: tuple[Step, ...]
    """To be done in order, before the request is sent."""
    is_returning: bool
