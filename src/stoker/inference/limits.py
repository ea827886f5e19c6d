"""What one request may hold, and the checks of its size. docs/limits.md states each limit."""

import itertools
from collections.abc import Iterator, Mapping

import msgspec

from stoker.inference.errors import ApiError, over_limit
from stoker.units import MIB, format_bytes

BODY_BYTES = 100 * MIB
LOG_BYTES = 8 * MIB
"""Of a log that is sent to the doctor."""
SLOWEST_BODY_BYTES = 16 * 1024
"""What must arrive of a body in each STOKER_CLIENT_TIMEOUT."""

PROMPT_BYTES = 8 * MIB
"""Of a request's JSON without its media."""
MESSAGES = 10_000
TOOLS = 2048

FIELDS = 256
"""At the top level of a body."""
JSON_DEPTH = 128
JSON_CONTAINERS = 1_000_000
"""Objects and arrays."""
JSON_VALUES = PROMPT_BYTES // 2
JSON_KEYS = 1_000_000
"""Counted by the commas and the colons."""
JSON_MARKS = PROMPT_BYTES
"""Brackets and quotes. Base64 has none, so more would be too much text."""
BATCH = 32_768
"""Inputs to embed, documents to rank, or prompts to complete."""

MEDIA_FILES = 512
IMAGE_BYTES = 32 * MIB
IMAGE_PIXELS = 64_000_000
ALL_PIXELS = 512_000_000
FETCHED_BYTES = 64 * MIB
FETCH_SECONDS = 30
"""Both are for all the URLs of a request."""

SCHEMA_DEPTH = 50
SCHEMA_PARTS = 50_000
"""Of all the schemas of a request, as the engine writes them out."""
OPTIONAL_PROPERTIES = 500
REPETITIONS = 1_000_000
"""The sum of the counts in `minItems`, `maxLength`, `{m,n}` and the like."""
GRAMMAR_BYTES = MIB

_MOST_ITEMS = {"messages": MESSAGES, "input": MESSAGES, "tools": TOOLS}
# Of every dialect: where media are, and what holds the parts that may be media.
_MEDIA = {"image", "images", "image_url", "input_audio", "input_video", "video_url"}
_MEDIA |= {"multimodal_data"}
_HOLDERS = {"content", "output", "source"}
_MOST_SEARCHED = 10 * MESSAGES


def require_sizes(body: Mapping[str, object]) -> None:
    """Refuses a body that no context could hold, before it is parsed or a model is loaded."""
    for name, most in _MOST_ITEMS.items():
        items = body.get(name)
        if isinstance(items, list | tuple) and len(items) > most and _is_object(items[0]):
            raise over_limit(f"`{name}`", f"{most:,} items", "Send fewer.", name)
    texts = {name: value for name, value in body.items() if name not in _MEDIA}
    if _size(texts) <= PROMPT_BYTES:
        return
    sizes = {name: _size(value) - _media_size(value) for name, value in texts.items()}
    if (total := sum(sizes.values())) > PROMPT_BYTES:
        name = max(sizes, key=sizes.__getitem__)[:64]
        raise ApiError(
            413,
            f"`{name}` makes the request's text {format_bytes(total)}, over the limit of "
            f"{format_bytes(PROMPT_BYTES)}. Send less.",
            param=name,
        )


def check_batch(inputs: object, field: str) -> None:
    """A list that holds a number is one input, given as tokens."""
    if isinstance(inputs, list) and len(inputs) > BATCH and int not in map(type, inputs):
        raise over_limit(f"`{field}`", f"{BATCH:,} inputs", "Send them in batches.", field)


def check_media_count(count: int, field: str) -> None:
    if count > MEDIA_FILES:
        limit = f"{MEDIA_FILES} images and other media"
        raise over_limit(f"`{field}`", limit, "Send fewer.", field)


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
