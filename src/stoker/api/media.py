"""Media must come inside the request: given a URL, the engine would fetch it or read a file."""

from collections.abc import Iterator

from stoker.api.errors import refuse
from stoker.runtime.instance import Abilities

# The keys under which the engine looks for media, and what the model must be able to do.
_MEDIA_KEYS = {
    "image_url": "vision",
    "image": "vision",
    "input_audio": "audio",
    "input_video": "video",
    "video_url": "video",
}
_FETCHED_PREFIXES = ("http", "file:")


def find_media(parts: object, field: str) -> set[str]:
    """The abilities that the content parts in this value call for."""
    needed = set()
    for key, source in _sources(parts):
        if any(text.lstrip()[:5].lower().startswith(_FETCHED_PREFIXES) for text in _texts(source)):
            raise refuse(
                field, f"has a URL in `{key}`, and stoker fetches none. Send a base64 data: URI."
            )
        needed.add(_MEDIA_KEYS[key])
    return needed


def require_media(needed: set[str], abilities: Abilities, field: str) -> None:
    if missing := needed - abilities.media:
        raise refuse(
            field,
            f"needs {' and '.join(sorted(missing))} input, which this model lacks. "
            "Use a model that has a projector, or give it one with --mmproj.",
        )


def _sources(value: object) -> Iterator[tuple[str, object]]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += item
        elif isinstance(item, dict):
            yield from ((key, item[key]) for key in _MEDIA_KEYS if item.get(key) is not None)
            pending.append(item.get("content"))


def _texts(source: object) -> list[str]:
    if isinstance(source, dict):
        source = list(source.values())
    items = source if isinstance(source, list) else [source]
    return [item for item in items if isinstance(item, str)]
