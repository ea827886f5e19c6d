"""The former place of these names, until their last importer has moved."""

from stoker.launch.config import draft_kinds, has_drafter, longest_draft

__all__ = ["draft_kinds", "has_drafter", "longest_draft"]
