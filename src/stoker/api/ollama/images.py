"""Ollama's `images` are bare base64 of any type; the engine takes typed content parts."""

import base64
import io
import re

from stoker.api.chat_body import image_part
from stoker.api.errors import refuse
from stoker.runtime.instance import Json

_FIELD = "images"
_WEBP = "image/webp"
_MOST_PIXELS = 64_000_000
_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/bmp": rb"BM",
    "image/x-portable-anymap": rb"P[56]\s",
    _WEBP: rb"RIFF....WEBP",
    "audio/wav": rb"RIFF....WAVE",
    "audio/mp3": rb"ID3|\xff[\xe0-\xff]",
}


def media_part(encoded: str) -> Json:
    """Blocks for as long as a large picture takes to decode."""
    encoded = encoded.replace("\r", "").replace("\n", "")  # As `base64` wraps it.
    try:
        data = base64.b64decode(encoded, validate=True)
    except ValueError:
        raise refuse(
            _FIELD,
            "has illegal base64 data. Send each file's bytes in base64: not a path, a URL or a "
            "data: URI.",
        ) from None
    kind = next((k for k, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)
    if kind is None:
        raise refuse(_FIELD, "has a file of an unknown type. Send PNG, JPEG, GIF, BMP or WebP.")
    if kind.startswith("audio/"):
        audio = {"data": encoded, "format": kind.removeprefix("audio/")}
        return {"type": "input_audio", "input_audio": audio}
    if kind == _WEBP:
        kind, encoded = "image/png", base64.b64encode(_webp_as_png(data)).decode()
    return image_part(f"data:{kind};base64,{encoded}")


def _webp_as_png(data: bytes) -> bytes:
    try:
        from PIL import Image
    except ImportError:
        raise refuse(
            _FIELD,
            "has a WebP picture, which the engine cannot read. Send PNG or JPEG, or install "
            "stoker with its `webp` extra (the package pillow), and it will convert them.",
        ) from None
    converted = io.BytesIO()
    try:
        with Image.open(io.BytesIO(data), formats=["WEBP"]) as picture:
            if picture.width * picture.height > _MOST_PIXELS:
                raise Image.DecompressionBombError
            picture.save(converted, "PNG", compress_level=1)
    except Image.DecompressionBombError:
        raise refuse(_FIELD, f"has a picture of over {_MOST_PIXELS:,} pixels. Shrink it.") from None
    except (OSError, ValueError):
        raise refuse(_FIELD, "has a damaged WebP picture. Save it again.") from None
    return converted.getvalue()
