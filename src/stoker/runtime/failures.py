"""Records of what a model's launch failed with. They expire, since the cause may pass."""

import contextlib
import hashlib
import time
from dataclasses import dataclass
from pathlib import Path

from stoker.errors import StokerError
from stoker.files import load_record, save_record

_FORMAT = 1


@dataclass(frozen=True)
class _Failure:
    cause: str
    at: float


def path_for(folder: Path, key: list[object]) -> Path:
    return folder / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:24]}.json"


def record(path: Path, cause: str) -> None:
    with contextlib.suppress(OSError):
        save_record(path, _Failure(cause, time.time()), _FORMAT)


def recall(path: Path, seconds: float) -> str | None:
    """The cause of a failure within the last `seconds`, and the way to try again."""
    try:
        failure = load_record(path, _Failure, _FORMAT)
    except (StokerError, OSError):
        return None
    if failure is None or not 0 <= time.time() - failure.at < seconds:
        return None
    return f"{failure.cause}\nDelete {path} to try it again."
