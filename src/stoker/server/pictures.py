"""Measures a picture, and gives it the form in which the engine sees what a person would."""

import contextlib
import io
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING

from stoker.server import limits
from stoker.server.errors import ApiError, over_limit, refuse
from stoker.server.media_types import WEBP

if TYPE_CHECKING:
    from PIL import Image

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


def pixels_of(data: bytes, kind: str, field: str) -> int:
    """From the header alone. 0 for what is no picture."""
    if kind not in _FORMATS:
        return 0
    with _opened(data, kind, field) as picture:
        return picture.width * picture.height


def for_engine(data: bytes, kind: str, field: str) -> tuple[bytes, str] | None:
    """The file and its type, unless it can go as it is. The engine knows neither EXIF nor WebP."""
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
