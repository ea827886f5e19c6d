"""Puts stoker's CPU kernels into an engine as it starts, without changing the engine itself."""
