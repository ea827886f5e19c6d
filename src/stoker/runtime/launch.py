"""A model with its plan, ready to be started, and when one launch can serve for another."""

from collections.abc import Mapping
from dataclasses import dataclass

from stoker.facts.launch import LaunchPlan, Option
from stoker.facts.memory import RAM
from stoker.facts.model import Model
from stoker.runtime.sampling import launch_settings

_CONTEXT = ("-c", "--ctx-size")


def launch_key(model: Model) -> str:
    """Equal for two names of the same files, and whatever their sampling settings."""
    settings = sorted(launch_settings(model.settings).items())
    return f"{model.identity} {settings}" if settings else model.identity


@dataclass(frozen=True)
class Launch:
    model: Model
    planned: LaunchPlan
    most_models: int | None = None

    @property
    def key(self) -> str:
        return launch_key(self.model)

    @property
    def needs(self) -> Mapping[str, int]:
        """Never above the capacity: the user may have forced a model that does not fit."""
        devices = self.planned.devices
        return {"models": 1} | {d.name: min(d.use.total, d.capacity) for d in devices}

    def needs_when_holding(self, resident_bytes: int) -> Mapping[str, int]:
        ram = min(max(self.needs[RAM], resident_bytes), self.capacity[RAM])
        return {**self.needs, RAM: ram}

    @property
    def capacity(self) -> Mapping[str, int]:
        devices = self.planned.devices
        return {"models": self.most_models or 2**31} | {d.name: d.capacity for d in devices}

    def can_stand_in_for(self, other: "Launch") -> bool:
        """Each has all that the other was asked for, and this one at least as much context."""
        ours, theirs = self.planned.plan, other.planned.plan
        return (
            self.model.identity == other.model.identity
            and ours.env == theirs.env
            and _asked(ours.options) <= _words(theirs.options)
            and _asked(theirs.options) <= _words(ours.options)
            and self.planned.context >= other.planned.context
        )


def _words(options: tuple[Option, ...]) -> set[tuple[str, ...]]:
    return {(option.flag, *option.values) for option in options}


def _asked(options: tuple[Option, ...]) -> set[tuple[str, ...]]:
    chosen = (o for o in options if o.source not in ("auto", "stoker") and o.flag not in _CONTEXT)
    return _words(tuple(chosen))
