"""The one model that a command line asks to serve."""

from collections.abc import Sequence
from dataclasses import replace

from stoker.app.command_line import ModelRequest, ServeConfig
from stoker.errors import InputError
from stoker.facts.model import Model
from stoker.facts.reports import OnProgress, ignore_progress
from stoker.gguf import is_projector, model_facts
from stoker.launch.plan import LaunchPlan
from stoker.pull import find_local, obtain
from stoker.runtime.keyring import Keyring
from stoker.runtime.launch import Launch, LoadOptions, LoadRequest
from stoker.runtime.planning import plan_model
from stoker.runtime.profiles import plan_as_tuned
from stoker.runtime.warm.warmth import Warmth
from stoker.settings import Settings
from stoker.store.keys import KeyFile


def obtain_model(request: ModelRequest, settings: Settings, on_progress: OnProgress) -> Model:
    model = obtain(
        request.reference,
        settings,
        on_progress,
        file=request.hub_file,
        token=request.hub_token,
        offline=request.offline,
    )
    return _as_requested(model, request)


def find_model(request: ModelRequest, settings: Settings) -> Model:
    """As `obtain_model`, but nothing is downloaded or converted."""
    if request.hub_file:
        return obtain_model(replace(request, offline=True), settings, ignore_progress)
    return _as_requested(find_local(request.reference, settings), request)


def _as_requested(model: Model, request: ModelRequest) -> Model:
    if request.projector and not is_projector(model_facts([request.projector])):
        raise InputError(f"{request.projector} is not a projector. Give the model's mmproj file.")
    if request.projector or not request.uses_projector:
        others = {name: value for name, value in model.settings.items() if name != "MMPROJ"}
        model = replace(model, projector=request.projector, settings=others)
    return replace(model, name=request.aliases[0]) if request.aliases else model


def preview(
    config: ServeConfig, model: Model, *, vram: Sequence[int] | None, ram: int | None
) -> LaunchPlan:
    """Returns the plan that a server would launch, here or with `vram` and `ram` bytes."""
    settings, request = config.settings, LoadRequest.of(model, LoadOptions(), config.models)
    if vram is None and ram is None:
        plan = plan_as_tuned(model, request.config, config.engine, settings)
    else:  # What was measured here says nothing of another machine.
        plan = plan_model(model, request.config, config.engine, settings, vram=vram, ram=ram)
    warmth = Warmth(
        settings, Keyring(config.api_keys, KeyFile(settings.paths)).has_several_owners()
    )
    return warmth.arrange(Launch(request, plan), is_dry_run=True).launch.plan
