"""The parts of a prompt that a cut may remove or shorten."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

import msgspec

from stoker.inference.cutting import SYSTEM_ROLES, kept
from stoker.scheduler.instance import Json


class Part(IntEnum):
    """In the order in which they are shortened."""

    EARLIER = 0
    TURN = 1
    SYSTEM = 2


@dataclass(frozen=True)
class Text:
    text: str
    part: Part
    is_suffix: bool = False


@dataclass(frozen=True)
class Draft:
    messages: list[Json]
    earlier: str = ""
    """Finished text that goes before the rendered messages."""
    suffix: str = ""

    @property
    def roles(self) -> list[str]:
        return [str(message.get("role")) for message in self.messages]

    @property
    def media(self) -> Iterator[Json]:
        return (part for m in self.messages for part in parts(m) if is_media(part))

    @property
    def texts(self) -> list[Text]:
        found: list[Text] = []

        def note(text: Text) -> str:
            found.append(text)
            return text.text

        self.edited(note)
        return found

    def size(self, tools: object) -> int:
        """Bytes, with the messages' and the tools' punctuation."""
        return len(msgspec.json.encode((self.earlier, self.messages, self.suffix, tools)))

    def starting_at(self, start: int) -> "Draft":
        return replace(self, messages=[self.messages[i] for i in kept(self.roles, start)])

    def without_media(self) -> "Draft":
        return replace(self, messages=[_without_media(message) for message in self.messages])

    def edited(self, edit: Callable[[Text], str]) -> "Draft":
        """`edit` gets each text, in the order of `texts`."""
        return Draft(
            earlier=edit(Text(self.earlier, Part.EARLIER)),
            messages=[_edited(message, edit) for message in self.messages],
            suffix=edit(Text(self.suffix, Part.TURN, is_suffix=True)),
        )


def parts(message: Json) -> list[Json]:
    content = message.get("content")
    return [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []


def is_media(part: Json) -> bool:
    return part.get("type") in ("image_url", "input_audio", "input_video", "video_url")


def _without_media(message: Json) -> Json:
    if not any(map(is_media, parts(message))):
        return message
    return message | {"content": [part for part in parts(message) if not is_media(part)] or ""}


def _edited(message: Json, edit: Callable[[Text], str]) -> Json:
    part = Part.SYSTEM if message.get("role") in SYSTEM_ROLES else Part.TURN

    def with_edits(holder: Json, *keys: str) -> Json:
        texts = {key: holder[key] for key in keys if isinstance(holder.get(key), str)}
        return holder | {key: edit(Text(text, part)) for key, text in texts.items()}

    edited = with_edits(message, "reasoning_content", "content")
    if given := parts(message):
        edited["content"] = [with_edits(each, "text") for each in given]
    return edited
