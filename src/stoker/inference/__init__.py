"""Turns a request into a prompt that fits, and runs it on an engine."""
