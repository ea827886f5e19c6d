"""Forgets conversations: one, or those of a model. None of it needs a running server."""

import contextlib

from stoker.errors import StokerError
from stoker.facts.model import Model
from stoker.facts.reports import Note
from stoker.runtime.warm import topics
from stoker.runtime.warm.callers import label_of
from stoker.runtime.warm.folder import Folder
from stoker.runtime.warm.snapshots import Snapshot
from stoker.settings import Paths
from stoker.store import Store


def forget_conversation(paths: Paths, name: str, owner: str | None = None) -> int:
    """Returns how many snapshots it had. Without an owner, those of every key go."""
    return len(Folder(paths).forget(topics.of_conversation(label_of(name), owner)))


def forget_model(paths: Paths, name: str, model: Model | None) -> list[Snapshot]:
    """Deletes those made under the name, or from the model's weights under any other."""
    by_weights = [topics.of_weights(model.identity)] if model else []
    return Folder(paths).forget(topics.of_model(name), *by_weights)


def remove_model(paths: Paths, name: str) -> list[Note]:
    """Conversations under another name of the same weights stay for as long as one is left."""
    store, model = Store(paths), None
    with contextlib.suppress(StokerError):  # A damaged model can be removed.
        model = store.find(name)
    notes = store.remove(name)
    if model and any(other.identity == model.identity for other in store.models()):
        model = None
    forget_model(paths, name, model)
    return notes
