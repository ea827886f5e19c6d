"""The two places where a chat's model can be: in files here, or with a running server."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from stoker.cli.progress import progress_display
from stoker.client.http import Client
from stoker.client.management import RemoteModels
from stoker.describe import Shown
from stoker.models.model import Model, ModelfileInstructions
from stoker.models.store import Store
from stoker.notes import ignore_progress
from stoker.settings import Settings


@dataclass(frozen=True)
class Local:
    model: Model
    settings: Settings

    @property
    def name(self) -> str:
        return self.model.name

    def messages(self) -> Sequence[Mapping[str, Any]]:
        return self.model.instructions.messages

    def reply_limit(self) -> object:
        return self.model.instructions.parameters.get("num_predict")

    def describe(self, added: ModelfileInstructions) -> Shown:
        """With the system message and the parameters of `added` over the model's."""
        from stoker.describe import shown

        own = self.model.instructions
        parameters = {**own.parameters, **added.parameters}
        both = replace(own, system=added.system or own.system, parameters=parameters)
        return shown(replace(self.model, instructions=both), self.settings.go_template)

    def show_list(self, prefix: str) -> None:
        from stoker.cli.model_views import show_models

        models = Store(self.settings.paths).models()
        show_models([m for m in models if m.name.lower().startswith(prefix.lower())], False)

    def save_as(self, name: str, added: ModelfileInstructions) -> None:
        from stoker.fetch.create import Creation, create_model

        if self.model.origin != "file":
            creation = Creation(base=self.name, instructions=added)
        else:
            paths = filter(None, (*self.model.weights, self.model.projector))
            creation = Creation(files={path.name: path for path in paths}, instructions=added)
        with progress_display() as on_progress:
            create_model(name, creation, self.settings, on_progress)


@dataclass(frozen=True)
class Served:
    name: str
    client: Client
    models: RemoteModels

    @cached_property
    def description(self) -> Shown:
        return self.describe(ModelfileInstructions())

    def messages(self) -> Sequence[Mapping[str, Any]]:
        return self.description.messages

    def reply_limit(self) -> object:
        found = re.search(r"^num_predict +(\d+)$", self.description.parameters, re.MULTILINE)
        return int(found[1]) if found else None

    def describe(self, added: ModelfileInstructions) -> Shown:
        return self.models.shown(self.name, False, system=added.system, options=added.parameters)

    def show_list(self, prefix: str) -> None:
        from stoker.cli.model_views import show_remote_models

        models = self.models.listed()
        show_remote_models([m for m in models if m.name.lower().startswith(prefix.lower())], False)

    def save_as(self, name: str, added: ModelfileInstructions) -> None:
        parts = {"system": added.system, "parameters": added.parameters, "messages": added.messages}
        body = {"model": name, "from": self.name, **parts}
        self.models.follow("/api/create", body, ignore_progress)


Place = Local | Served
