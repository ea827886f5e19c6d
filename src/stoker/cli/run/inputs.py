"""Reads what the user types, after a flag or in the chat: settings, text and paths of images."""

import base64
import io
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

import msgspec

from stoker.cli.terminal import warn
from stoker.errors import InputError
from stoker.files import decode_text, read_text
from stoker.models.model import OPTIONS, RETIRED, OptionValue, range_fault, suggest_option
from stoker.settings import parse_duration
from stoker.units import MIB, format_bytes

THINK_LEVELS = ("low", "medium", "high", "max")
_ALIASES = {"max_tokens": "num_predict", "ctx_size": "num_ctx", "temp": "temperature"}
_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number"}
_REPLY_FORMATS = "Give json, text or a JSON schema, inline or in a file."

MAX_IMAGE_BYTES = 20 * MIB
_MAX_PATH_CHARACTERS = 1024
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "WEBP")
# The server cannot decode the last two. They are found so that they can be refused.
_ENDING = re.compile(r"\.(?:png|jpe?g|gif|bmp|webp|heic|avif)(?![\w/-]|\.\w)", re.IGNORECASE)
_START = re.compile(r"""(?<![^\s"'(\[`])\S""")
_EXPLICIT = re.compile(r"""(?<!\S)["']?((?:~|\.{1,2})?/\S*)$""")
_QUOTES = "\"'`"


def read_parameter(name: str, words: Sequence[str]) -> dict[str, OptionValue]:
    """Returns the option that `name` sets, if any.

    The name is Ollama's or llama-server's. A sampler works outside its range, so that only warns.
    """
    key = name.lower().replace("-", "_")
    key = _ALIASES.get(key, key)
    if key in RETIRED:
        warn(f"{name} is ignored: Ollama has retired it too.")
        return {}
    if key not in OPTIONS:
        meant = suggest_option(key)
        hint = f"Did you mean {meant}?" if meant else f"Use one of {', '.join(OPTIONS)}."
        raise InputError(f"There is no parameter {name!r}. {hint}")
    kind, text = OPTIONS[key].kind, " ".join(words)
    value = tuple(filter(None, words)) if kind is tuple else _scalar(kind, text)
    if value is None:
        raise InputError(f"{name} cannot be {text!r}. Give {_EXPECTED[kind]}.")
    if fault := range_fault(key, value):
        if kind is int:
            raise InputError(f"{fault} Give a value within it.")
        warn(fault)
    return {key: value}


def typed_text(text: str) -> str:
    """Decodes input that is not UTF-8, which arrives as surrogates that JSON cannot carry."""
    return decode_text(text.encode(errors="surrogateescape"), "The message", errors="replace")


def unquoted(text: str) -> str:
    """Removes the triple quotes around a text, if it has them."""
    if len(text) >= len('""""""') and text.startswith('"""') and text.endswith('"""'):
        return text[3:-3].strip("\n")
    return text


def read_format(text: str) -> Literal["json"] | dict[str, Any] | None:
    word = text.strip().strip('"').lower()
    if word in ("", "text"):
        return None
    if word == "json":
        return "json"
    source = "The format"
    if not word.startswith("{"):
        source = os.path.expanduser(text.strip())  # noqa: PTH111 - it leaves an unknown ~user be
        if not os.path.lexists(source):
            raise InputError(f"There is no file {source}. {_REPLY_FORMATS}")
        text = read_text(Path(source))
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{source} cannot be read ({error}). {_REPLY_FORMATS}") from error


def read_think(text: str) -> bool | str:
    word = text.lower()
    if word not in ("true", "false", *THINK_LEVELS):
        raise InputError(f"{text!r} is no level of thinking. Give {', '.join(THINK_LEVELS)}.")
    return word if word in THINK_LEVELS else word == "true"


def read_keep_alive(text: str) -> float:
    try:
        seconds = parse_duration(text.strip())
    except ValueError:
        raise InputError(
            f"--keepalive is {text!r}. Give seconds or a duration such as 1h30m; -1 is for ever."
        ) from None
    return -1 if math.isinf(seconds) else seconds


@dataclass(frozen=True)
class Mentions:
    text: str
    """The message without the paths in `found`."""
    found: list[Path]
    missing: list[str]
    """What is written as the path of an image, but is no file."""


def find_images(text: str) -> Mentions:
    """Finds the paths of images: typed, quoted, or escaped as for a file dropped on a terminal."""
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


def read_image(path: Path) -> str:
    """Checks that a file is an image, and returns it in base64."""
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


def _scalar(kind: type, text: str) -> OptionValue | None:
    if kind is bool:
        return _TRUTH.get(text.lower())
    try:
        number = int(text) if kind is int else float(text)
    except ValueError:
        return None
    return number if -(2**63) < number < 2**63 else None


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
