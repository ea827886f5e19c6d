"""A conversation with its settings, and the request that continues it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from stoker.client.parameters import CONTEXT_SIZE, Value, parse_parameter


@dataclass(frozen=True)
class Message:
    role: Literal["user", "assistant"]
    text: str
    images: tuple[str, ...] = ()
    """Data URLs, so that a chat outlives the files."""
    thinking: str = ""


@dataclass
class Chat:
    model: str
    """A name, or an absolute path."""
    system: str | None = None
    parameters: dict[str, Value] = field(default_factory=dict)
    """By the names in `parameters.PARAMETERS`."""
    context_size: int | None = None
    reply_format: dict[str, Any] | None = None
    """A JSON schema."""
    think: str | None = None
    hide_thinking: bool = False
    verbose: bool = False
    messages: list[Message] = field(default_factory=list)

    def set_parameter(self, name: str, words: Sequence[str]) -> None:
        key, value = parse_parameter(name, words)
        if key == CONTEXT_SIZE:
            assert isinstance(value, int)
            self.context_size = value
        else:
            self.parameters[key] = value

    def request(self, served_as: str, question: Message) -> dict[str, object]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        request: dict[str, object] = {
            "model": served_as,
            "messages": [*system, *map(_as_json, [*self.messages, question])],
            **self.parameters,
        }
        if self.reply_format is not None:
            request["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "reply", "schema": self.reply_format},
            }
        if self.think is not None:
            request["chat_template_kwargs"] = {"enable_thinking": self.think != "false"}
            if self.think not in ("true", "false"):
                request["reasoning_effort"] = self.think
        return request


def _as_json(message: Message) -> dict[str, object]:
    document: dict[str, object] = {"role": message.role, "content": message.text}
    if message.images:
        document["content"] = [
            *({"type": "image_url", "image_url": {"url": url}} for url in message.images),
            {"type": "text", "text": message.text},
        ]
    if message.thinking:
        document["reasoning_content"] = message.thinking
    return document
