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
class Shape:
    """The few header facts that the rules use."""

    architecture: str = ""
    block_count: int = 0
    context_length: int = 0
    expert_count: int = 0
    embedding_length: int = 0
    heads: int = 0
    key_length: int = 0
    value_length: int = 0
    kv_heads: int = 0
    kv_heads_by_layer: tuple[int, ...] = ()
    is_hybrid: bool = False
    full_attention_interval: int = 0
    ssm_conv: int = 0
    ssm_inner: int = 0
    ssm_state: int = 0
    ssm_groups: int = 0
    has_mtp_head: bool = False
    """Whether the file holds the head's tensors, not only the key that announces them."""


@dataclass(frozen=True)
class DraftFile:
    """What a preset's MODEL_DRAFT led to."""

    path: str = ""
    shape: Shape | None = None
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
    shape: Shape | None = None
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


def shape_of(facts: ModelFacts) -> Shape:
    def numbers(key: str) -> tuple[int, ...]:
        value = facts.hparams.get(key, ())
        items = value if isinstance(value, tuple) else (value,)
        return tuple(max(item, 0) for item in items if isinstance(item, int))

    def number(key: str) -> int:
        return max(numbers(key), default=0)

    kv_heads = numbers("attention.head_count_kv")
    return Shape(
        architecture=facts.architecture,
        block_count=number("block_count"),
        context_length=facts.context_length,
        expert_count=number("expert_count"),
        embedding_length=number("embedding_length"),
        heads=number("attention.head_count"),
        key_length=number("attention.key_length"),
        value_length=number("attention.value_length"),
        kv_heads=max(kv_heads, default=number("attention.head_count")),
        kv_heads_by_layer=kv_heads if len(kv_heads) > 1 else (),
        is_hybrid=any(key.startswith("ssm.") for key in facts.hparams),
        full_attention_interval=number("full_attention_interval"),
        ssm_conv=number("ssm.conv_kernel"),
        ssm_inner=number("ssm.inner_size"),
        ssm_state=number("ssm.state_size"),
        ssm_groups=number("ssm.group_count"),
        has_mtp_head=any(".nextn." in name for name in facts.tensors),
    )


class StateSize(NamedTuple):
    """Loki's rough size of a conversation's state, in bytes; both are 0 when unknown.

    It only decides whether a key is honoured. What fits is decided by `launch.memory`.
    """

    per_token: float
    recurrent: int

    def of(self, tokens: int) -> float:
        return self.per_token * tokens + self.recurrent


def state_size(shape: Shape, key_type: str, value_type: str) -> StateSize:
    head_length = shape.embedding_length // shape.heads if shape.heads else 0
    key_length, value_length = shape.key_length or head_length, shape.value_length or head_length
    if not (key_length and value_length and shape.block_count):
        return StateSize(0, 0)
    heads, recurrent_layers = _heads_and_recurrent_layers(shape)
    per_head = key_length * element_bytes(key_type) + value_length * element_bytes(value_type)
    channels = shape.ssm_inner + 2 * shape.ssm_groups * shape.ssm_state
    per_layer = max(shape.ssm_conv - 1, 0) * channels + shape.ssm_state * shape.ssm_inner
    return StateSize(heads * per_head, _RECURRENT_ELEMENT_BYTES * recurrent_layers * per_layer)


def _heads_and_recurrent_layers(shape: Shape) -> tuple[int, int]:
    if by_layer := shape.kv_heads_by_layer:
        return sum(by_layer), by_layer.count(0) if shape.is_hybrid else 0
    if shape.is_hybrid and shape.full_attention_interval > 0:
        attending = shape.block_count // shape.full_attention_interval
        return attending * shape.kv_heads, shape.block_count - attending
    is_all_recurrent = shape.is_hybrid and not shape.kv_heads
    return shape.block_count * shape.kv_heads, shape.block_count if is_all_recurrent else 0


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

    @property
    def shape(self) -> Shape:
        return self.facts.shape or Shape()

    @property
    def knows_model(self) -> bool:
        return self.facts.shape is not None and self.facts.model_bytes > 0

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
        return state_size(self.shape, *self.cache_types)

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
        if isinstance(layers, str) or layers == EVERY_LAYER or layers > self.shape.block_count > 0:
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
