"""What the planner is told, the plan that it gives back, and that plan's command line."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from stoker.engine.info import Device, Engine
from stoker.errors import InputError
from stoker.gguf.header import ModelFacts
from stoker.launch.config import UNREAD, Choice, ModelConfig, Source
from stoker.launch.flags import NO_FLAGS, Flags, FlagSpec, Option, read_flags, words_of
from stoker.launch.memory import DeviceUse, MemoryUse, is_remote
from stoker.launch.preset.inputs import DraftFile
from stoker.launch.values import KEYWORD, REASONING_EFFORTS, REASONING_FORMATS, SWITCH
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
# Of the RAM, for the input layer, the engine itself and the margin, which Metal does not count.
_SHARE_BESIDE_METAL = 0.1

_C = ModelConfig
LOAD_SWITCHES = {
    "auto": (),
    "mlock": ("--mlock", "--no-mmap"),
    "mmap+mlock": ("--mlock",),
    "dio": ("--direct-io",),
    "none": ("--no-mmap",),
    "mmap": (),
}
"""Each load mode for the engines from before --load-mode."""
_LISTED_VALUES = re.compile(r"allowed values: ((?:\w+, )+\w+)|^\{([\w,]+)\}")
_EVERY_LAYER = "999"
# The engine knows the workers' devices only once it has read --rpc. The rest is for readers.
_FIRST = (_C.workers, _C.weights, _C.context, _C.threads, _C.batch, _C.micro_batch, _C.slots)
_PLACES = {setting: place for place, setting in enumerate(_FIRST)}
# An engine ignores a variable that it does not know, and nobody asked for the other two.
_DROPPED_IF_UNKNOWN = (Source.DEFAULT, Source.RULE, Source.VARIABLE)


@dataclass(frozen=True)
class GpuMemory:
    """A GPU that the engine can use, or a device of an RPC worker. Sizes are bytes."""

    id: str
    total: int
    free: int
    shares_ram: bool = False
    is_spare: bool = False
    """It is used only when named: a GPU under a second back end, or a small one beside a card."""

    @property
    def is_remote(self) -> bool:
        return is_remote(self.id)


@dataclass(frozen=True)
class Machine:
    """What a launch may use, as it would be with none of stoker's models loaded."""

    cores: int
    ram_total: int
    ram_free: int
    gpus: tuple[GpuMemory, ...] = ()
    ram_limit: int | None = None
    """The user's cap on all models together."""
    devices: tuple[Device, ...] = ()
    """This machine's own GPUs, as the engine lists them."""
    nvidia_mib: int = 0
    """The memory of its NVIDIA cards by the driver, which under Vulkan alone can tell them."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """The GGML_* and CUDA_* variables that an engine inherits."""

    def compressed(self) -> "Machine":
        """Returns a Mac as it is once other programs are compressed, up to Metal's limit."""
        limits = [gpu.total for gpu in self.gpus if gpu.id.startswith(("MTL", "Metal"))]
        most = max(limits) + int(self.ram_total * _SHARE_BESIDE_METAL) if limits else 0
        return replace(self, ram_free=max(self.ram_free, most))


@dataclass(frozen=True)
class LaunchFacts:
    """Everything that a plan depends on, besides the config."""

    model: Model
    header: ModelFacts
    engine: Engine
    machine: Machine
    projector: ModelFacts | None = None
    draft: DraftFile = field(default_factory=DraftFile)


@dataclass(frozen=True)
class ReportedOption:
    flag: str
    values: tuple[str, ...]
    source: str
    reason: str


@dataclass(frozen=True)
class LaunchPlan:
    """How one model is launched on one engine, and the memory that it will take."""

    config: ModelConfig
    """Complete, and checked against the engine."""
    env: Mapping[str, str]
    """Only what is added to the inherited environment."""
    notes: tuple[Note, ...]
    engine: Engine
    facts: ModelFacts
    devices: tuple[DeviceUse, ...]
    """RAM first, then each GPU that the engine may use."""
    padded_context: int
    """The tokens that all slots hold together: `config.context`, as the engine pads it."""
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
        return self.padded_context if self.is_unified else self.padded_context // self.slots

    @property
    def use(self) -> MemoryUse:
        return sum((device.use for device in self.devices), MemoryUse())

    @property
    def command(self) -> list[str]:
        """The engine's command line, but for the private socket that `EngineProcess` adds."""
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
        return replace(self, config=self.config.put(*choices))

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
            "context": self.padded_context,
            "slots": self.slots,
            "largest_context": self.largest_context,
            "options": self.options,
        }


def render(config: ModelConfig) -> list[tuple[Option, Choice[Any]]]:
    """Returns a checked config's options in order, each with the choice that it stands for."""
    flags = config.engine_flags or NO_FLAGS
    ordered = sorted(config.choices, key=lambda choice: _PLACES.get(choice.setting, len(_PLACES)))
    return [(option, choice) for choice in ordered for option in _spell(choice, flags)]


def _spell(choice: Choice[Any], flags: Flags) -> list[Option]:
    """Returns a choice as this engine spells it: no option, one or two."""
    setting, value = choice.setting, choice.value
    if not setting.flags:
        return []
    option = as_option(choice)
    if setting is _C.reasoning:
        return _spell_reasoning(option, value, flags)
    if setting is _C.load_mode and flags and "--load-mode" not in flags and value in LOAD_SWITCHES:
        return [Option(name, (), option.origin) for name in LOAD_SWITCHES[value]]
    if not (flag := flags.get(option.flag)):
        is_off = setting.type is SWITCH and not value
        synonyms = setting.flag.negations if is_off else setting.flag.names
        return [replace(option, flag=next((n for n in synonyms if n in flags), option.flag))]
    if setting is _C.flash_attention and not flag.hint:
        return [replace(option, values=())] if value == "on" else []
    if setting is _C.gpu_layers and value == "all" and "'all'" not in flag.description:
        return [replace(option, values=(_EVERY_LAYER,))]
    if setting.type is UNREAD and _keywords(flag):  # The engine compares them in lower case.
        return [replace(option, values=(option.values[0].strip().lower(),))]
    return [option]


def _spell_reasoning(option: Option, value: str, flags: Flags) -> list[Option]:
    """--reasoning is only a switch. Engines without it think unless their budget is 0."""
    if value in REASONING_FORMATS:
        return [replace(option, flag="--reasoning-format")]
    if value in REASONING_EFFORTS:
        switch = _spell_reasoning(replace(option, values=("on",)), "on", flags)
        return [*switch, replace(option, flag="--reasoning-effort")]
    if option.flag in flags or not flags:
        return [option]
    return [replace(option, flag="--reasoning-budget", values=("0",))] if value == "off" else []


def as_option(choice: Choice[Any]) -> Option:
    """Returns a choice in the spelling that it was given in, or else in its setting's first."""
    setting, flag = choice.setting, choice.setting.flag
    if setting.type is UNREAD:
        return Option(choice.value[0], choice.value[1:], choice.reason)
    if setting.type is SWITCH:
        usual = (flag.names if choice.value else flag.negations)[0]
        return Option(choice.flag or usual, (), choice.reason)
    return Option(choice.flag or flag.names[0], (setting.type.format(choice.value),), choice.reason)


def checked(config: ModelConfig, engine: Engine) -> ModelConfig:
    """Returns the config bound to an engine. A choice of the user's that it lacks is an error."""
    flags = read_flags(engine.help)
    kept = [choice for choice in config.choices if _is_taken(choice, flags, engine.name)]
    return replace(config, choices=tuple(kept), engine_flags=flags)


def _is_taken(choice: Choice[Any], flags: Flags, engine_name: str) -> bool:
    for option in _spell(choice, flags) if flags else ():
        if flag := flags.get(option.flag):
            _check_keyword(choice, option, flag)
        elif choice.source in _DROPPED_IF_UNKNOWN:
            return False
        else:
            nearest = flags.nearest(option.flag) if choice.source >= Source.EXTRA_ARGS else None
            advice = f"Did you mean {nearest}?" if nearest else "Remove it or use another engine."
            raise InputError(f"The engine {engine_name!r} has no flag {option.named}. {advice}")
    return True


def _check_keyword(choice: Choice[Any], option: Option, flag: FlagSpec) -> None:
    allowed = _keywords(flag) if choice.setting.type in (KEYWORD, UNREAD) else []
    if allowed and option.values[0] not in allowed:
        raise InputError(f"{option.named} is {option.values[0]!r}. Give {' or '.join(allowed)}.")


def _keywords(flag: FlagSpec) -> list[str]:
    if flag.hint.startswith("[on|"):
        return flag.hint.strip("[]").split("|")
    if "--load-mode" in flag.names:
        return list(LOAD_SWITCHES)
    listed = flag.hint and _LISTED_VALUES.search(f"{flag.hint} {flag.description}")
    return re.findall(r"\w+", listed[1] or listed[2]) if listed else []


def _sizes(use: MemoryUse) -> dict[str, int]:
    return {**asdict(use), "total": use.total}
