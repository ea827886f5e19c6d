from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from stoker.facts.engine import Engine
from stoker.facts.machine import Machine
from stoker.facts.memory import DeviceUse, Use
from stoker.facts.model import Model, ModelFacts
from stoker.facts.preset import PlannerFacts
from stoker.facts.reports import Note

Source = Literal["user", "preset", "environment", "planner", "auto", "default", "stoker"]
"""Who chose a value.

`planner` is one of the preset's rules, and `default` the planner's value for a key that the preset
lacks, which an `auto` choice may replace. `stoker` is what every launch needs on any machine.
"""


@dataclass(frozen=True)
class Option:
    """One llama-server flag with its values."""

    flag: str
    values: tuple[str, ...] = ()
    source: Source = "user"
    reason: str = ""


@dataclass(frozen=True)
class Plan:
    options: tuple[Option, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    """Only what is added to the inherited environment."""
    notes: tuple[Note, ...] = ()


@dataclass(frozen=True)
class Wishes:
    """What the user asked for. Flags win over the preset, and the preset over variables."""

    preset: Mapping[str, str] = field(default_factory=dict)
    options: tuple[Option, ...] = ()
    """Flags (source `user`) and `LLAMA_ARG_*` variables (source `environment`)."""


@dataclass(frozen=True)
class LaunchFacts:
    """Everything that a plan depends on, besides the user's wishes."""

    model: Model
    header: ModelFacts
    engine: Engine
    machine: Machine
    planner: PlannerFacts
    projector: ModelFacts | None = None
    draft: ModelFacts | None = None


@dataclass(frozen=True)
class LaunchPlan:
    plan: Plan
    """Checked against the engine, and without a host, port or key: the supervisor adds those."""
    facts: ModelFacts
    devices: tuple[DeviceUse, ...]
    """RAM first, then each GPU that the engine may use."""
    context: int
    """The tokens that all slots hold together."""
    slots: int
    is_unified: bool
    """Whether the slots share one pool; otherwise each has `context // slots` tokens."""
    largest_context: int
    """The largest `--ctx-size` that fits, up to what the slots can use."""

    @property
    def use(self) -> Use:
        return sum((device.use for device in self.devices), Use())
