"""Models on disk: stoker's own store, Hugging Face's cache, and files used in place."""

from stoker.store.in_place import open_file
from stoker.store.store import Store

__all__ = ["Store", "open_file"]
