"""The former place of these names, until their last importer has moved."""

from stoker.settings import Paths

__all__ = ["Paths"]
