"""What the preset rules read of a config, a model and a machine, and what a rule gives back.

Among the facts, 0, "" and None mean unknown. A property that looks for a cause returns it in
words, and "" when there is none.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from stoker.engine.info import Device
from stoker.gguf.header import ModelFacts
from stoker.launch.architectures import Hparams, ssm_elements
from stoker.launch.config import Choice, ModelConfig, Setting, Source
from stoker.launch.memory import element_bytes
from stoker.launch.preset.keys import KEY_OF, KEYS
from stoker.launch.values import Layers
from stoker.notes import Note
from stoker.units import MIB

_RECURRENT_ELEMENT_BYTES = 4

T = TypeVar("T")
_C = ModelConfig
EVERY_LAYER = 999
_USABLE_VRAM_SHARE = 0.9
_VARIABLES = (Source.OLLAMA_VARIABLE, Source.VARIABLE)
_KEYS = (Source.MODEL, Source.REQUEST, Source.PRESET)


@dataclass(frozen=True)
class DraftFile:
    """What a preset's MODEL_DRAFT led to. Of a flag's draft there is only the header."""

    path: str = ""
    header: ModelFacts | None = None
    error: str = ""
    is_main_model: bool = False


@dataclass(frozen=True)
class Listener:
    """Where Loki has the engine listen. stoker's engines have none: they are private."""

    host: str
    port: str
    api_key: str = ""
    slot_folder: str = ""


@dataclass(frozen=True)
class PresetFacts:
    model: str
    """The path of the first shard."""
    header: ModelFacts | None = None
    model_bytes: int = 0
    projector: str = ""
    projector_bytes: int = 0
    draft: DraftFile = DraftFile()

    help: str = ""
    engine_build: int = 0
    """Only a number that can be trusted: source builds report anything."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """The GGML_* and CUDA_* variables that the engine inherits."""

    ram_mib: int = 0
    ram_free_mib: int = 0
    has_unified_memory: bool = False
    gpus: int = 0
    """NVIDIA cards that are visible."""
    vram_mib: int = 0
    """The total memory of those cards."""
    devices: tuple[Device, ...] = ()
    threads: int = 0
    """The usable cores, where a container leaves fewer than the engine would take."""

    listener: Listener | None = None
    is_external: bool = False
    """Whether the preset is for a remote API."""
    drafts_beside_projector: bool = False
    """Loki does not let SPEC=auto do so, though the engines that it accepts can."""
    speculation_failure: str = ""
    """Why an earlier launch of this configuration with SPEC=auto failed."""


class StateSize(NamedTuple):
    """Loki's rough size of a conversation's state, in bytes; both are 0 when unknown.

    It only decides whether a key is honoured. What fits is decided by `launch.memory`.
    """

    per_token: float
    recurrent: int

    def of(self, tokens: int) -> float:
        return self.per_token * tokens + self.recurrent


def state_size(model: Hparams, key_type: str, value_type: str) -> StateSize:
    if not (model.key_length and model.value_length and model.blocks):
        return StateSize(0, 0)
    by_layer = model.items("attention.head_count_kv")
    interval = model.number("full_attention_interval")
    if model.has_ssm and interval and not by_layer:
        attending = model.blocks // interval
        heads, recurrent = attending * model.kv_heads[0], model.blocks - attending
    else:
        by_layer = by_layer or model.kv_heads
        heads, recurrent = sum(by_layer), by_layer.count(0) if model.has_ssm else 0
    keys, values = heads * model.key_length, heads * model.value_length
    per_token = keys * element_bytes(key_type) + values * element_bytes(value_type)
    return StateSize(per_token, _RECURRENT_ELEMENT_BYTES * recurrent * ssm_elements(model))


class EngineVariable(NamedTuple):
    name: str
    value: str


Decisions = Iterator[Choice[Any] | EngineVariable | Note]


class Obstacle(NamedTuple):
    """Why a key is refused. `code` ends the note's code."""

    code: str
    text: str

    def note(self, prefix: str, refusal: str) -> Note:
        return warning(f"{prefix}-{self.code}", f"{refusal}: {self.text}.")


def first_obstacle(*rows: tuple[object, str, str]) -> Obstacle | None:
    """Returns the obstacle of the first row whose condition holds."""
    return next((Obstacle(code, text) for applies, code, text in rows if applies), None)


def warning(code: str, text: str) -> Note:
    return Note(code, text, "warning")


def fits_vram(needed_bytes: float, vram_mib: int) -> bool:
    return needed_bytes <= _USABLE_VRAM_SHARE * (vram_mib * MIB)


def is_key(choice: Choice[Any]) -> bool:
    """Whether the rules treat a choice as a preset's key, as they do Ollama's options."""
    return not choice.setting.flags or (choice.setting in KEY_OF and choice.source in _KEYS)


@dataclass(frozen=True)
class Inputs:
    """A config and its facts. The rules tell a preset's `keys` from what is `given` otherwise."""

    config: ModelConfig
    facts: PresetFacts
    default_context: int = 32768
    """Stands in where no key and no flag gives a context."""
    is_tensor_mode: bool = False
    has_side_slot: bool = False

    @cached_property
    def keys(self) -> ModelConfig:
        return self.config.only(is_key)

    @cached_property
    def given(self) -> ModelConfig:
        """What the engine is told whatever the keys say: by flags, or else by variables."""
        return self.config.only(lambda choice: not is_key(choice))

    @cached_property
    def flags(self) -> ModelConfig:
        return self.given.only(lambda choice: choice.source not in _VARIABLES)

    @cached_property
    def variables(self) -> ModelConfig:
        return self.given.only(lambda choice: choice.source in _VARIABLES)

    def flag_starting(self, prefix: str) -> str:
        names = (choice.setting.flag.names[0] for choice in self.flags.choices)
        return next((name for name in names if name.startswith(prefix)), "")

    def inherited(self, name: str) -> str:
        return self.facts.variables.get(name, "").strip()

    def engine_has(self, text: str) -> bool:
        return text in self.facts.help

    # What a rule gives back

    def honour(
        self, setting: Setting[T], value: T, key: Setting[Any] | None = None, flag: str = ""
    ) -> Choice[T]:
        """Returns a choice in the name of the setting's own key, or of another."""
        if asked := self.keys.choice(key or setting):
            return Choice(setting, value, asked.source, asked.reason, flag)
        return Choice(setting, value, Source.DEFAULT, f"{KEY_OF[key or setting]} is not set", flag)

    def as_written(self, setting: Setting[T], flag: str = "") -> Choice[T]:
        return self.honour(setting, self.keys.get(setting), flag=flag)

    def unreadable(self, key: Setting[Any]) -> list[Note]:
        """Returns a warning if the key has a value that is passed over."""
        name = KEY_OF[key]
        advice = f"Give {KEYS[name].type.expected}."
        found = (text for text in self.keys.unreadable_keys if text.startswith(f"{name}="))
        return [warning(f"{_slug(name)}-invalid", f"{text} is ignored. {advice}") for text in found]

    def unsupported(self, key: Setting[Any], lacking: str = "") -> Note:
        name, lacking = KEY_OF[key], lacking or key.flag.names[0]
        text = f"{name} is ignored: this engine has no {lacking}. Use a newer engine."
        return warning(f"{_slug(name)}-unsupported", text)

    def passed_on(self, key: Setting[Any]) -> Decisions:
        """Gives a key's value to the engine's flag, unless the user has set that flag too."""
        if self.given.has(key):
            return
        yield from self.unreadable(key)
        if self.keys.has(key) and self.keys.get(key) is not None:  # None is `auto`.
            is_supported = self.engine_has(key.flag.names[0])
            yield self.as_written(key) if is_supported else self.unsupported(key)

    def is_unset(self, key: Setting[Any]) -> bool:
        """Whether no key, flag or variable says anything of the setting."""
        return not (self.config.has(key) or self.unreadable(key))

    # The model and its context

    @cached_property
    def model(self) -> Hparams:
        header = self.facts.header
        return Hparams(header.architecture, header.hparams) if header else Hparams("", {})

    @property
    def knows_model(self) -> bool:
        return self.facts.header is not None and self.facts.model_bytes > 0

    @property
    def has_projector(self) -> bool:
        return bool(self.facts.projector) or self.flags.has(_C.projector)

    @property
    def context(self) -> int:
        """The tokens before a side slot doubles them; 0 leaves the number to the engine."""
        chosen = self.flags.choice(_C.context) or self.keys.choice(_C.context)
        return chosen.value if chosen else self.default_context

    @property
    def cache_types(self) -> tuple[str, str]:
        """The types of the keys and of the values, as the engine will take them."""
        return self._cache_type(_C.key_type), self._cache_type(_C.value_type)

    def _cache_type(self, side: Setting[str]) -> str:
        chosen = self.flags.choice(side) or self.keys.choice(side) or self.keys.choice(_C.kv_type)
        return chosen.value if chosen else self.variables.get(side)

    @property
    def state(self) -> StateSize:
        return state_size(self.model, *self.cache_types)

    # Where the user has put weights and cache

    @property
    def split_mode(self) -> str:
        return "tensor" if self.is_tensor_mode else self.given.split_mode

    @property
    def asked_layers(self) -> Layers:
        if self.flags.has(_C.gpu_layers):
            return self.flags.gpu_layers
        is_left_to_variable = self.keys.has(_C.gpu_layers) and self.keys.gpu_layers == "auto"
        return (self.variables if is_left_to_variable else self.keys).gpu_layers

    @property
    def patterns_on_cpu(self) -> list[str]:
        overrides = self.given.tensor_overrides
        return [o.pattern.pattern for o in overrides if o.buffer.strip().upper().startswith("CPU")]

    @property
    def experts_on_cpu(self) -> str:
        settings = (_C.all_experts_on_cpu, _C.cpu_experts, _C.cpu_feed_forward)
        moved = (c.setting for c in self.given.choices if c.setting in settings and c.value)
        return next((f"{setting.flag.names[0]} keeps weights on the CPU" for setting in moved), "")

    @property
    def placed_by_hand(self) -> str:
        by_pattern = "-ot places tensors by hand" if self.given.has(_C.tensor_overrides) else ""
        return self.experts_on_cpu or by_pattern

    @property
    def kv_on_cpu(self) -> str:
        return "" if self.given.kv_on_gpu else "the KV cache is kept on the CPU"

    @property
    def weights_on_cpu(self) -> str:
        """The user's own doing: a model that is merely too big for the GPU does not count."""
        if cause := self.experts_on_cpu or self.kv_on_cpu:
            return cause
        if self.patterns_on_cpu:
            return "-ot keeps weights on the CPU"
        layers = self.asked_layers
        if isinstance(layers, str) or layers == EVERY_LAYER or layers > self.model.blocks > 0:
            return ""
        return f"only {layers} layers go to the GPU"

    @property
    def is_speculating(self) -> bool:
        """A mistyped SPEC counts, though it drafts nothing."""
        is_asked = self.keys.speculation not in ("", "off") or self.unreadable(_C.speculation)
        return bool(is_asked) or self.speculates_by_hand

    @property
    def speculates_by_hand(self) -> bool:
        settings = (_C.draft_kinds, _C.draft_model, _C.draft_repository, _C.default_drafts)
        return self.given.has(*settings) or bool(self.flag_starting("--spec-ngram-"))


def _slug(name: str) -> str:
    return name.lower().replace("_", "-")
