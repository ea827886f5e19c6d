"""Settings as they are typed, after a flag or after `/set`."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from stoker.cli.terminal import show_note
from stoker.client.chat import THINK_LEVELS
from stoker.client.parameters import parse_parameter
from stoker.errors import InputError
from stoker.files import decode_text
from stoker.models.model import OptionValue
from stoker.settings import parse_duration


def typed_text(text: str) -> str:
    """Arguments and keys that are not UTF-8 arrive as surrogates, which JSON cannot carry."""
    return decode_text(text.encode(errors="surrogateescape"), "The message")


def unquoted(text: str) -> str:
    """The text inside triple quotes, if it is in them."""
    if len(text) >= len('""""""') and text.startswith('"""') and text.endswith('"""'):
        return text[3:-3].strip("\n")
    return text


def read_parameter(name: str, words: Sequence[str]) -> dict[str, OptionValue]:
    options, warning = parse_parameter(name, words)
    if warning:
        show_note(warning)
    return dict(options)


def read_format(text: str) -> Literal["json"] | dict[str, Any] | None:
    word = text.strip().strip('"').lower()
    if word in ("", "text"):
        return None
    if word == "json":
        return "json"
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"The format cannot be read ({error}). Give json, text or a JSON schema."
        ) from error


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
