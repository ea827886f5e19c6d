"""Refuses a request that no context could hold, before it is translated or a model is loaded."""

import itertools
from collections.abc import Iterator, Mapping

import msgspec

from stoker.server.errors import ApiError, over_limit
from stoker.server.limits import MESSAGES, PROMPT_BYTES, TOOLS
from stoker.units import format_bytes

_MOST_ITEMS = {"messages": MESSAGES, "input": MESSAGES, "tools": TOOLS}
# Of every dialect: where media are, and what holds the parts that may be media.
_MEDIA = {"image", "images", "image_url", "input_audio", "input_video", "video_url"}
_MEDIA |= {"multimodal_data"}
_HOLDERS = {"content", "output", "source"}
_MOST_SEARCHED = 10 * MESSAGES


def require_sizes(body: Mapping[str, object]) -> None:
    for name, most in _MOST_ITEMS.items():
        items = body.get(name)
        if isinstance(items, list | tuple) and len(items) > most and _is_object(items[0]):
            raise over_limit(f"`{name}`", f"{most:,} items", "Send fewer.", name)
    sizes = {name: _size(value) for name, value in body.items() if name not in _MEDIA}
    if sum(sizes.values()) > PROMPT_BYTES:
        sizes = {name: size - _media_size(body[name]) for name, size in sizes.items()}
    if (total := sum(sizes.values())) > PROMPT_BYTES:
        name = max(sizes, key=sizes.__getitem__)[:64]
        raise ApiError(
            413,
            f"`{name}` makes the request's text {format_bytes(total)}, over the limit of "
            f"{format_bytes(PROMPT_BYTES)}. Send less.",
            param=name,
        )


def _is_object(item: object) -> bool:
    """An `input` of texts or tokens is a batch to embed, which has a limit of its own."""
    return isinstance(item, dict | msgspec.Struct)


def _size(value: object) -> int:
    return len(msgspec.json.encode(value))


def _media_size(value: object) -> int:
    size = 0
    for part in itertools.islice(_parts(value), _MOST_SEARCHED):
        if isinstance(part, dict):
            keys = {"data"} if part.get("type") == "base64" else _MEDIA
            size += sum(_size(part[key]) for key in keys & part.keys())
    return size


def _parts(value: object) -> Iterator[object]:
    pending = [value]
    while pending:
        yield (item := pending.pop())
        if isinstance(item, msgspec.Struct):
            pending.append(msgspec.structs.asdict(item))
        elif isinstance(item, list | tuple):
            pending += item[:_MOST_SEARCHED]
        elif isinstance(item, dict):
            pending += (item[key] for key in _HOLDERS & item.keys())
