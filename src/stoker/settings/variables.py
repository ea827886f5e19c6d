"""Environment variables, declared as the annotations of a dataclass's fields.

`make reference` copies the text under each such field into docs/settings.md.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from stoker.errors import InputError
from stoker.settings import values


@dataclass(frozen=True)
class Kind:
    parse: Callable[[str], object]
    """Raises ValueError for text that it cannot read."""
    expected: str = ""
    parse_ollamas: Callable[[str], object] | None = None
    """Takes the place of `parse` for Ollama's own variables."""


TEXT = Kind(str)
WORD = Kind(str.lower)
URL = Kind(lambda text: text.rstrip("/"))
LIST = Kind(values.parse_list)
FOLDER = Kind(values.parse_folder, "a folder")
ADDRESS = Kind(values.parse_address, "[scheme://]host[:port]")
SWITCH = Kind(values.parse_switch, "on or off", values.parse_ollama_switch)
HUB_SWITCH = Kind(values.parse_hub_switch)
COUNT = Kind(values.parse_count, "a whole number")
AT_LEAST_ONE = Kind(lambda text: values.parse_count(text) or 1, COUNT.expected)
SIZE = Kind(values.parse_size, "a size such as 16G")
BYTES = Kind(values.parse_bytes, "bytes, or a size such as 16G")
DURATION = Kind(values.parse_duration, "seconds or a duration such as 1h30m")
TIMEOUT = Kind(lambda text: values.parse_duration(text) or math.inf, DURATION.expected)


class Variable:
    def __init__(self, kind: Kind, *names: str) -> None:
        self.kind = kind
        self.names = names
        """The first that is set wins."""

    def read(self, environ: Mapping[str, str]) -> object:
        """Returns None if none of its names is set."""
        for name in self.names:
            if text := environ.get(name, "").strip().strip("\"'").strip():
                parse = self.kind.parse_ollamas if name.startswith("OLLAMA_") else None
                try:
                    return (parse or self.kind.parse)(text)
                except ValueError:
                    expected = self.kind.expected
                    raise InputError(f"{name} is {text!r}. Set it to {expected}.") from None
        return None


def own(name: str, kind: Kind) -> Variable:
    return Variable(kind, f"STOKER_{name}")


def shared(name: str, kind: Kind, *others: str) -> Variable:
    """Declares a variable that Ollama has too."""
    return Variable(kind, f"STOKER_{name}", f"OLLAMA_{name}", *others)


def declared_in(table: Any) -> dict[str, Variable]:
    """Returns the variables of a dataclass, by the names of their fields."""
    return {
        field.name: variable
        for field in fields(table)
        for variable in getattr(field.type, "__metadata__", ())
    }


def read_all(table: type, environ: Mapping[str, str]) -> dict[str, Any]:
    """Returns the value of each field whose variable is set."""
    found = {name: variable.read(environ) for name, variable in declared_in(table).items()}
    return {name: value for name, value in found.items() if value is not None}
