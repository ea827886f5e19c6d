from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class MediaSources:
    """Where a request's pictures, audio and video may be, besides in the request."""

    folder: Path | None = None
    fetches: bool = False
    fetches_private: bool = False
