"""The names by which conversations can be forgotten. Each conversation falls under several."""

from stoker.runtime.catalog import plain_name

EVERYTHING = "everything"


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
    topics = {EVERYTHING, of_model(model), of_weights(weights), of_owner(owner)}
    if conversation:
        topics |= {of_conversation(conversation), of_conversation(conversation, owner)}
    return topics
