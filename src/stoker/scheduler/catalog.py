"""Which model names a server answers to."""

from dataclasses import dataclass
from typing import Protocol

from stoker.engine.protocol import Json
from stoker.models.model import Model


class Catalog(Protocol):
    @property
    def pinned(self) -> Model | None:
        """The one model of `serve -m`, which stays loaded. None for the whole store."""

    def details(self, model: Model) -> Json:
        """Returns what llama-server's listing says of a model's names and source."""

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

    def details(self, model: Model) -> Json:
        return {"aliases": self.aliases}

    def find_listed(self, name: str) -> Model:
        return self.model

    def find(self, name: str | None) -> Model:
        return self.model

    def models(self) -> list[Model]:
        return [self.model]
