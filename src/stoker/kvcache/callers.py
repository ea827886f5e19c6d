"""Whose conversation a request belongs to, and the topics by which it can be forgotten.

Each conversation falls under several topics: its model, its weights, its owner and its own id.
Their spelling is stored, in the marks that forgetting leaves.
"""

import hashlib
import time
from collections.abc import Mapping
from typing import NamedTuple

from stoker.models.names import plain_name

LOCAL = "local"
"""The owner wherever no key is asked for."""
CONVERSATION_HEADER = "X-Stoker-Conversation"
"""A client names its conversation with it, so that it can have it forgotten later."""
EVERYTHING = "everything"
"""The topic of all conversations."""


class Caller(NamedTuple):
    """Who sent a request, and what may be kept of it."""

    owner: str
    allows_saving: bool = True
    """False for `Cache-Control: no-store`."""
    conversation: str = ""
    """The `label_of` the client's id for it, if it gave one."""
    asked_at: float = time.time()
    """When the request arrived, in Unix seconds. The default is earlier than any request."""

    @classmethod
    def of(cls, owner: str, headers: Mapping[str, str]) -> "Caller":
        allows_saving = "no-store" not in headers.get("Cache-Control", "").lower()
        named = headers.get(CONVERSATION_HEADER)
        return cls(owner, allows_saving, label_of(named) if named else "", time.time())


def owner_of(key: str) -> str:
    return hashlib.sha256(f"stoker owner {key}".encode()).hexdigest()[:32]


def label_of(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:32]


def of_model(name: str) -> str:
    return f"model {plain_name(name)}"


def of_weights(identity: str) -> str:
    return f"weights {identity}"


def of_owner(owner: str) -> str:
    return f"owner {owner}"


def of_conversation(label: str, owner: str | None = None) -> str:
    """Without an owner, the topic covers that conversation under every key."""
    return f"conversation {label} of {owner or 'anybody'}"


def covering(model: str, weights: str, owner: str, conversation: str) -> set[str]:
    """Returns all the topics that a conversation falls under."""
    topics = {EVERYTHING, of_model(model), of_weights(weights), of_owner(owner)}
    if conversation:
        topics |= {of_conversation(conversation), of_conversation(conversation, owner)}
    return topics
