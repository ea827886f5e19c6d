"""Whose conversation a request belongs to."""

import hashlib
import time
from collections.abc import Mapping
from contextvars import ContextVar
from typing import NamedTuple

LOCAL = "local"
"""The owner wherever no key is asked for."""
CONVERSATION_HEADER = "X-Stoker-Conversation"
"""A client names its conversation with it, so that it can have it forgotten later."""


class Caller(NamedTuple):
    owner: str = LOCAL
    allows_saving: bool = True
    conversation: str = ""
    """The `label_of` the client's id for it, if it gave one."""
    asked_at: float = time.time()
    """When the request arrived, in Unix seconds. The default is earlier than any request."""

    @classmethod
    def of(cls, owner: str, headers: Mapping[str, str]) -> "Caller":
        allows_saving = "no-store" not in headers.get("Cache-Control", "").lower()
        named = headers.get(CONVERSATION_HEADER)
        return cls(owner, allows_saving, label_of(named) if named else "", time.time())


_ANYBODY = Caller()
caller = ContextVar("caller", default=_ANYBODY)
"""Set where the key is checked. It follows a request through every dialect to the engine."""


def owner_of(key: str) -> str:
    return hashlib.sha256(f"stoker owner {key}".encode()).hexdigest()[:32]


def label_of(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:32]
