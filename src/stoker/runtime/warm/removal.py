"""Finds a model's snapshots, and removes them with it."""

import contextlib

from stoker.errors import StokerError
from stoker.facts.model import Model
from stoker.facts.reports import Note
from stoker.runtime.warm.folder import Folder
from stoker.runtime.warm.snapshots import Snapshot
from stoker.settings import Paths
from stoker.store import Store
from stoker.store.names import parse_name


def snapshots_of(folder: Folder, name: str, model: Model | None) -> list[Snapshot]:
    """Those made under the name, or from the model's weights under any other."""
    return [
        snapshot
        for snapshot in folder.snapshots()
        if _plain(snapshot.model) == _plain(name) or (model and snapshot.weights == model.identity)
    ]


def remove_model(paths: Paths, name: str) -> list[Note]:
    """Conversations under another name of the same weights stay for as long as one is left."""
    store, folder, model = Store(paths), Folder(paths), None
    with contextlib.suppress(StokerError):  # A damaged model can be removed.
        model = store.find(name)
    notes = store.remove(name)
    if model and folder.snapshots() and any(m.identity == model.identity for m in store.models()):
        model = None
    folder.remove(snapshots_of(folder, name, model))
    return notes


def _plain(name: str) -> str:
    try:
        return str(parse_name(name)).lower()
    except StokerError:
        return name
