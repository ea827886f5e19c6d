"""Shares one context between requests that run side by side. No I/O and no clock.

When slots share one cache, the engine fails every running request once they fill it together.
So each request reserves what it holds and a little more, and the youngest makes way in time.
Requests start in order of age and pause in the reverse, so the oldest is never paused.
"""

from dataclasses import dataclass

# A draft holds its cells while it is verified, and a step that accepts it writes them all.
_DRAFTS_AHEAD = 3


@dataclass(eq=False)
class Share:
    prompt_tokens: int | None = None
    """None until counted."""
    written: int = 0
    limit: int | None = None
    """The most tokens of reply that the caller allows."""
    choices: int = 1
    runs_alone: bool = False
    is_watched: bool = True
    """Without reports of its progress, all that it may write is reserved from the start."""
    is_running: bool = False


class Pool:
    def __init__(self, capacity: int, longest_draft: int = 0) -> None:
        self.capacity = capacity
        self.shares: list[Share] = []
        """Oldest first."""
        # The margin covers what the engine writes between a report and a pause taking effect.
        drafted = _DRAFTS_AHEAD * longest_draft
        self._margin = min(64, capacity // 16) + drafted
        self._bounded_reply = min(256, capacity // 8) + drafted

    def balance(self) -> list[Share]:
        """Starts and pauses shares, and returns those that changed."""
        running = [share for share in self.shares if share.is_running]
        changed = []
        while len(running) > 1 and not self._fits(running, self._margin):
            changed.append(running.pop())
        for share in [] if changed else [s for s in self.shares if not s.is_running]:
            if running and not self._fits([*running, share], self._bounded_reply):
                break
            running.append(share)
            changed.append(share)
        for share in changed:
            share.is_running = not share.is_running
        return changed

    def is_safe(self, share: Share) -> bool:
        """It will never be paused, whatever it and the older ones write."""
        with_older = self.shares[: self.shares.index(share) + 1]
        return len(with_older) == 1 or self._fits(with_older, self.capacity)

    def _fits(self, shares: list[Share], ahead: int) -> bool:
        return sum(self._reservation(share, ahead) for share in shares) <= self.capacity

    def _reservation(self, share: Share, ahead: int) -> int:
        if share.prompt_tokens is None or share.runs_alone:
            return self.capacity + 1
        reply = share.written + (ahead if share.is_watched else self.capacity)
        if share.limit is not None:
            reply = min(reply, share.limit)
        return share.prompt_tokens + share.choices * reply
