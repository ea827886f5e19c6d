"""Finds the media in a request, checks and loads them, and counts their tokens."""

import asyncio
import base64
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from stoker.engine.client import EngineRefusalError
from stoker.engine.protocol import CHAT, Json
from stoker.inference import limits
from stoker.inference.errors import over_limit, refuse
from stoker.inference.limits import check_media_count
from stoker.inference.media_urls import MediaSources, read_url
from stoker.inference.pictures import for_engine, pixels_of, type_of
from stoker.inference.request import Attachment
from stoker.scheduler.instance import Abilities, Instance
from stoker.units import format_bytes

# The keys under which the engine looks for media, and what the model must be able to do.
_MEDIA_KEYS = {
    "image_url": "vision",
    "image": "vision",
    "input_audio": "audio",
    "input_video": "video",
    "video_url": "video",
}
BARE_KEYS = ("multimodal_data", "speaker_ref_b64")
"""They hold base64 and never a URL, of any kind of file."""

_OLLAMAS_ESTIMATE = 768


@dataclass(frozen=True)
class Place:
    """Where a request holds one file's base64 or URL."""

    key: str
    holder: Any
    index: str | int

    @property
    def source(self) -> str:
        text: str = self.holder[self.index]
        return text

    def put(self, data: bytes, kind: str) -> None:
        opening = "" if self.key in BARE_KEYS else f"data:{kind};base64,"
        self.holder[self.index] = opening + base64.b64encode(data).decode()


async def load_media(parts: object, allowed: MediaSources, field: str) -> None:
    """Checks every file, in place: a URL gives way to its file, a picture to a readable one."""
    places: list[Place] = []
    for place in places_in(parts):
        places.append(place)
        check_media_count(len(places), field)
    if places:
        files = await _read_urls(allowed, places, field)
        await asyncio.to_thread(_check_and_inline, places, files, field)


def find_media(parts: object, field: str) -> set[str]:
    """Returns the abilities that the parts call for. Refuses a URL: the engine would fetch it."""
    if any(is_url(place.source) for place in places_in(parts)):
        raise refuse(field, "has a URL, and stoker fetches none. Send a base64 data: URI.")
    return {_MEDIA_KEYS[key] for _, key in _holders(parts) if key in _MEDIA_KEYS}


def require_media(needed: set[str], abilities: Abilities, field: str) -> None:
    if missing := needed - abilities.media:
        raise refuse(
            field,
            f"needs {' and '.join(sorted(missing))} input, which this model lacks. "
            "Use a model that has a projector, or give it one with --mmproj.",
        )


async def require_media_room(instance: Instance, prompts: object, field: str) -> None:
    """Refuses media that no context holds, in prompts or inputs that nothing else counts.

    The engine enlarges every picture to the projector's tiles, as floats, and only then measures
    the prompt. That is 100 MiB for a thumbnail with SmolVLM. Counting takes one picture at a time.
    """
    sources = [place.source for place in places_in(prompts)]
    if len(sources) < 2:
        return
    context, total, counts = instance.abilities.context, 0, dict[str, int]()
    for source in sources:
        if source not in counts:
            url = source if source.startswith("data:") else f"data:image/png;base64,{source}"
            counts[source] = await count_media(instance, Attachment.image(url).fields)
        if (total := total + counts[source]) > context:
            limit = f"{context:,} tokens of media, which is the context"
            raise over_limit(f"`{field}`", limit, "Send fewer at once.", field)


async def count_media(instance: Instance, part: Json) -> int:
    """Returns the tokens that an image or a recording takes, which only the engine knows."""

    async def count(*parts: Json) -> int:
        content = [*parts, {"type": "text", "text": "."}]
        body = {"messages": [{"role": "user", "content": content}]}
        return int((await instance.call(f"{CHAT}/input_tokens", body))["input_tokens"])

    try:
        return await count(part) - await count()
    except EngineRefusalError:  # An older engine, or damaged media, which the request will report.
        return _OLLAMAS_ESTIMATE


def check_file(data: bytes, field: str) -> tuple[str, int]:
    """Returns the file's type and its pixels."""
    if (kind := type_of(data)) is None:
        raise refuse(
            field,
            "has a file of an unknown type. Send an image as PNG, JPEG, GIF, BMP or WebP, audio "
            "as WAV, MP3 or FLAC, and video as MP4 or WebM.",
        )
    _check_size(kind, len(data), field)
    return kind, pixels_of(data, kind, field)


def check_encoded_size(encoded: str, field: str) -> None:
    """Spares the decoding of an image that is too large. Raises ValueError for bad base64."""
    if (least_size := len(encoded) * 3 // 4 - 2) > limits.IMAGE_BYTES:
        _check_size(type_of(base64.b64decode(encoded[:16] + "==")), least_size, field)


def is_url(source: str) -> bool:
    """It is wider than the engine's own test, which is for the prefixes `http` and `file://`."""
    return source[:64].lstrip().lower().startswith(("http", "file:"))


def places_in(parts: object) -> Iterator[Place]:
    for part, key in _holders(parts):
        value = part[key]
        if isinstance(value, dict):
            # Of an object the engine reads `data` or `url`, except among bare files.
            names = value.keys() if key in BARE_KEYS else value.keys() & {"data", "url"}
            places: Iterable[Place] = (Place(key, value, name) for name in names)
        elif isinstance(value, list):
            places = (Place(key, value, index) for index in range(len(value)))
        else:
            places = [Place(key, part, key)]
        yield from (place for place in places if isinstance(place.source, str))


def _holders(value: object) -> Iterator[tuple[dict[str, Any], str]]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += [each for each in item if isinstance(each, (list, dict))]
        elif isinstance(item, dict):
            keys = (*_MEDIA_KEYS, *BARE_KEYS)
            yield from ((item, key) for key in keys if item.get(key) is not None)
            pending.append(item.get("content"))


def _check_size(kind: str | None, size: int, field: str) -> None:
    if size > limits.IMAGE_BYTES and kind and kind.startswith("image/"):
        limit = format_bytes(limits.IMAGE_BYTES)
        raise over_limit(f"An image in `{field}`", limit, "Shrink it.", field)


async def _read_urls(allowed: MediaSources, places: list[Place], field: str) -> list[bytes | None]:
    files: list[bytes | None] = []
    room = limits.FETCHED_BYTES
    try:
        async with asyncio.timeout(limits.FETCH_SECONDS):
            for place in places:
                data = None
                if place.key not in BARE_KEYS and is_url(place.source):
                    data = await read_url(place.source, allowed, field, room)
                    if (room := room - len(data)) < 0:
                        limit = f"{format_bytes(limits.FETCHED_BYTES)} read from URLs"
                        raise over_limit(f"`{field}`", limit, "Name smaller files.", field)
                files.append(data)
    except TimeoutError:
        limit = f"{limits.FETCH_SECONDS} s for reading its URLs"
        raise over_limit(f"`{field}`", limit, "Send the files as base64.", field) from None
    return files


def _check_and_inline(places: list[Place], read: list[bytes | None], field: str) -> None:
    files = [
        _decoded(place.source, field) if data is None else data
        for place, data in zip(places, read, strict=True)
    ]
    checked = [check_file(data, field) for data in files]
    if sum(pixels for _, pixels in checked) > limits.ALL_PIXELS:
        limit = f"{limits.ALL_PIXELS:,} pixels in all"
        raise over_limit(f"`{field}`", limit, "Send fewer or smaller images.", field)
    for place, data, (kind, _) in zip(places, files, checked, strict=True):
        if converted := for_engine(data, kind, field):
            place.put(*converted)
        elif is_url(place.source):
            place.put(data, kind)


def _decoded(source: str, field: str) -> bytes:
    encoded = source.partition(",")[2] if source.startswith("data:") else source
    try:
        # The engine stops at a comma where Python skips it, so each would see another file.
        if "," not in encoded:
            check_encoded_size(encoded, field)
            return base64.b64decode(encoded + "==")
    except ValueError:
        pass
    raise refuse(field, "has an image or other file that is not valid base64. Encode it again.")
