"""The former place of these names, until their last importer has moved."""

from stoker.launch.memory import DeviceUse, is_remote

__all__ = ["DeviceUse", "is_remote"]
