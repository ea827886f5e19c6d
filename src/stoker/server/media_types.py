"""A media file's type, from its first bytes."""

import re

WEBP = "image/webp"

# An engine that has ffmpeg gives it every other file, and a playlist names files and URLs.
_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/bmp": rb"BM",
    "image/x-portable-anymap": rb"P[56]\s",
    WEBP: rb"RIFF....WEBP",
    "audio/wav": rb"RIFF....WAVE",
    "audio/mp3": rb"ID3|\xff[\xe0-\xff]",
    "audio/flac": rb"fLaC",
    "audio/ogg": rb"OggS",
    "video/mp4": rb"\0...ftyp",
    "video/webm": rb"\x1a\x45\xdf\xa3",
    "video/x-msvideo": rb"RIFF....AVI ",
}


def type_of(data: bytes) -> str | None:
    return next((k for k, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)
