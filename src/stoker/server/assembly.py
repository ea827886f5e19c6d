"""A whole reply, put together from a streamed one.

Some engines, the embedded one among them, go on with an unstreamed request whose caller has left
for as long as they also answer others. A stream stops at the next token.
"""

import contextlib
import functools
import operator
from collections.abc import Iterable

from stoker.inference.request_shape import choice_count, token_limit
from stoker.scheduler.instance import CHAT, Json

# Up to this limit an unstreamed reply ends soon enough by itself.
_SHORT_REPLY = 64
DEFAULT_ALTERNATIVES = 20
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
    options = {"include_usage": True}
    streamed = body | {"stream": True, "stream_options": options, "return_progress": False}
    if path == CHAT and body.get("logprobs"):
        # A chat's stream has no probabilities for tokens that add no text.
        if (limit := token_limit(body)) is not None and limit <= _SHORT_REPLY:
            return None
        # With tools in a stream the engine refuses OpenAI's field, but not its own.
        del streamed["logprobs"]
        streamed["n_probs"] = streamed.pop("top_logprobs", None) or DEFAULT_ALTERNATIVES
    if not path.startswith("/v1/"):
        if body.get("return_tokens"):  # A stream omits those that hold part of a character.
            return None
        streamed.pop("response_fields", None)
    return streamed


def assemble(chunks: list[Json], body: Json) -> Json | list[Json]:
    return (_assemble_choices if "choices" in chunks[0] else _assemble_native)(chunks, body)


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


def _assemble_native(chunks: list[Json], body: Json) -> Json | list[Json]:
    replies = _merge_by_index(chunks)
    for reply in replies:
        reply["tokens"] = []
        reply.get("generation_settings", {})["stream"] = False
    if (paths := body.get("response_fields")) and isinstance(paths, list):
        replies = [_selected(reply, map(str, paths)) for reply in replies]
    return replies[0] if len(replies) == 1 else replies


def _selected(reply: Json, paths: Iterable[str]) -> Json:
    """As the engine filters: `a/b` names a nested field, and one that is absent is left out."""
    selected = {}
    for path in paths:
        with contextlib.suppress(KeyError, TypeError):
            selected[path] = functools.reduce(operator.getitem, path.split("/"), reply)
    return selected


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
