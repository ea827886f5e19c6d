"""The former place of these names, until their last importer has moved."""

from stoker.launch.memory import group_weights

__all__ = ["group_weights"]
