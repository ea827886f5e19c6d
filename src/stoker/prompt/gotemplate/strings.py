"""Go's strings are bytes. Here they are `str`, with a surrogate for each byte that is not UTF-8."""

import re

_SURROGATE = re.compile("[\ud800-\udfff]")
ESCAPES = dict(zip("abfnrtv\\", "\a\b\f\n\r\t\v\\", strict=True))
_ESCAPED = {character: "\\" + letter for letter, character in ESCAPES.items()}


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def from_bytes(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def mended(text: str) -> str:
    """Joins bytes that were cut apart and now stand together again."""
    return text if text.isascii() else from_bytes(to_bytes(text))


def valid(text: str) -> str:
    """With U+FFFD for whatever is not Unicode, as Go's JSON reads and writes it."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text)
    return text


def character(code: int) -> str:
    return valid(chr(code)) if 0 <= code <= 0x10FFFF else "\ufffd"


def quoted(text: str, quote: str = '"', *, ascii_only: bool = False) -> str:
    """As a literal in Go's source."""

    def escape(found: str) -> str:
        code = ord(found)
        if found == quote:
            return "\\" + quote
        if found in _ESCAPED:
            return _ESCAPED[found]
        if found.isprintable() and (found.isascii() or not ascii_only):
            return found
        if code < 0x80 or 0xDC80 <= code <= 0xDCFF:
            return f"\\x{code & 0xFF:02x}"
        return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"

    return quote + text.translate({ord(found): escape(found) for found in set(text)}) + quote
