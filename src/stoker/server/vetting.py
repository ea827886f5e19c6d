"""What a request passes before an engine sees it: the limits, and the reading of its URLs."""

import asyncio
import base64

from stoker.inference.sampling import check_lists
from stoker.scheduler.instance import Json
from stoker.server import limits
from stoker.server.errors import over_limit, refuse
from stoker.server.grammar_limits import check_grammars
from stoker.server.media import BARE_KEYS, Place, is_url, places_in
from stoker.server.media_types import type_of
from stoker.server.media_urls import read_url
from stoker.server.pictures import for_engine, pixels_of
from stoker.server.schemas.requests import require_valid_schema
from stoker.server.services import Call
from stoker.units import format_bytes


async def vet(call: Call, body: Json, field: str) -> None:
    """For a request to generate, in the engine's terms. `field` names its prompt or messages."""
    check_lists(body)
    check_grammars(body)
    await require_valid_schema(body)
    check_batch(body.get("prompt"), field)
    await vet_media(call, [body.get("messages"), body.get("prompt")], field)


def check_batch(inputs: object, field: str) -> None:
    """A list that holds a number is one input, given as tokens."""
    if isinstance(inputs, list) and len(inputs) > limits.BATCH and int not in map(type, inputs):
        raise over_limit(f"`{field}`", f"{limits.BATCH:,} inputs", "Send them in batches.", field)


def check_media_count(count: int, field: str) -> None:
    if count > limits.MEDIA_FILES:
        limit = f"{limits.MEDIA_FILES} images and other media"
        raise over_limit(f"`{field}`", limit, "Send fewer.", field)


async def vet_media(call: Call, parts: object, field: str) -> None:
    """Changes `parts`: a URL gives way to its file, and a picture to one that the engine reads."""
    places: list[Place] = []
    for place in places_in(parts):
        places.append(place)
        check_media_count(len(places), field)
    if places:
        files = await _read_urls(call, places, field)
        await asyncio.to_thread(_check_and_inline, places, files, field)


def check_file(data: bytes, field: str) -> tuple[str, int]:
    """Its type and its pixels."""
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


def _check_size(kind: str | None, size: int, field: str) -> None:
    if size > limits.IMAGE_BYTES and kind and kind.startswith("image/"):
        limit = format_bytes(limits.IMAGE_BYTES)
        raise over_limit(f"An image in `{field}`", limit, "Shrink it.", field)


async def _read_urls(call: Call, places: list[Place], field: str) -> list[bytes | None]:
    files: list[bytes | None] = []
    room = limits.FETCHED_BYTES
    try:
        async with asyncio.timeout(limits.FETCH_SECONDS):
            for place in places:
                data = None
                if place.key not in BARE_KEYS and is_url(place.source):
                    data = await read_url(place.source, call.services.media, field, room)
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
