"""Keeps conversations computed: in the engine's slots, and on disk when they must leave those."""
