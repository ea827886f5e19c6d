import contextlib
import importlib
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, TypeVar

from stoker.errors import StokerError

Value = TypeVar("Value")
Mutator = Callable[[bytes, Random], bytes]

TESTS = Path(__file__).parents[1] / "tests"
"""Its samples serve as seeds."""


@dataclass(frozen=True)
class Target:
    check: Callable[[bytes], None]
    """May raise a StokerError. Anything else is a fault."""
    seeds: Sequence[bytes]
    words: Sequence[str]
    mutate: Mutator | None = None
    """Knows the format, and takes turns with plain changes to bytes."""
    share_of_bytes: float = 0.3

    def run(self, data: bytes) -> None:
        with contextlib.suppress(StokerError):
            self.check(data)

    def changed(self, data: bytes, dice: Random, change_bytes: Callable[[bytes], bytes]) -> bytes:
        if self.mutate is None or dice.random() < self.share_of_bytes:
            return change_bytes(data)
        return self.mutate(data, dice)


def load(name: str) -> Target:
    sys.addaudithook(_refuse_network)
    target: Target = importlib.import_module(f"fuzz.targets.{name}").TARGET
    return target


def _refuse_network(event: str, arguments: tuple[Any, ...]) -> None:
    """No input may lead to another host. An attempt is a fault, and is not carried out."""
    is_remote = event == "socket.connect" and arguments[0].family != socket.AF_UNIX
    if is_remote or event in ("socket.getaddrinfo", "socket.gethostbyname"):
        raise AssertionError(f"An input led to {event}{arguments}")


def scratch(name: str, data: bytes) -> Path:
    """Returns a path in the campaign's own temporary folder."""
    path = Path(tempfile.gettempdir(), name)
    path.unlink(missing_ok=True)  # ext4 waits for the disk when a file is overwritten.
    path.write_bytes(data)
    return path


def accepted(read: Callable[[], Value]) -> Value:
    """Treats a refusal as a fault too, for input that stoker wrote itself."""
    try:
        return read()
    except Exception as error:
        raise AssertionError(f"stoker refuses what it wrote: {error}") from error
