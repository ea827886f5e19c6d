from dataclasses import dataclass


@dataclass(frozen=True)
class Endpoint:
    """Where a server answers."""

    url: str
    api_key: str | None = None
