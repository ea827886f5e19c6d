"""Moves files over HTTP: resumed, verified, and in parallel."""
