"""The one model that a command line asks to serve."""

from dataclasses import replace

from stoker.app.command_line import ModelRequest
from stoker.errors import InputError
from stoker.facts.model import Model
from stoker.facts.reports import OnProgress
from stoker.gguf import is_projector, model_facts
from stoker.pull import obtain
from stoker.settings import Settings


def obtain_model(request: ModelRequest, settings: Settings, on_progress: OnProgress) -> Model:
    model = obtain(
        request.reference,
        settings,
        on_progress,
        file=request.hub_file,
        token=request.hub_token,
        offline=request.offline,
    )
    projector = request.projector or (model.projector if request.uses_projector else None)
    if request.projector and not is_projector(model_facts([request.projector])):
        raise InputError(f"{request.projector} is not a projector. Give the model's mmproj file.")
    name = request.aliases[0] if request.aliases else model.name
    return replace(model, name=name, projector=projector)
