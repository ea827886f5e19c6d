"""Where a request holds media, and whether the model can take them."""

import base64
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from stoker.scheduler.instance import Abilities
from stoker.server.errors import refuse

# The keys under which the engine looks for media, and what the model must be able to do.
_MEDIA_KEYS = {
    "image_url": "vision",
    "image": "vision",
    "input_audio": "audio",
    "input_video": "video",
    "video_url": "video",
}
BARE_KEYS = ("multimodal_data", "speaker_ref_b64")
"""They hold base64 and never a URL, of any kind of file."""


@dataclass(frozen=True)
class Place:
    """Of one file's base64 or URL."""

    key: str
    holder: Any
    index: str | int

    @property
    def source(self) -> str:
        text: str = self.holder[self.index]
        return text

    def put(self, data: bytes, kind: str) -> None:
        opening = "" if self.key in BARE_KEYS else f"data:{kind};base64,"
        self.holder[self.index] = opening + base64.b64encode(data).decode()


def is_url(source: str) -> bool:
    """Wider than the engine's own test, which is for the prefixes `http` and `file://`."""
    return source[:64].lstrip().lower().startswith(("http", "file:"))


def find_media(parts: object, field: str) -> set[str]:
    """The abilities that the parts call for. A URL must not be left: the engine would fetch it."""
    if any(is_url(place.source) for place in places_in(parts)):
        raise refuse(field, "has a URL, and stoker fetches none. Send a base64 data: URI.")
    return {_MEDIA_KEYS[key] for _, key in _holders(parts) if key in _MEDIA_KEYS}


def require_media(needed: set[str], abilities: Abilities, field: str) -> None:
    if missing := needed - abilities.media:
        raise refuse(
            field,
            f"needs {' and '.join(sorted(missing))} input, which this model lacks. "
            "Use a model that has a projector, or give it one with --mmproj.",
        )


def places_in(parts: object) -> Iterator[Place]:
    for part, key in _holders(parts):
        value = part[key]
        if isinstance(value, dict):
            # Of an object the engine reads `data` or `url`, except among bare files.
            names = value.keys() if key in BARE_KEYS else value.keys() & {"data", "url"}
            places: Iterable[Place] = (Place(key, value, name) for name in names)
        elif isinstance(value, list):
            places = (Place(key, value, index) for index in range(len(value)))
        else:
            places = [Place(key, part, key)]
        yield from (place for place in places if isinstance(place.source, str))


def _holders(value: object) -> Iterator[tuple[dict[str, Any], str]]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += [each for each in item if isinstance(each, (list, dict))]
        elif isinstance(item, dict):
            keys = (*_MEDIA_KEYS, *BARE_KEYS)
            yield from ((item, key) for key in keys if item.get(key) is not None)
            pending.append(item.get("content"))
