"""Turns what a user typed (a name, a repository or a path) into a model, pulling it if need be.

hf.co names go to Hugging Face, and all others to a registry. The network code is imported only when
it is needed, so that finding a model does not pay for it.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.errors import InputError, NotFoundError, StokerError
from stoker.fetch.importing import convert_folder
from stoker.files import identity_of
from stoker.models.in_place import has_safetensors, list_files, open_file, open_folder
from stoker.models.model import Model
from stoker.models.names import (
    DEFAULT_HOST,
    Name,
    file_tag,
    is_hub_address,
    parse_name,
    with_hub_hint,
)
from stoker.models.store import DamagedModelError, Store
from stoker.notes import OnProgress, Progress, ignore_progress
from stoker.settings import Settings

if TYPE_CHECKING:
    from stoker.fetch.preflight import Preview

_CONVERTED_NAMESPACE = "converted"
_PATH_SIGNS = re.compile(r"^([./~\\]|\w:[/\\])|\.(gguf|safetensors|bin)$", re.IGNORECASE)


def pull_model(
    reference: str,
    settings: Settings,
    on_progress: OnProgress,
    *,
    token: str | None = None,
    revision: str | None = None,
    insecure: bool = False,
) -> Model:
    """Brings the name up to date with its repository, downloading only what is not on disk.

    If `on_progress` raises, the pull stops and what has arrived is kept for the next.
    """
    if is_hub_address(reference):
        from stoker.fetch.hub import HubPull

        return HubPull(parse_name(reference), settings, on_progress, token, revision).run()
    with _hinting(reference):
        name = parse_name(reference)
        if revision:
            raise InputError(
                f"Only hf.co names have revisions. Choose a version of {name} by its tag."
            )
        return _pull_from_registry(reference, settings, on_progress, insecure=insecure)


def preview_pull(
    reference: str,
    missing: NotFoundError,
    settings: Settings,
    *,
    file: str | None,
    token: str | None,
) -> "Preview":
    """Describes what `obtain` would pull for a missing model, and raises if it would refuse."""
    from stoker.fetch.hub import HubPull
    from stoker.fetch.registry import RegistryPull

    if is_hub_address(reference):
        return HubPull(_hub_name(reference, file), settings, ignore_progress, token).preview()
    if looks_like_path(reference) or not is_pullable(reference):
        raise missing
    with _instead_of(missing):
        _check_scheme(reference, insecure=False)
        name = parse_name(reference)
        return RegistryPull(name, settings, ignore_progress, insecure=False).preview()


def push_model(
    name: str, settings: Settings, on_progress: OnProgress, *, insecure: bool = False
) -> None:
    """Sends a model to the registry that its name gives. If `on_progress` raises, it stops."""
    from stoker.fetch.push import push

    on_progress(Progress("retrieving manifest"))
    _check_scheme(name, insecure)
    push(name, settings, on_progress, insecure=insecure)


def obtain(
    reference: str,
    settings: Settings,
    on_progress: OnProgress,
    *,
    file: str | None = None,
    token: str | None = None,
    offline: bool = False,
) -> Model:
    """Finds the model, and pulls or converts it if it is not there.

    `file` names one file of a repository.
    """
    store = Store(settings.paths)
    if is_hub_address(reference):
        name = _hub_name(reference, file)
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
        with _instead_of(missing):
            return _pull_from_registry(reference, settings, on_progress, insecure=False)
    if isinstance(found, Model):
        return found
    if found.is_dir() and has_safetensors(list_files(found)):
        return convert_folder(store, found, _name_for(found), None, on_progress)
    return _open_path(found)


def find_local(reference: str, settings: Settings) -> Model:
    """Finds the model as `obtain` does, but downloads and converts nothing."""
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
    """Returns whether a missing model is a name to download, rather than a mistyped path.

    `models/typo` beside a folder `models` is a path, and so is `a/b/c` unless `a` could be a host.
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


def _check_scheme(reference: str, insecure: bool) -> None:
    if reference.strip().lower().startswith("http://") and not insecure:
        refusal = InputError("insecure protocol http")
        refusal.add_note("Add --insecure to allow it.")
        raise refusal


@contextmanager
def _hinting(reference: str) -> Iterator[None]:
    try:
        yield
    except StokerError as error:
        message = ". ".join([str(error), *getattr(error, "__notes__", ())])
        if (hinted := with_hub_hint(message, reference)) != message:
            error.args, error.__notes__ = (hinted,), []
        raise


@contextmanager
def _instead_of(missing: NotFoundError) -> Iterator[None]:
    """Keeps the store's answer in a failure, since the name may be a stored one, mistyped."""
    try:
        yield
    except StokerError as error:
        raise NotFoundError(f"{missing} It could not be pulled: {error}") from error


def _pull_from_registry(
    reference: str, settings: Settings, on_progress: OnProgress, *, insecure: bool
) -> Model:
    from stoker.fetch.registry import RegistryPull
    from stoker.launch.template import fetch_ahead

    _check_scheme(reference, insecure)
    model = RegistryPull(parse_name(reference), settings, on_progress, insecure=insecure).run()
    fetch_ahead(model, settings.paths, on_progress)
    return model


def _hub_name(reference: str, file: str | None) -> Name:
    name = parse_name(reference)
    return replace(name, tag=file_tag(file)) if file else name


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
    """Gives each folder one name, so that a new conversion replaces the last."""
    folder = folder.resolve()
    model = file_tag(folder.name[:80]) or "model"
    return Name(DEFAULT_HOST, _CONVERTED_NAMESPACE, model, identity_of([str(folder)])[:8])
