"""The HTTP dialects. Every chat dialect is brought to llama-server's chat route and back."""

from stoker.api.access import Access
from stoker.api.routes import build_api
from stoker.api.services import Services

__all__ = ["Access", "Services", "build_api"]
