"""What the local user means by a model: a name, a repository or a path."""

import os
import re
from dataclasses import replace
from pathlib import Path

from stoker.errors import InputError, NotFoundError, StokerError
from stoker.facts.model import Model
from stoker.facts.reports import OnProgress
from stoker.pull.conversion import has_safetensors
from stoker.pull.importing import convert_folder, open_folder
from stoker.pull.pulling import pull_model
from stoker.settings import Settings
from stoker.store import Store, open_file
from stoker.store.in_place import identity_of, list_files
from stoker.store.names import DEFAULT_HOST, Name, file_tag, is_hub_address, parse_name
from stoker.store.store import DamagedModelError

_CONVERTED_NAMESPACE = "converted"
_PATH_SIGNS = re.compile(r"^([./~\\]|\w:[/\\])|\.(gguf|safetensors|bin)$", re.IGNORECASE)


def obtain(
    reference: str,
    settings: Settings,
    on_progress: OnProgress,
    *,
    file: str | None = None,
    token: str | None = None,
    offline: bool = False,
) -> Model:
    """Pulls, or converts, only what is not there yet.

    `file` names one file of a repository.
    """
    store = Store(settings.paths)
    if is_hub_address(reference):
        name = parse_name(reference)
        name = replace(name, tag=file_tag(file)) if file else name
        try:
            return store.find(str(name))
        except (NotFoundError, DamagedModelError):
            if offline:
                raise
        return pull_model(str(name), settings, on_progress, token=token)
    if file:
        raise InputError(f"{file} can be chosen only from a repository. Give hf.co/ORG/REPO too.")
    try:
        found = _name_or_path(store, reference)
    except NotFoundError as missing:
        if offline or not is_pullable(reference):
            raise
        try:
            return pull_model(reference, settings, on_progress)
        except StokerError as error:  # The name may be a stored one, mistyped.
            raise NotFoundError(f"{missing} It could not be pulled: {error}") from error
    if isinstance(found, Model):
        return found
    if found.is_dir() and has_safetensors(list_files(found)):
        return convert_folder(store, found, _name_for(found), None, on_progress)
    return _open_path(found)


def find_local(reference: str, settings: Settings) -> Model:
    """As `obtain`, but nothing is downloaded or converted."""
    store = Store(settings.paths)
    found = _name_or_path(store, reference)
    if isinstance(found, Model):
        return found
    if found.is_dir() and has_safetensors(list_files(found)):
        try:
            return store.find(str(_name_for(found)))
        except NotFoundError:
            raise InputError(
                f"{found} holds safetensors. Convert them with `stoker import {found} NAME`."
            ) from None
    return _open_path(found)


def is_pullable(reference: str) -> bool:
    """Whether a model that is missing is a name to download, rather than a mistyped path.

    Not `models/typo` beside a folder `models`, nor `a/b/c` unless `a` could be a host.
    """
    if is_hub_address(reference):
        return True
    try:
        host = parse_name(reference).host
    except InputError:
        return False
    first, slash, _ = reference.partition("/")
    is_host = host.lower() == "localhost" or "." in host or ":" in host
    return is_host and not (slash and os.path.lexists(first))


def looks_like_path(reference: str) -> bool:
    return bool(_PATH_SIGNS.search(reference)) and not is_hub_address(reference)


def _name_or_path(store: Store, reference: str) -> Model | Path:
    """A stored name outranks a file of that name in the working folder; `./` means the file."""
    try:
        return store.find(reference)
    except NotFoundError:
        path = Path(os.path.expanduser(reference))  # noqa: PTH111 - it leaves an unknown ~user be
        is_there = reference and not is_hub_address(reference) and os.path.lexists(path)
        if is_there or looks_like_path(reference):
            return path.absolute()
        raise


def _open_path(path: Path) -> Model:
    return open_folder(path, None) if path.is_dir() else open_file(path)


def _name_for(folder: Path) -> Name:
    """One name for each folder, so that a new conversion replaces the last."""
    folder = folder.resolve()
    model = file_tag(folder.name[:80]) or "model"
    return Name(DEFAULT_HOST, _CONVERTED_NAMESPACE, model, identity_of([str(folder)])[:8])
