"""Forwards to `media`, until the last imports have moved."""

from stoker.inference.media import MediaSources

__all__ = ["MediaSources"]
