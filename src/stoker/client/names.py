"""Tells apart the forms of a MODEL argument: a name or a path."""

import os
from pathlib import Path

from stoker.errors import InputError, StokerError
from stoker.models.names import parse_name
from stoker.models.store import Store


def is_path(reference: str) -> bool:
    return Path(reference).is_absolute()


def is_stored(reference: str, store: Store) -> bool:
    try:
        store.find(reference)
    except StokerError:
        return False
    return True


def anchored(reference: str, store: Store) -> str:
    """Makes a path absolute and leaves a name as it is. A stored name outranks a file."""
    path = os.path.expanduser(reference)  # noqa: PTH111 - it leaves an unknown ~user be
    if not is_stored(reference, store) and (os.path.lexists(path) or path.startswith(".")):
        return str(Path(path).absolute())
    return path


def canonical(reference: str) -> str:
    """Returns one spelling for all those of a model, such as `Chat` and `chat:latest`."""
    if is_path(reference):
        return reference
    try:
        return str(parse_name(reference)).lower()
    except InputError:
        return reference
