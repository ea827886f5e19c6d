"""A conversation with its settings, and the request that continues it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from stoker.models.model import OptionValue

THINK_LEVELS = ("low", "medium", "high", "max")
PIPED_MARK = "[Piped input, not recorded]"
"""It stands in a recorded message for the text that was piped in."""


@dataclass(frozen=True)
class Message:
    role: Literal["user", "assistant"]
    text: str
    images: tuple[str, ...] = ()
    """In base64, so that a chat outlives the files."""
    thinking: str = ""

    def as_json(self) -> dict[str, object]:
        extras = {"images": list(self.images), "thinking": self.thinking}
        present = {name: value for name, value in extras.items() if value}
        return {"role": self.role, "content": self.text, **present}


@dataclass
class Chat:
    """What is not set is left to the model and the server."""

    model: str
    """A name, or an absolute path."""
    system: str | None = None
    parameters: dict[str, OptionValue] = field(default_factory=dict)
    """By the names in `facts.options.OPTIONS`."""
    reply_format: Literal["json"] | dict[str, Any] | None = None
    """Any JSON object, or one of this schema."""
    think: bool | str | None = None
    truncate: bool | None = None
    keep_alive: float | None = None
    """Seconds; negative is for ever."""
    hide_thinking: bool = False
    verbose: bool = False
    word_wrap: bool = True
    messages: list[Message] = field(default_factory=list)
    """Without the model's own, which the server puts first."""

    def terms(self, served_as: str) -> dict[str, object]:
        """The fields that every route takes. Ollama's dialect reads null as absent."""
        return {
            "model": served_as,
            "options": self.parameters,
            "keep_alive": self.keep_alive,
            "truncate": self.truncate,
        }

    def request(self, served_as: str, question: Message) -> dict[str, object]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return {
            **self.terms(served_as),
            "messages": [*system, *(message.as_json() for message in (*self.messages, question))],
            "format": self.reply_format,
            "think": self.think,
        }
