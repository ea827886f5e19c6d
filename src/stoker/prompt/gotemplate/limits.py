"""A template comes from a registry or a request, so everything that it can use up is bounded."""

from collections.abc import Iterable

from stoker.prompt.gotemplate.errors import ActionError

SOURCE_CHARACTERS = 256 * 1024
SOURCE_TOKENS = 50_000
TEXT_CHARACTERS = 32 * 1024 * 1024
"""Of the output, and of any string on the way to it."""
DEPTH = 100
STEPS = 10_000_000
"""A step is a turn of a loop, a call, or 128 characters into or out of a function."""
CPU_SECONDS = 5
PRINTF_VERBS = 10_000

TOO_MUCH_TEXT = f"it makes more than {TEXT_CHARACTERS:,} characters; look for a runaway range"
TOO_DEEP = f"it nests more than {DEPTH} deep; flatten it, or end its recursion"


def joined(parts: Iterable[str], separator: str = "") -> str:
    """Stops asking for parts once they are too long together."""
    kept, size = [], 0
    for part in parts:
        size += len(part)
        if size > TEXT_CHARACTERS:
            raise ActionError(TOO_MUCH_TEXT)
        kept.append(part)
    return separator.join(kept)
