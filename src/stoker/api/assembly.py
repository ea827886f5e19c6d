"""A whole reply, put together from a streamed one.

Some engines, the embedded one among them, go on with an unstreamed request whose caller has left
for as long as they also answer others. A stream stops at the next token.
"""

from collections.abc import Iterable

from stoker.runtime.instance import CHAT, Json
from stoker.runtime.request_shape import choice_count, token_limit

# Up to this limit an unstreamed reply ends soon enough by itself.
_SHORT_REPLY = 64
_JOINED = {
    "content",
    "reasoning_content",
    "text",
    "tool_calls",
    "arguments",
    "completion_probabilities",
}


def as_stream(path: str, body: Json) -> Json | None:
    """The request for a stream from which `assemble` makes the same reply, if there is one."""
    if path == CHAT and body.get("logprobs"):
        # A chat's stream has no probabilities for tokens that add no text, and none with tools.
        limit = token_limit(body)
        if body.get("tools") or (limit is not None and limit <= _SHORT_REPLY):
            return None
    # A native stream omits the tokens that hold part of a character, and cannot filter its fields.
    if not path.startswith("/v1/") and (body.get("return_tokens") or body.get("response_fields")):
        return None
    options = {"include_usage": True}
    return body | {"stream": True, "stream_options": options, "return_progress": False}


def assemble(chunks: list[Json], body: Json) -> Json | list[Json]:
    return _assemble_choices(chunks, body) if "choices" in chunks[0] else _assemble_native(chunks)


def _assemble_choices(chunks: list[Json], body: Json) -> Json:
    reply: Json = {}
    for chunk in chunks:
        reply |= chunk
    choices = _merge_by_index(choice for chunk in chunks for choice in chunk["choices"])
    for choice in choices:
        if "delta" in choice:
            message = choice["message"] = {"role": "assistant", **choice.pop("delta")}
            message["content"] = message.get("content") or ""
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [_without_index(call) for call in _merge_by_index(calls)]
    usages = [chunk["usage"] for chunk in chunks if chunk.get("usage")]
    if usages:
        written = sum(usage["completion_tokens"] for usage in usages)
        # Each choice reports its prompt, and there may be several prompts.
        read = sum(usage["prompt_tokens"] for usage in usages) // choice_count(body)
        counts = {"prompt_tokens": read, "completion_tokens": written}
        reply["usage"] = usages[0] | counts | {"total_tokens": read + written}
    return reply | {"choices": choices, "object": reply["object"].removesuffix(".chunk")}


def _assemble_native(chunks: list[Json]) -> Json | list[Json]:
    replies = _merge_by_index(chunks)
    for reply in replies:
        reply["tokens"] = []
        reply.get("generation_settings", {})["stream"] = False
    return replies[0] if len(replies) == 1 else replies


def _merge_by_index(parts: Iterable[Json]) -> list[Json]:
    merged: dict[int, Json] = {}
    for part in parts:
        _merge(merged.setdefault(part.get("index", 0), {}), part)
    return [merged[index] for index in sorted(merged)]


def _merge(whole: Json, part: Json) -> None:
    for key, value in part.items():
        if whole.get(key) is None:
            whole[key] = value
        elif key in ("delta", "function", "logprobs") and isinstance(value, dict):
            _merge(whole[key], value)
        elif value is not None:
            whole[key] = whole[key] + value if key in _JOINED else value


def _without_index(call: Json) -> Json:
    return {key: value for key, value in call.items() if key != "index"}
