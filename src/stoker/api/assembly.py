"""A whole reply, put together from a streamed one.

Some engines, the embedded one among them, go on with an unstreamed request whose caller has left
for as long as they also answer others. A stream stops at the next token.
"""

from collections.abc import Iterable

from stoker.runtime.instance import Json

_JOINED = {"content", "reasoning_content", "text", "tokens", "tool_calls", "arguments"}


def as_stream(path: str, body: Json) -> Json | None:
    """The request for a stream from which `assemble` makes the same reply, if there is one."""
    # A stream leaves out the probabilities of tokens that add no text.
    wants_probabilities = body.get("logprobs") or body.get("n_probs")
    if wants_probabilities or (body.get("response_fields") and not path.startswith("/v1/")):
        return None
    options = {"include_usage": True}
    return body | {"stream": True, "stream_options": options, "return_progress": False}


def assemble(chunks: list[Json], body: Json) -> Json | list[Json]:
    return _assemble_choices(chunks) if "choices" in chunks[0] else _assemble_native(chunks, body)


def _assemble_choices(chunks: list[Json]) -> Json:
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
        total = usages[0]["prompt_tokens"] + written
        reply["usage"] = usages[0] | {"completion_tokens": written, "total_tokens": total}
    return reply | {"choices": choices, "object": reply["object"].removesuffix(".chunk")}


def _assemble_native(chunks: list[Json], body: Json) -> Json | list[Json]:
    replies = _merge_by_index(chunks)
    if not body.get("return_tokens"):
        replies = [reply | {"tokens": []} for reply in replies]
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
        elif key in ("delta", "function"):
            _merge(whole[key], value)
        elif value is not None:
            whole[key] = whole[key] + value if key in _JOINED else value


def _without_index(call: Json) -> Json:
    return {key: value for key, value in call.items() if key != "index"}
