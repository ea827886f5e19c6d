"""Which model names a server answers to."""

from dataclasses import dataclass, replace
from typing import Protocol

from stoker.errors import InputError
from stoker.models.model import Model
from stoker.models.store import Store


class Catalog(Protocol):
    @property
    def pinned(self) -> Model | None:
        """The one model of `serve -m`, which stays loaded. None for the whole store."""

    @property
    def aliases(self) -> tuple[str, ...]: ...

    def find_listed(self, name: str) -> Model:
        """Returns the model under the name that listings give it."""

    def find(self, name: str | None) -> Model:
        """Returns the model for a caller's name, under the name that replies should carry."""

    def models(self) -> list[Model]: ...


@dataclass(frozen=True)
class OneModel:
    """The catalog of `serve -m`. As in llama-server, the name selects nothing."""

    model: Model
    aliases: tuple[str, ...] = ()

    @property
    def pinned(self) -> Model:
        return self.model

    def find_listed(self, name: str) -> Model:
        return self.model

    def find(self, name: str | None) -> Model:
        return self.model

    def models(self) -> list[Model]:
        return [self.model]


@dataclass(frozen=True)
class StoredModels:
    store: Store
    pinned: None = None
    aliases: tuple[str, ...] = ()

    def find_listed(self, name: str) -> Model:
        return self.store.find(name)

    def find(self, name: str | None) -> Model:
        if not name:
            raise InputError("`model` is required. GET /v1/models lists the names.")
        model = self.store.find(name)
        return replace(model, name=name, stored_name=model.name)

    def models(self) -> list[Model]:
        return self.store.models()
