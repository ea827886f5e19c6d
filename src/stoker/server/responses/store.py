"""Has moved to `openai.responses_store`."""

from stoker.server.openai.responses_store import STORE, ResponseStore

__all__ = ["STORE", "ResponseStore"]
