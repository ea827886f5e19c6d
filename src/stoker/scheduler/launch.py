"""What a request asks to have loaded, the launch planned for it, and when one serves another."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from stoker.engine.info import RAM
from stoker.launch.config import Choice, ModelConfig, Setting, Source, draft_kinds
from stoker.launch.memory import DeviceUse, is_remote
from stoker.launch.plan import LaunchPlan
from stoker.launch.sources import from_request, resolve
from stoker.launch.speculation import Probabilities
from stoker.models.model import OPTIONS, Model, Options
from stoker.templates.choice import renderer_of

ScalesKey = tuple[str, Hashable, tuple[str, ...]]

_C = ModelConfig
_SIZES = (_C.context, _C.request_context, _C.min_context)
_UNASKED = (Source.AUTO, Source.TUNED, Source.STOKER)
_SHIFT = Choice(_C.context_shift, True, Source.REQUEST, "the request's shift")
_AS_EMBEDDER = (
    Choice(_C.embedding, True, Source.REQUEST, "to embed with a model that generates"),
    Choice(_C.pooling, "last", Source.REQUEST, "its last token's state is the vector"),
)
PLACEHOLDER_TEMPLATE = Choice(_C.chat_template, "chatml", Source.STOKER, "the GGUF's is unreadable")


@dataclass(frozen=True)
class LoadOptions:
    """What one request asks of the launch that serves it."""

    keep_alive: float | None = None
    """Seconds; None leaves a loaded model's as it is."""
    options: Options = field(default_factory=dict)
    """Ollama's options, such as `num_ctx`. Only those that shape a launch count here."""
    shifts: bool = False
    """Whether the engine may drop old tokens to go on with a reply that fills the context."""
    embeds: bool = False
    """Whether a model that generates is to be launched a second way, to embed."""
    min_context: int = 0
    """An automatic context grows to hold so many tokens, as far as `Window.largest`."""
    probabilities: Probabilities = "none"

    def config(self) -> ModelConfig:
        return from_request(self.options).add(
            *([_SHIFT] if self.shifts else []),
            *(_AS_EMBEDDER if self.embeds else ()),
            Choice(_C.min_context, self.min_context, Source.REQUEST),
        )

    def overruled_in(self, config: ModelConfig) -> list[str]:
        """Names the options that have no effect on the resolved config, since the server's win."""
        names = [
            name
            for name, value in self.options.items()
            if OPTIONS[name].shapes_launch
            and name != "num_ctx"
            and any(config.get(c.setting) != c.value for c in from_request({name: value}).choices)
        ]
        return [*names, "shift"] if self.shifts and not config.context_shift else names


@dataclass(frozen=True)
class Window:
    """The context that one request has."""

    tokens: int
    """What the request may fill: its `num_ctx`, or else a slot's context."""
    largest: int
    """What `min_context` can make of it; no more than `tokens` if anyone chose those."""
    planned: int
    """What the request would be given if it loaded the model itself."""


@dataclass(frozen=True)
class LoadRequest:
    """A model with its resolved config, which is all that a launch is planned from."""

    model: Model
    config: ModelConfig
    base: Hashable
    """Equal for two names of the same files, whatever their prompts and sampling settings."""
    variant: Hashable
    """`base` with the request's options, but for its context."""
    probabilities: Probabilities

    @classmethod
    def of(cls, model: Model, options: LoadOptions, server: ModelConfig) -> "LoadRequest":
        config = resolve(server, model, options.config())
        without_options = resolve(
            server, model, ModelConfig(_AS_EMBEDDER if options.embeds else ())
        )
        base, variant = _identity(model, without_options), _identity(model, config)
        return cls(model, config, base, variant, options.probabilities)

    def needs_context(self, plan: LaunchPlan) -> int:
        """Returns the tokens that a loaded launch must give one request, to serve this one."""
        if plan.is_context_fixed:
            return plan.context_per_request
        if asked := self.config.request_context:
            return min(asked, plan.facts.context_length or asked)
        # Any loaded context serves an automatic one, until it has to grow.
        return min(self.config.min_context, plan.growth_limit)

    def window(self, plan: LaunchPlan, loaded: int) -> Window:
        """A chosen context is the limit whatever is loaded, so prompts are truncated alike."""
        asked = self.config.choice(_C.request_context)
        if asked and (asked.source is Source.REQUEST or not plan.is_context_fixed):
            tokens = min(asked.value, loaded)
        elif plan.is_context_fixed:
            tokens = min(plan.context_per_request, loaded)
        else:
            return Window(loaded, max(plan.growth_limit, loaded), plan.context_per_request)
        return Window(tokens, tokens, tokens)


@dataclass(frozen=True)
class Launch:
    """A model with its plan, ready to be started."""

    request: LoadRequest
    plan: LaunchPlan
    most_models: int | None = None
    pauses_drafts: bool = False
    """Whether it gave up its drafts in order to report token probabilities."""

    @property
    def model(self) -> Model:
        return self.request.model

    @cached_property
    def key(self) -> Hashable:
        return self.request.variant, self.plan.padded_context, self.drafts

    @cached_property
    def scales_key(self) -> ScalesKey:
        """Equal for the launches that share their adapters' scales."""
        adapters = self.plan.config.unread("--lora", "--lora-scaled")
        return self.model.identity, self.model.section, tuple(adapters)

    @cached_property
    def drafts(self) -> bool:
        return bool(draft_kinds(self.plan.config))

    @cached_property
    def needs(self) -> Mapping[str, int]:
        """Its resources, capped at the capacity: a user may force a model that does not fit."""
        memory = {d.name: min(d.use.total, d.capacity) for d in self._own_devices}
        return {"models": 1} | memory | self._workers

    def needs_when_holding(self, resident_bytes: int) -> Mapping[str, int]:
        ram = min(max(self.needs[RAM], resident_bytes), self.capacity[RAM])
        return {**self.needs, RAM: ram}

    @cached_property
    def capacity(self) -> Mapping[str, int]:
        memory = {d.name: d.capacity for d in self._own_devices}
        return {"models": self.most_models or 2**31} | memory | self._workers

    @property
    def _own_devices(self) -> list[DeviceUse]:
        return [device for device in self.plan.devices if not is_remote(device.name)]

    @property
    def _workers(self) -> dict[str, int]:
        """An RPC worker serves one engine at a time, however much room it has left."""
        return dict.fromkeys(self.plan.workers, 1)

    def without_jinja(self) -> "Launch":
        """Swaps in a placeholder, since the engine must parse its template even if unused."""
        return replace(self, plan=self.plan.putting(PLACEHOLDER_TEMPLATE))

    def can_stand_in_for(self, other: "Launch", context: int) -> bool:
        """Whether each has all that the other was asked for, and this one `context` tokens."""
        ours, theirs = self.plan, other.plan
        if ours.context_per_request < context:
            return False
        if self.request.variant == other.request.variant:
            return other.drafts or not self.drafts
        return (
            self.model.identity == other.model.identity
            and renderer_of(self.model.instructions) == renderer_of(other.model.instructions)
            and ours.env == theirs.env
            and self.drafts == other.drafts
            and _asked(ours.config) <= _values(theirs.config)
            and _asked(theirs.config) <= _values(ours.config)
        )

    def replaces(self, other: "Launch") -> bool:
        """A model is loaded once, and no launch is kept beside one that can serve for it."""
        is_same_model = self.request.base == other.request.base
        return is_same_model or self.can_stand_in_for(other, other.plan.context_per_request)

    def is_twin_of(self, other: "Launch") -> bool:
        """Whether one has the drafts that the other has paused, so that each is of use."""
        is_pair = (self.drafts and other.pauses_drafts) or (self.pauses_drafts and other.drafts)
        return is_pair and self.request.variant == other.request.variant


def _identity(model: Model, config: ModelConfig) -> Hashable:
    launched = config.for_launch().without(_C.request_context, _C.min_context).settled()
    return model.identity, renderer_of(model.instructions), _values(launched)


def _values(config: ModelConfig) -> frozenset[tuple[Setting[Any], Hashable]]:
    return frozenset((choice.setting, choice.value) for choice in config.choices)


def _asked(config: ModelConfig) -> frozenset[tuple[Setting[Any], Hashable]]:
    """Returns the engine's settings that someone chose, and those of stoker's KV cache."""

    def is_asked(choice: Choice[Any]) -> bool:
        setting = choice.setting
        matters = setting.flags or setting in (_C.saves_snapshots, _C.isolates_keys)
        return bool(matters) and choice.source not in _UNASKED and not config.is_automatic(setting)

    return _values(config.for_launch().without(*_SIZES).only(is_asked))
