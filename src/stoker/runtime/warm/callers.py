"""Whose conversation a request belongs to."""

import hashlib
from contextvars import ContextVar
from typing import NamedTuple

LOCAL = "local"
"""The owner wherever no key is asked for."""


class Caller(NamedTuple):
    owner: str = LOCAL
    allows_saving: bool = True


_ANYBODY = Caller()
caller = ContextVar("caller", default=_ANYBODY)
"""Set where the key is checked. It follows a request through every dialect to the engine."""


def owner_of(key: str) -> str:
    return hashlib.sha256(f"stoker owner {key}".encode()).hexdigest()[:32]
