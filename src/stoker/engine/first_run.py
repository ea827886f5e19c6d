"""Forwards to `advisor`, until the last imports have moved."""

from stoker.engine.advisor import engine_for_machine

__all__ = ["engine_for_machine"]
