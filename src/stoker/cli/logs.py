"""Formats the server's log on standard error, as text or as JSON lines."""

import json
import logging
import re
import traceback
from datetime import UTC, datetime

from stoker.cli.terminal import printable
from stoker.notes import Note

_BARE_VALUE = re.compile(r"[\w.:/+{}-]+", re.ASCII)
# So that no text inside a message can pass for the start of another.
_CONTINUED = "\n  | "


def log_to_standard_error(*, is_quiet: bool, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if as_json else TextFormatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("stoker").setLevel(logging.WARNING if is_quiet else logging.INFO)


def log_note(note: Note) -> None:
    level = logging.WARNING if note.severity == "warning" else logging.INFO
    logging.getLogger("stoker").log(level, "%s", note.text)


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        pairs = (f"{name}={_quoted(value)}" for name, value in _fields(record).items())
        words = [self.formatTime(record, "%Y-%m-%d %H:%M:%S"), record.levelname, _message(record)]
        return _CONTINUED.join(printable(" ".join([*words, *pairs])).splitlines())


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": _message(record)}
        return json.dumps(line | _fields(record))


def _fields(record: logging.LogRecord) -> dict[str, object]:
    fields: dict[str, object] = getattr(record, "fields", {})
    return {name: value for name, value in fields.items() if value is not None}


def _quoted(value: object) -> str:
    return str(value) if _BARE_VALUE.fullmatch(str(value)) else json.dumps(value)


def _message(record: logging.LogRecord) -> str:
    """Adds an exception's traceback and type, but not its text, which may quote a request."""
    message, error = record.getMessage(), record.exc_info[1] if record.exc_info else None
    if record.name == "asyncio":  # Its further lines show a task's arguments and its exception.
        message = message.partition("\n")[0]
    if error is None:
        return message
    frames = "".join(traceback.format_tb(error.__traceback__))
    cause = f": {error.strerror}" if isinstance(error, OSError) and error.strerror else ""
    return f"{message}\nTraceback (most recent call last):\n{frames}{type(error).__name__}{cause}"
