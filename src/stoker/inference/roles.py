"""Forwards to `jinja`, until the last imports have moved."""

from stoker.inference.jinja import arrange

__all__ = ["arrange"]
