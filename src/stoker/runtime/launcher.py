"""Gathers the facts for a model, has its launch planned, and starts the engine."""

from collections.abc import Sequence
from dataclasses import dataclass

from stoker.engine.log import EngineLog
from stoker.engine.process import EngineProcess
from stoker.facts.engine import Engine
from stoker.facts.launch import Option
from stoker.facts.model import Model
from stoker.gguf import model_facts
from stoker.hardware import usable_cores
from stoker.plan.arguments import render
from stoker.plan.launch import plan_launch
from stoker.runtime.instance import Instance, Launch
from stoker.settings import Settings

_DEFAULT_LOADED_MODELS = 3


@dataclass(frozen=True)
class Launcher:
    settings: Settings
    engine: Engine
    options: Sequence[Option] = ()

    def prepare(self, model: Model) -> Launch:
        """Reads files, so it belongs off the event loop."""
        facts = model_facts(model.weights)
        if model.projector:
            model_facts([model.projector])
        plan = plan_launch(model, facts, self.options, self.engine, usable_cores())
        capacity = {"models": self.settings.max_loaded_models or _DEFAULT_LOADED_MODELS}
        return Launch(model, facts, plan, {"models": 1}, capacity)

    def start(self, launch: Launch) -> Instance:
        command = [*self.engine.command, *render(launch.plan.options)]
        log = EngineLog(self.settings.paths.logs)
        return Instance(launch, EngineProcess(command, launch.plan.env, log))
