"""The former place of these names, until their last importer has moved."""

from stoker.launch.plan import as_option, checked, render

__all__ = ["as_option", "checked", "render"]
