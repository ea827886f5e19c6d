"""The former place of these names, until their last importer has moved."""

from stoker.launch.memory import Context, group_weights

__all__ = ["Context", "group_weights"]
