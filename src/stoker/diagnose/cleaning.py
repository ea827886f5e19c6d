"""Taking off what journals, containers, terminals and web pages put around a line."""

import html
import re
from collections.abc import Iterator, Sequence

import msgspec

# After a quotation mark, Compose's `name |`, a journal's `name[1]:` or Docker's time stamp.
MESSAGE_START = r"(?:^|(?<=[|>]\s)|(?<=\]:\s)|(?<=\dZ\s))\s*"

_PREFIX = re.compile(rf".*{MESSAGE_START}")
_LONGEST = 4000
_OVERLAP = 200
_COLOUR = re.compile(r"(?:\x1b|\\u001b|\\x1b|\\033|#033|\^\[|←|␛)\[[0-9;?]{0,20}[A-Za-z]")
_ENTITY = re.compile(r"&(?:quot|amp|lt|gt|apos|nbsp|#\d{1,6}|#x\w{1,5});")
_ESCAPED_MARK = re.compile(r"""(?<!\\)\\+(["'_|*\[\]])""")
_BREAK = re.compile(r"[\r\n]|(?<!\\)\\[nr](?![a-z]+\\)|<br ?/?>")
# What a person typed, or a model answered, may quote any error.
_CONVERSATION = re.compile(
    r"""\b(?:prompt|content|response|input|system|template)\\?["']?[=:] ?\\?["']"""
)
_MESSAGE_KEYS = {
    "log",
    "MESSAGE",
    "message",
    "msg",
    "line",
    "text",
    "textPayload",
    "event",
    "error",
}
_decode_record = msgspec.json.Decoder(dict[str, object]).decode


def pieces(line: str) -> Sequence[str]:
    """The plain lines in a line of a file. There is usually just one."""
    if '{"' in line:
        line = _unwrapped(line)
    if "\x1b" in line or "#033" in line or "^[" in line or "\\" in line or not line.isascii():
        line = _COLOUR.sub("", line).replace("\xa0", " ").replace("\ufeff", "")
    if "&" in line:
        line = _ENTITY.sub(lambda entity: html.unescape(entity[0]), line).replace("\xa0", " ")
    if '{"' in line:  # One that was inside another, or inside colour codes.
        line = _unwrapped(line)
    line = line.strip().strip("`")
    if len(line) <= _LONGEST and not ("\\" in line or "\r" in line or "\n" in line or "<b" in line):
        return (line,)
    parts = (part for row in re.split("[\r\n]", line) for part in _BREAK.split(unquoted(row)))
    return [window for part in parts for window in _windows(_ESCAPED_MARK.sub(r"\1", part.strip()))]


def without_prefix(line: str) -> str:
    return _PREFIX.sub("", line, count=1)


def unquoted(line: str) -> str:
    """Up to where it quotes a conversation."""
    quote = _CONVERSATION.search(line) if '"' in line or "'" in line else None
    return line[: quote.start()] if quote else line


def _windows(line: str) -> Iterator[str]:
    return (line[at : at + _LONGEST] for at in range(0, len(line), _LONGEST - _OVERLAP))


def _unwrapped(line: str) -> str:
    """A JSON record as its message and then `key=value`, as the same logs read in text."""
    start = line.index('{"')
    try:
        record = _decode_record(line[start:])
    except (ValueError, RecursionError):
        return line
    texts = (value for key, value in record.items() if key in _MESSAGE_KEYS)
    if (message := next((text for text in texts if isinstance(text, str)), None)) is None:
        return line
    if "log" in record or "MESSAGE" in record:
        return message
    fields = (_field(key, value) for key, value in record.items() if value is not message)
    return " ".join([line[:start], _field("msg", message.strip()), *fields])


def _field(key: str, value: object) -> str:
    return f'{key}="{value}"' if isinstance(value, str) and " " in value else f"{key}={value}"
