"""The old place of this name, until its importers have moved."""

from stoker.models.in_place import find_variants

__all__ = ["find_variants"]
