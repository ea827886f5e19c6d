"""Forwards to `jinja`, until the last imports have moved."""

from stoker.inference.jinja import template_arguments, without_references

__all__ = ["template_arguments", "without_references"]
