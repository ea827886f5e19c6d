"""The one request that every chat dialect parses into.

Each `extra` holds the fields that stoker does not know. They reach the engine untouched, so that
those of a newer engine work. `to_json` gives the form that the engine's chat route takes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar, Literal, Self, TypedDict, cast

import msgspec

from stoker.engine.protocol import Json
from stoker.launch.config import ModelConfig
from stoker.models.model import Options

SYSTEM_ROLES = ("system", "developer")

Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
TokenLimit = Annotated[int, msgspec.Meta(ge=-1, le=2**31 - 1)]
"""-1 is the engine's word for no limit."""

_MEDIA_TYPES = ("image_url", "input_audio", "input_video", "video_url")


class TextPart(msgspec.Struct, frozen=True, omit_defaults=True):
    text: str
    extra: Json = {}
    referenced_tool: ClassVar[str] = ""

    def to_json(self) -> Json:
        return {**self.extra, "type": "text", "text": self.text}


class Attachment(msgspec.Struct, frozen=True):
    """A part that is not text: an image, a recording, a video, or a kind that an engine adds."""

    fields: Json
    """In the engine's form. `media.load_media` replaces a URL in it by the file."""

    @classmethod
    def image(cls, url: str) -> Self:
        return cls({"type": "image_url", "image_url": {"url": url}})

    @property
    def type(self) -> str:
        return str(self.fields.get("type"))

    @property
    def referenced_tool(self) -> str:
        """The name of the deferred tool that this part reveals, if it is such a reference."""
        return str(self.fields.get("name", "")) if self.type == "tool_reference" else ""

    @property
    def is_media(self) -> bool:
        return self.type in _MEDIA_TYPES

    def to_json(self) -> Json:
        return self.fields


Part = TextPart | Attachment


class ToolCall(msgspec.Struct, frozen=True, omit_defaults=True):
    """A call that the model made in an earlier turn."""

    id: str
    name: str
    arguments: str | Json
    """As the dialect gave them: an object, or the JSON text of one."""
    extra: Json = {}
    """Those of the function are under `function`."""

    def to_json(self) -> Json:
        given = self.arguments
        arguments = given if isinstance(given, str) else msgspec.json.encode(given).decode()
        function = {**self.extra.get("function", {}), "name": self.name, "arguments": arguments}
        return {**self.extra, "id": self.id, "type": "function", "function": function}


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    role: str
    content: str | list[Part] | None = None
    thinking: str = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""
    name: str = ""
    """Of the speaker, or of the tool whose result this is."""
    extra: Json = {}

    @property
    def parts(self) -> list[Part]:
        if isinstance(self.content, list):
            return self.content
        return [TextPart(self.content)] if self.content else []

    @property
    def media(self) -> list[Attachment]:
        parts = self.content if isinstance(self.content, list) else ()
        return [part for part in parts if isinstance(part, Attachment) and part.is_media]

    def to_json(self) -> Json:
        fields: Json = {**self.extra, "role": self.role}
        if isinstance(self.content, list):
            fields["content"] = [part.to_json() for part in self.content]
        elif self.content is not None:
            fields["content"] = self.content
        optional = {
            "reasoning_content": self.thinking,
            "tool_calls": [call.to_json() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
            "name": self.name,
        }
        return fields | {name: value for name, value in optional.items() if value}


class Tool(msgspec.Struct, frozen=True, omit_defaults=True):
    """A function that the model may call. What is None is left out of the prompt."""

    name: str
    description: str | None = None
    parameters: Json | None = None
    extra: Json = {}
    """Those of the function are under `function`."""

    @classmethod
    def complete(cls, name: str, description: str | None, parameters: Json | None) -> Self:
        """Fills in what is missing, since the engine wants every part of a function."""
        return cls(name, description or "", parameters or {"type": "object", "properties": {}})

    @property
    def is_deferred(self) -> bool:
        """Whether it is to stay out of the prompt until a tool's result refers to it."""
        return (self.extra | self.extra.get("function", {})).get("defer_loading") is True

    def to_json(self) -> Json:
        given = {"name": self.name, "description": self.description, "parameters": self.parameters}
        known = {name: value for name, value in given.items() if value is not None}
        function = self.extra.get("function", {}) | known
        return {**self.extra, "type": "function", "function": function}


ToolMode = Literal["none", "auto", "required"]


@dataclass(frozen=True)
class ToolChoice:
    mode: ToolMode = "auto"
    names: Sequence[str] | None = None
    """The tools that the model may choose among. None means all."""


@dataclass(frozen=True)
class Thinking:
    """What the caller asks of a model that can think."""

    is_enabled: bool | None
    """None leaves it to the model's config."""
    effort: str = ""
    field: str = ""
    """The field that is reported as ignored if the model cannot think."""
    is_required: bool = False
    """Whether such a model refuses the request instead."""
    effort_field: str = ""
    """The field of the effort, where a dialect has one apart from `field`."""

    @classmethod
    def of(cls, level: bool | str, field: str = "", is_required: bool = False) -> Self:
        """Takes a switch or a level of effort, of which `none` turns thinking off."""
        is_enabled = level not in (False, "none")
        effort = level if isinstance(level, str) else ""
        return cls(is_enabled, effort, field if is_enabled else "", is_required)


class Sampling(TypedDict, total=False):
    """The engine's sampling fields that stoker checks or reads, under the engine's names."""

    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int
    stop: str | list[str]
    frequency_penalty: float
    presence_penalty: float
    repeat_penalty: float
    logit_bias: dict[str, float | bool] | list[tuple[int | str, float | bool]]
    max_tokens: TokenLimit
    n_predict: TokenLimit
    n: Positive
    n_cmpl: Positive
    n_keep: TokenLimit
    thinking_budget_tokens: TokenLimit


@dataclass(frozen=True)
class Truncation:
    """What an input that is too long may lose. If nothing, it is refused."""

    asked: bool | None = None
    """The request's own field. None leaves it to the model's config."""
    drops_turns_unasked: bool = False
    """Whether the oldest turns may go although nobody asked, as Ollama's clients expect."""

    def shortens_text(self, config: ModelConfig) -> bool:
        return config.truncate if self.asked is None else self.asked

    def drops_turns(self, config: ModelConfig) -> bool:
        return self.shortens_text(config) or (self.asked is None and self.drops_turns_unasked)


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    messages_field: str = "messages"
    """What the dialect calls the messages, for errors."""
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    parallel_tool_calls: bool | None = None
    allows_omitted_calls: bool = False
    """Whether a template that has no place for earlier calls may leave them out."""
    thinking: Thinking | None = None
    truncation: Truncation = Truncation()

    schema: Json | None = None
    """The JSON schema that the reply must fit."""
    grammar: str = ""
    sampling: Sampling = field(default_factory=Sampling)
    """These win over the call's options, the model's parameters and `defaults`, in that order."""
    defaults: Options = field(default_factory=dict)
    extra: Json = field(default_factory=dict)

    streams: bool = False
    """Whether the client reads the reply as it is written."""
    logprobs: int | None = None
    """Asks for each token's probability and so many alternatives."""
    wants_usage: bool = False
    """Whether a streamed reply ends with `Usage`. A whole one always does."""
    wants_stop_word: bool = False
    wants_context: bool = False
    """Whether the reply ends with `ContextTokens`."""

    template_arguments: Json = field(default_factory=dict)
    """The caller's own `chat_template_kwargs`. They win over `thinking`."""
    template: str = ""
    """A Go template in place of the model's."""
    fallback_template: str = ""
    """A Go template for a model that has none. Without it the engine makes up ChatML."""
    raw: bool = False
    """The last message, with its images, is the finished prompt. The others are not used."""
    suffix: str = ""
    """The reply goes between the last message and this."""
    context: tuple[int, ...] = ()
    """Tokens of earlier turns, which go before the prompt, in place of the model's messages."""

    @property
    def fields(self) -> Json:
        """The engine's fields that mean the same on its chat route and its native one."""
        return {**self.extra, **self.sampling}

    @property
    def choices(self) -> int:
        return self.sampling.get("n_cmpl") or self.sampling.get("n") or 1

    def with_fields(self, fields: Json) -> Self:
        """Replaces `sampling` and `extra`. The values must have been checked."""
        known = Sampling.__annotations__
        sampling = cast("Sampling", {k: v for k, v in fields.items() if k in known})
        extra = {name: value for name, value in fields.items() if name not in known}
        return replace(self, sampling=sampling, extra=extra)

    def for_choice(self, index: int) -> Self:
        """Returns the request for one of its choices alone, with a seed of its own."""
        sampling = self.sampling.copy()
        sampling["n"] = sampling["n_cmpl"] = 1
        if sampling.get("seed", -1) != -1:
            sampling["seed"] += index
        return replace(self, sampling=sampling)


def content_of(parts: Sequence[Part]) -> str | list[Part]:
    """Joins parts that are all text into a string, which every template takes."""
    texts = [part.text for part in parts if isinstance(part, TextPart)]
    return "\n".join(texts) if len(texts) == len(parts) else list(parts)
