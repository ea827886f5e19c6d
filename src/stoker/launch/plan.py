"""What the planner is told, and the plan that it gives back."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from stoker.engine.info import Engine
from stoker.gguf.header import ModelFacts
from stoker.launch.config import Choice, ModelConfig, Source
from stoker.launch.flags import words_of
from stoker.launch.machine import DeviceUse, Machine, Use
from stoker.launch.preset.facts import DraftFile
from stoker.launch.render import as_option, render
from stoker.models.model import Model
from stoker.notes import Note

SOURCE_NAMES = {
    Source.DEFAULT: "default",
    Source.AUTO: "auto",
    Source.TUNED: "tuned",
    Source.RULE: "planner",
    Source.OLLAMA_VARIABLE: "environment",
    Source.VARIABLE: "environment",
    Source.MODEL: "preset",
    Source.REQUEST: "preset",
    Source.PRESET: "preset",
    Source.EXTRA_ARGS: "preset",
    Source.SECTION: "preset",
    Source.FLAG: "user",
    Source.STOKER: "stoker",
}
"""Each source as `plan --json` names it."""


@dataclass(frozen=True)
class LaunchFacts:
    """Everything that a plan depends on, besides the config."""

    model: Model
    header: ModelFacts
    engine: Engine
    machine: Machine
    projector: ModelFacts | None = None
    draft: ModelFacts | None = None
    draft_file: DraftFile = field(default_factory=DraftFile)


@dataclass(frozen=True)
class ReportedOption:
    flag: str
    values: tuple[str, ...]
    source: str
    reason: str


@dataclass(frozen=True)
class LaunchPlan:
    config: ModelConfig
    """Complete, and checked against the engine."""
    env: Mapping[str, str]
    """Only what is added to the inherited environment."""
    notes: tuple[Note, ...]
    engine: Engine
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
    is_context_fixed: bool
    """Whether a flag or a preset chose the context, so that no request can change it."""
    growth_limit: int
    """The most tokens for one request that fit without moving weights off a GPU."""
    workers: tuple[str, ...] = ()
    """The addresses of the RPC workers that it takes."""
    checkpoint: int = 0
    """The bytes of a slot's state that cannot be rewound: its windows and recurrent state."""

    @property
    def context_per_request(self) -> int:
        return self.context if self.is_unified else self.context // self.slots

    @property
    def use(self) -> Use:
        return sum((device.use for device in self.devices), Use())

    @property
    def command(self) -> list[str]:
        """The engine's command line, but for the private socket that its supervisor adds."""
        options = (option for option, _ in render(self.config.for_launch()))
        return [*self.engine.command, *words_of(options)]

    @property
    def options(self) -> list[ReportedOption]:
        """Each flag with who chose it, and then what goes with each request in place of a flag."""
        launched = self.config.for_launch()
        sent = [c for c in self.config.choices if c.setting.flags and c not in launched.choices]
        sent = [choice for choice in sent if not choice.setting.accumulates]
        return [
            *(
                ReportedOption(option.flag, option.values, SOURCE_NAMES[c.source], c.reason)
                for option, c in render(launched)
            ),
            *(
                ReportedOption(o.flag, o.values, "preset", f"{o.origin}, sent with each request")
                for o in map(as_option, sent)
            ),
        ]

    def putting(self, *choices: Choice[Any]) -> Self:
        config = self.config
        for choice in choices:
            config = config.put(choice)
        return replace(self, config=config)

    def noting(self, *notes: Note) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def report(self, model: Model, notes: tuple[Note, ...]) -> dict[str, object]:
        """Returns the plan as `stoker plan --json` and `GET /stoker/plan` give it."""
        return {
            "args": self.command,
            "env": dict(self.env),
            "notes": [*notes, *self.notes],
            "memory": _sizes(self.use),
            "devices": [
                {"name": device.name, "capacity": device.capacity, **_sizes(device.use)}
                for device in self.devices
            ],
            "model": model.name,
            "engine": self.engine.name,
            "kernels": asdict(self.engine.kernels),
            "context": self.context,
            "slots": self.slots,
            "largest_context": self.largest_context,
            "options": self.options,
        }


def _sizes(use: Use) -> dict[str, int]:
    return {**asdict(use), "total": use.total}
