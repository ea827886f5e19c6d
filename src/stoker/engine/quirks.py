"""Corrections to the engine's replies."""

from stoker.scheduler.instance import Json


def without_text(chunk: Json) -> Json:
    """A limit of 0 only fills the cache, yet the engine writes one token."""
    choices = chunk.get("choices", [chunk])
    for holder in (choice.get("delta", choice) for choice in choices):
        holder.update({k: "" for k in ("content", "reasoning_content", "text") if holder.get(k)})
    return chunk


def without_echo(reply: Json, body: Json) -> Json:
    """An unstreamed reply repeats the assistant's message that it continues; a stream does not."""
    last = body["messages"][-1]
    begun = last.get("content")
    if last.get("role") == "assistant" and isinstance(begun, str) and not body.get("echo"):
        for message in (choice["message"] for choice in reply["choices"]):
            message["content"] = (message.get("content") or "").removeprefix(begun)
    return reply
