"""Loads models on demand and lends running engines to requests."""
