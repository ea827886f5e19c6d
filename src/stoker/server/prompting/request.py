from dataclasses import dataclass, field

from stoker.models.model import Options
from stoker.scheduler.instance import Json


@dataclass(frozen=True)
class Chat:
    body: Json
    """In the shape of OpenAI's chat. Its sampling fields win over `Call.terms.options`."""
    messages_field: str = "messages"
    thinking_field: str | None = None
    """The field by which the caller asks the model to think."""
    think: bool | str | None = None
    """Ollama's switch or level, in place of `chat_template_kwargs`."""
    cuts: bool | None = None
    """Whether a prompt that is too long is cut rather than refused. None: as the model is set."""
    defaults: Options = field(default_factory=dict)
    """For what neither the request nor the model sets."""
    template: str = ""
    """A Go template in place of the model's."""
    raw: bool = False
    """The last message, with its images, is the finished prompt. The others are not used."""
    suffix: str = ""
    """The reply goes between the last message and this."""
    context: tuple[int, ...] = ()
    """Tokens of earlier turns, which go before the prompt, in place of the model's messages."""
    returns_context: bool = False
    """The whole reply, or the last chunk of a stream, has the next `context` under that key."""
