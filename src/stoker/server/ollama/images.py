"""Ollama's `images` are bare base64 of any type; the engine takes typed content parts."""

import base64

from stoker.scheduler.instance import Json
from stoker.server.chat_body import image_part
from stoker.server.errors import refuse
from stoker.server.vetting import check_encoded_size, check_file

FIELD = "images"


def media_part(encoded: str) -> Json:
    """Blocks for as long as a large file takes to decode."""
    encoded = encoded.replace("\r", "").replace("\n", "")  # As `base64` wraps it.
    try:
        check_encoded_size(encoded, FIELD)
        data = base64.b64decode(encoded, validate=True)
    except ValueError:
        raise refuse(
            FIELD,
            "has illegal base64 data. Send each file's bytes in base64: not a path, a URL or a "
            "data: URI.",
        ) from None
    kind, _ = check_file(data, FIELD)
    if kind.startswith("audio/"):
        audio = {"data": encoded, "format": kind.removeprefix("audio/")}
        return {"type": "input_audio", "input_audio": audio}
    if kind.startswith("video/"):
        raise refuse(FIELD, "has a video, AVIF or HEIC file. Send PNG, JPEG, GIF, BMP or WebP.")
    return image_part(f"data:{kind};base64,{encoded}")
