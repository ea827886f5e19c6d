"""The projector and the draft model that a launch names, found and checked."""

import os
from dataclasses import replace
from pathlib import Path

from stoker.errors import InputError, NotFoundError, StokerError
from stoker.facts.model import Model, ModelFacts
from stoker.gguf import is_projector, model_facts
from stoker.launch.config import ModelConfig
from stoker.launch.preset.facts import DraftFile, shape_of
from stoker.settings import Settings
from stoker.store import Store, open_file


def find_projector(
    model: Model, config: ModelConfig, settings: Settings
) -> tuple[Model, ModelFacts | None]:
    """MMPROJ is a file, or a stored model that has a projector."""
    if name := config.projector_name:
        try:
            path = _file(name, model) or Store(settings.paths).find(name).projector
        except NotFoundError:
            path = None
        if path is None:
            raise InputError(f"The projector {name} is not there. Correct MMPROJ or remove it.")
        model = replace(model, projector=path)
    if model.projector is None:
        return model, None
    facts = model_facts([model.projector])
    if not is_projector(facts):
        raise InputError(f"{model.projector} is not a projector. Give the model's mmproj file.")
    return model, facts


def find_draft(
    model: Model, config: ModelConfig, settings: Settings
) -> tuple[DraftFile, ModelFacts | None]:
    """A flag's draft must be there. A preset's may be missing, which the planner notes."""
    if path := config.draft_model:
        return DraftFile(), model_facts(open_file(path).weights)
    name = config.draft_name
    if not name:
        return DraftFile(), None
    try:
        file = _file(name, model)
        draft = open_file(file) if file else Store(settings.paths).find(name)
        facts = model_facts(draft.weights)
    except StokerError as error:
        return DraftFile(error=str(error)), None
    is_main = draft.weights[0].samefile(model.weights[0])
    return DraftFile(str(draft.weights[0]), shape_of(facts), is_main_model=is_main), facts


def _file(name: str, model: Model) -> Path | None:
    """As given, or beside the model."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - it leaves an unknown ~user be
    return next(filter(os.path.isfile, (path.absolute(), model.weights[0].parent / path)), None)
