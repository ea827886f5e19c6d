"""Tells a media file's type, measures a picture, and gives it a form that the engine reads."""

import contextlib
import io
import re
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING

from stoker.inference import limits
from stoker.inference.errors import ApiError, over_limit, refuse

if TYPE_CHECKING:
    from PIL import Image


WEBP = "image/webp"

# An engine that has ffmpeg gives it every other file, and a playlist names files and URLs.
_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/bmp": rb"BM",
    "image/x-portable-anymap": rb"P[56]\s",
    WEBP: rb"RIFF....WEBP",
    "audio/wav": rb"RIFF....WAVE",
    "audio/mp3": rb"ID3|\xff[\xe0-\xff]",
    "audio/flac": rb"fLaC",
    "audio/ogg": rb"OggS",
    "video/mp4": rb"\0...ftyp",
    "video/webm": rb"\x1a\x45\xdf\xa3",
    "video/x-msvideo": rb"RIFF....AVI ",
}

_JPEG = "image/jpeg"
# By type: the name of the format, which in capitals is Pillow's.
_FORMATS = {
    "image/png": "PNG",
    _JPEG: "JPEG",
    "image/gif": "GIF",
    "image/bmp": "BMP",
    "image/x-portable-anymap": "PPM",
    WEBP: "WebP",
}
_ORIENTATION = 0x0112
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, struct.error)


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
        if turn is None and kind != WEBP:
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
