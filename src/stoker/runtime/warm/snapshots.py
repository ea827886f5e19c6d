"""What is known of a saved slot, and which saved slots must go. No I/O and no clock."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from stoker.runtime.warm.prompts import Trace
from stoker.runtime.warm.topics import covering


@dataclass(frozen=True)
class Snapshot:
    id: str
    model: str
    weights: str
    """The model's `identity`."""
    key: str
    """Equal for launches that compute the same state from the same tokens."""
    scope: str
    """Who may use it, and with which adapters."""
    tokens: int
    size: int
    token_seconds: float
    """What computing one token took."""
    lifetime: float | None
    """Seconds from its last use; None for ever."""
    trace: Trace = field(repr=False)
    checksum: str = ""
    used_at: float = 0
    author: str = ""
    """The owner who asked, also where all keys share one scope. Older records lack it."""
    conversation: str = ""

    @property
    def owner(self) -> str:
        return self.scope.partition(" ")[0]

    @property
    def topics(self) -> set[str]:
        return covering(self.model, self.weights, self.author or self.owner, self.conversation)

    def has_expired(self, now: float) -> bool:
        return self.lifetime is not None and now - self.used_at > self.lifetime


def surplus(
    snapshots: Iterable[Snapshot], budget: int, lifetime: float, now: float
) -> list[Snapshot]:
    """The expired, and the least recently used until the others fit the budget."""
    going, total = [], 0
    for snapshot in sorted(snapshots, key=lambda each: -each.used_at):
        has_expired = snapshot.has_expired(now) or now - snapshot.used_at > lifetime
        total += 0 if has_expired else snapshot.size
        if has_expired or total > budget:
            going.append(snapshot)
    return going
