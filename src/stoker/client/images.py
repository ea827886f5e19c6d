"""Images named in a message: typed, quoted, or escaped as a terminal does for a dropped file."""

import base64
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from stoker.errors import InputError
from stoker.units import MIB, format_bytes

MAX_IMAGE_BYTES = 20 * MIB
_MAX_PATH_CHARACTERS = 1024
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "WEBP")
# The server cannot decode the last two. They are found so that they can be refused.
_ENDING = re.compile(r"\.(?:png|jpe?g|gif|bmp|webp|heic|avif)(?![\w/-]|\.\w)", re.IGNORECASE)
_START = re.compile(r"""(?<![^\s"'(\[`])\S""")
_EXPLICIT = re.compile(r"""(?<!\S)["']?((?:~|\.{1,2})?/\S*)$""")
_QUOTES = "\"'`"


@dataclass(frozen=True)
class Mentions:
    text: str
    """The message without the paths in `found`."""
    found: list[Path]
    missing: list[str]
    """What is written as the path of an image, but is no file."""


def find_images(text: str) -> Mentions:
    kept, found, missing = [], [], []
    done = searched = 0
    for ending in _ENDING.finditer(text):
        end = ending.end()
        earliest = max(searched, end - _MAX_PATH_CHARACTERS)
        earliest = max(earliest, text.rfind("\n", earliest, end) + 1)
        searched = end
        if located := _longest_path(text, earliest, end):
            start, path = located
            if start > done and text[start - 1] in _QUOTES and text[end:][:1] == text[start - 1]:
                start, end = start - 1, end + 1
            kept.append(text[done:start].rstrip(" "))
            found.append(path)
            done = searched = end
        elif written := _EXPLICIT.search(text, earliest, end):
            missing.append(written[1])
    rest = "".join([*kept, text[done:]])
    return Mentions(rest.strip() if found else text, found, missing)


def _longest_path(text: str, earliest: int, end: int) -> tuple[int, Path] | None:
    for start in _START.finditer(text, earliest, end):
        for spelling in _spellings(text[start.start() : end]):
            # Unlike Path's methods, these two do not raise for text that cannot be a path.
            if os.path.isfile(name := os.path.expanduser(spelling)):  # noqa: PTH111, PTH113
                return start.start(), Path(name)
    return None


def _spellings(written: str) -> Iterator[str]:
    if "\0" in written:
        return
    yield written
    if "\\" in written:
        yield written.replace("'\\''", "'")
        yield re.sub(r"\\(.)", r"\1", written)
    if written.startswith("file://"):
        yield unquote(written.removeprefix("file://"))


def read_image(path: Path) -> str:
    """The file in base64."""
    from PIL import Image

    try:
        with path.open("rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > MAX_IMAGE_BYTES:
        raise InputError(
            f"{path} is over the limit of {format_bytes(MAX_IMAGE_BYTES)} for an image. "
            "Scale it down."
        )
    try:
        Image.open(io.BytesIO(data), formats=_FORMATS).close()
    except Image.DecompressionBombError:
        raise InputError(f"{path} has too many pixels. Scale it down.") from None
    except (OSError, ValueError):
        raise InputError(
            f"{path} is not a PNG, JPEG, GIF, BMP or WebP image. Convert it to one."
        ) from None
    return base64.b64encode(data).decode()
