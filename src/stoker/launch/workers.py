"""The former place of these names, until their last importer has moved."""

from stoker.launch.survey import Workers

__all__ = ["Workers"]
