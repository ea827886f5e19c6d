"""The values that settings take, and the environment variables that give them.

A variable is declared in the annotation of a dataclass's field. `make reference` copies the text
under that field into docs/settings.md.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from stoker.errors import InputError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 11434
_SCHEME_PORTS = {"http": 80, "https": 443}
_ON = ("1", "on", "true", "t", "yes", "y", "enable", "enabled")
_OFF = ("0", "off", "false", "f", "no", "n", "disable", "disabled", "none")
_SECONDS = {
    "ns": 1e-9,
    "us": 1e-6,
    "\N{MICRO SIGN}s": 1e-6,
    "ms": 0.001,
    "s": 1,
    "m": 60,
    "h": 3600,
}
_DURATION_PART = rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_SECONDS)})"


@dataclass(frozen=True)
class Address:
    host: str = DEFAULT_HOST
    port: int = DEFAULT_PORT
    scheme: str = "http"
    path: str = ""
    """For clients of a server behind a proxy."""

    @property
    def is_socket(self) -> bool:
        """As in llama-server, such a host is the path of a Unix socket."""
        return self.host.endswith(".sock")

    @property
    def url(self) -> str:
        """Where a client on this machine connects."""
        host = {"0.0.0.0": DEFAULT_HOST, "::": "::1"}.get(self.host, self.host)
        return f"{self.scheme}://{f'[{host}]' if ':' in host else host}:{self.port}{self.path}"


DEFAULT_ADDRESS = Address()
"""The settings hold this very object only if no variable names an address."""


def parse_address(text: str) -> Address:
    """`[scheme://]host[:port][/path]`. As in Ollama, a scheme brings its own default port."""
    scheme, _, rest = text.rpartition("://")
    rest, slash, path = rest.partition("/")
    scheme = scheme.lower()
    if scheme and scheme not in _SCHEME_PORTS:
        raise ValueError(text)
    is_bare_ipv6 = rest.count(":") > 1 and "[" not in rest
    parts = urlsplit(f"//[{rest}]" if is_bare_ipv6 else f"//{rest}")
    port = _SCHEME_PORTS.get(scheme, DEFAULT_PORT) if parts.port is None else parts.port
    return Address(
        parts.hostname or DEFAULT_HOST, port, scheme or "http", (slash + path).rstrip("/")
    )


def parse_duration(text: str) -> float:
    """Seconds from a number or a Go duration (`1h30m`). Negative means for ever."""
    magnitude = text.lower().removeprefix("-")
    if re.fullmatch(r"\d+(\.\d*)?", magnitude):
        seconds = float(magnitude)
    elif re.fullmatch(f"({_DURATION_PART})+", magnitude):
        seconds = sum(float(n) * _SECONDS[u] for n, u in re.findall(_DURATION_PART, magnitude))
    else:
        raise ValueError(text)
    return math.inf if seconds and text.startswith("-") else seconds


def parse_count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(text)
    return int(text)


def parse_hub_switch(text: str) -> bool:
    return text.lower() in ("1", "on", "yes", "true")


def parse_switch(text: str) -> bool:
    if text.lower() not in (*_ON, *_OFF):
        raise ValueError(text)
    return text.lower() in _ON


def parse_ollama_switch(text: str) -> bool:
    """As in Ollama, a word that is no boolean counts as true."""
    return text.lower() not in ("0", "f", "false", "off", "no")


def parse_bytes(text: str) -> int:
    return int(text) if text.isdecimal() else parse_size(text)


def parse_size(text: str) -> int:
    """Bytes from `512M`, `1.5GiB` or `8 GB`. As with memory generally, a G is 2**30."""
    size = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmgt])(?:i?b)?|b)", text.strip().lower())
    if not size:
        raise ValueError(text)
    return int(float(size[1]) * 1024 ** " kmgt".index(size[2] or " "))


def parse_list(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",") if item.strip())


def parse_folder(text: str) -> Path | None:
    return Path(text).expanduser().absolute()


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
LIST = Kind(parse_list)
FOLDER = Kind(parse_folder, "a folder")
ADDRESS = Kind(parse_address, "[scheme://]host[:port]")
SWITCH = Kind(parse_switch, "on or off", parse_ollama_switch)
HUB_SWITCH = Kind(parse_hub_switch)
COUNT = Kind(parse_count, "a whole number")
AT_LEAST_ONE = Kind(lambda text: parse_count(text) or 1, COUNT.expected)
SIZE = Kind(parse_size, "a size such as 16G")
BYTES = Kind(parse_bytes, "bytes, or a size such as 16G")
DURATION = Kind(parse_duration, "seconds or a duration such as 1h30m")
TIMEOUT = Kind(lambda text: parse_duration(text) or math.inf, DURATION.expected)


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
