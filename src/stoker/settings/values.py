"""The former place of these names, until their last importer has moved."""

from stoker.settings import parse_list, parse_switch

__all__ = ["parse_list", "parse_switch"]
