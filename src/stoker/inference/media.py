"""Finds the media in a request, checks and loads them, and counts their tokens.

No engine reads a URL: stoker reads it, as far as the operator allows, and passes on the file. A
picture is measured before it is decoded, and converted if the engine would misread it.
"""

import asyncio
import base64
import contextlib
import errno
import io
import ipaddress
import re
import socket
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from stoker import __version__
from stoker.engine.client import EngineRefusalError
from stoker.engine.protocol import CHAT, Json
from stoker.inference import limits
from stoker.inference.errors import ApiError, over_limit, refuse
from stoker.inference.request import Attachment
from stoker.scheduler.instance import Abilities, Instance
from stoker.units import format_bytes

# Pillow and aiohttp are imported late, since a server imports this before its engine starts.
if TYPE_CHECKING:
    from PIL import Image

# The keys under which the engine looks for media, and what the model must be able to do.
_MEDIA_KEYS = {
    "image_url": "vision",
    "image": "vision",
    "input_audio": "audio",
    "input_video": "video",
    "video_url": "video",
}
_BARE_KEYS = ("multimodal_data", "speaker_ref_b64")
"""They hold base64 and never a URL, of any kind of file."""

_OLLAMAS_ESTIMATE = 768
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_INLINE = "Send the file as a base64 data: URI, or have the server started with"

_JPEG, _WEBP = "image/jpeg", "image/webp"
# An engine that has ffmpeg gives it every other file, and a playlist names files and URLs.
_SIGNATURES = {
    "image/png": rb"\x89PNG",
    _JPEG: rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/bmp": rb"BM",
    "image/x-portable-anymap": rb"P[56]\s",
    _WEBP: rb"RIFF....WEBP",
    "audio/wav": rb"RIFF....WAVE",
    "audio/mp3": rb"ID3|\xff[\xe0-\xff]",
    "audio/flac": rb"fLaC",
    "audio/ogg": rb"OggS",
    "video/mp4": rb"\0...ftyp",
    "video/webm": rb"\x1a\x45\xdf\xa3",
    "video/x-msvideo": rb"RIFF....AVI ",
}

# By type: the name of the format, which in capitals is Pillow's.
_FORMATS = {
    "image/png": "PNG",
    _JPEG: "JPEG",
    "image/gif": "GIF",
    "image/bmp": "BMP",
    "image/x-portable-anymap": "PPM",
    _WEBP: "WebP",
}
_ORIENTATION = 0x0112
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, struct.error)


@dataclass(frozen=True)
class MediaSources:
    """Where a request's pictures, audio and video may be, besides in the request."""

    folder: Path | None = None
    fetches: bool = False
    fetches_private: bool = False


@dataclass(frozen=True)
class _Place:
    """Where a request holds one file's base64 or URL."""

    key: str
    holder: Any
    index: str | int

    @property
    def source(self) -> str:
        text: str = self.holder[self.index]
        return text

    def put(self, data: bytes, kind: str) -> None:
        opening = "" if self.key in _BARE_KEYS else f"data:{kind};base64,"
        self.holder[self.index] = opening + base64.b64encode(data).decode()


async def load_media(parts: object, allowed: MediaSources, field: str) -> None:
    """Checks every file, in place: a URL gives way to its file, a picture to a readable one."""
    places: list[_Place] = []
    for place in _places_in(parts):
        places.append(place)
        limits.check_media_count(len(places), field)
    if places:
        files = await _read_urls(allowed, places, field)
        await asyncio.to_thread(_check_and_inline, places, files, field)


def find_media(parts: object, field: str) -> set[str]:
    """Returns the abilities that the parts call for. Refuses a URL: the engine would fetch it."""
    if any(_is_url(place.source) for place in _places_in(parts)):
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
    sources = [place.source for place in _places_in(prompts)]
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


def _is_url(source: str) -> bool:
    """It is wider than the engine's own test, which is for the prefixes `http` and `file://`."""
    return source[:64].lstrip().lower().startswith(("http", "file:"))


def _places_in(parts: object) -> Iterator[_Place]:
    for part, key in _holders(parts):
        value = part[key]
        if isinstance(value, dict):
            # Of an object the engine reads `data` or `url`, except among bare files.
            names = value.keys() if key in _BARE_KEYS else value.keys() & {"data", "url"}
            places: Iterable[_Place] = (_Place(key, value, name) for name in names)
        elif isinstance(value, list):
            places = (_Place(key, value, index) for index in range(len(value)))
        else:
            places = [_Place(key, part, key)]
        yield from (place for place in places if isinstance(place.source, str))


def _holders(value: object) -> Iterator[tuple[dict[str, Any], str]]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += [each for each in item if isinstance(each, (list, dict))]
        elif isinstance(item, dict):
            keys = (*_MEDIA_KEYS, *_BARE_KEYS)
            yield from ((item, key) for key in keys if item.get(key) is not None)
            pending.append(item.get("content"))


def _check_size(kind: str | None, size: int, field: str) -> None:
    if size > limits.IMAGE_BYTES and kind and kind.startswith("image/"):
        limit = format_bytes(limits.IMAGE_BYTES)
        raise over_limit(f"An image in `{field}`", limit, "Shrink it.", field)


def _check_and_inline(places: list[_Place], read: list[bytes | None], field: str) -> None:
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
        elif _is_url(place.source):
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


def type_of(data: bytes) -> str | None:
    return next((k for k, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


def pixels_of(data: bytes, kind: str, field: str) -> int:
    """Reads the header alone. Returns 0 for what is no picture."""
    if kind not in _FORMATS:
        return 0
    with _opened(data, kind, field) as picture:
        return picture.width * picture.height


def for_engine(data: bytes, kind: str, field: str) -> tuple[bytes, str] | None:
    """Returns an upright file that is not WebP and its type, or None if it can go as it is."""
    if kind not in _FORMATS:
        return None
    with _opened(data, kind, field) as picture:
        turn = _turn_upright(picture)
        if turn is None and kind != _WEBP:
            return None
        upright = (picture if turn is None else picture.transpose(turn)).convert("RGB")
        upright.info.clear()
        file = io.BytesIO()
        if kind == _JPEG:  # As a PNG a photo is ten times the size.
            upright.save(file, "JPEG", quality=95, subsampling=0)
            return file.getvalue(), kind
        upright.save(file, "PNG", compress_level=1)
        return file.getvalue(), "image/png"


def _turn_upright(picture: "Image.Image") -> "Image.Transpose | None":
    from PIL import Image

    turns = Image.Transpose
    by_orientation = {
        2: turns.FLIP_LEFT_RIGHT,
        3: turns.ROTATE_180,
        4: turns.FLIP_TOP_BOTTOM,
        5: turns.TRANSPOSE,
        6: turns.ROTATE_270,
        7: turns.TRANSVERSE,
        8: turns.ROTATE_90,
    }
    # A PNG's own `getexif`, and so `ImageOps.exif_transpose`, decodes every picture to look.
    with contextlib.suppress(*_DAMAGE):
        return by_orientation.get(Image.Image.getexif(picture).get(_ORIENTATION, 1))
    return None


@contextlib.contextmanager
def _opened(data: bytes, kind: str, field: str) -> Iterator["Image.Image"]:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data), formats=[_FORMATS[kind].upper()]) as picture:
            if picture.width * picture.height > limits.IMAGE_PIXELS:
                raise _too_large(field)
            yield picture
    except Image.DecompressionBombError:
        raise _too_large(field) from None
    except _DAMAGE:
        raise refuse(field, f"has a damaged {_FORMATS[kind]} picture. Save it again.") from None


def _too_large(field: str) -> ApiError:
    limit = f"{limits.IMAGE_PIXELS:,} pixels"
    return over_limit(f"An image in `{field}`", limit, "Shrink it.", field)


async def _read_urls(allowed: MediaSources, places: list[_Place], field: str) -> list[bytes | None]:
    files: list[bytes | None] = []
    room = limits.FETCHED_BYTES
    try:
        async with asyncio.timeout(limits.FETCH_SECONDS):
            for place in places:
                data = None
                if place.key not in _BARE_KEYS and _is_url(place.source):
                    data = await read_url(place.source, allowed, field, room)
                    if (room := room - len(data)) < 0:
                        limit = f"{format_bytes(limits.FETCHED_BYTES)} read from URLs"
                        raise over_limit(f"`{field}`", limit, "Name smaller files.", field)
                files.append(data)
    except TimeoutError:
        limit = f"{limits.FETCH_SECONDS} s for reading its URLs"
        raise over_limit(f"`{field}`", limit, "Send the files as base64.", field) from None
    return files


async def read_url(url: str, allowed: MediaSources, field: str, most: int) -> bytes:
    """Returns the whole file, or else more than `most` bytes of it."""
    if url[:7].lower() == "file://":
        if allowed.folder is None:
            raise refuse(field, f"has a file's URL, and stoker reads none. {_INLINE} --media-path.")
        return await asyncio.to_thread(_read_file, allowed.folder, url[7:], field, most)
    if not allowed.fetches:
        raise refuse(field, f"has a URL, and stoker fetches none. {_INLINE} --media-allow-urls.")
    import aiohttp

    try:
        return await _fetch(url, allowed.fetches_private, most)
    except (aiohttp.ClientError, ValueError) as error:
        raise refuse(field, f"has a URL that {_failure(error)}") from None


def is_public(address: str) -> bool:
    found = ipaddress.ip_address(address)
    if isinstance(found, ipaddress.IPv6Address):
        if found.ipv4_mapped or found in _NAT64:
            return is_public(str(ipaddress.IPv4Address(found.packed[-4:])))
        if found.sixtofour or found.is_site_local:
            return False
    return found.is_global and not (found.is_multicast or found.is_reserved)


def _read_file(folder: Path, name: str, field: str, most: int) -> bytes:
    """The refusal is the same whatever the cause, so that it tells nothing of other files."""
    # To llama-server, a name that begins with a slash is below the folder too.
    for spelling in (name, unquote(name), name.lstrip("/")):
        try:
            path = (folder / spelling).resolve()
            if path.is_relative_to(folder.resolve()) and path.is_file():
                with path.open("rb") as file:
                    return file.read(most + 1)
        except (OSError, ValueError, RuntimeError):
            continue
    raise refuse(field, f"names {name[:200]!r}, which is no file in --media-path. Check the name.")


async def _fetch(url: str, allows_private: bool, most: int) -> bytes:
    import aiohttp

    def open_socket(target: aiohttp.AddrInfoType) -> socket.socket:
        """Here the address is final, whatever redirects and name servers have done."""
        if not (allows_private or is_public(target[4][0])):
            raise OSError(errno.EACCES, "not a public address")
        return socket.socket(*target[:3])

    connector = aiohttp.TCPConnector(socket_factory=open_socket)
    headers = {"User-Agent": f"stoker/{__version__}"}
    async with (
        aiohttp.ClientSession(connector=connector, headers=headers) as session,
        session.get(url, raise_for_status=True, max_redirects=5) as response,
    ):
        data = bytearray()
        while len(data) <= most and (more := await response.content.readany()):
            data += more
        return bytes(data)


def _failure(error: Exception) -> str:
    import aiohttp

    if isinstance(error, OSError) and error.errno == errno.EACCES:
        return f"leads to a private address. {_INLINE} --media-allow-private-urls."
    if isinstance(error, aiohttp.ClientResponseError) and error.status >= 400:
        return f"was answered with status {error.status}. Check it."
    return f"could not be fetched ({type(error).__name__}). Check it."
