"""The former place of these names, until their last importer has moved."""

from stoker.launch.tuning import BetterEngine, Profiles, TunedValue

__all__ = ["BetterEngine", "Profiles", "TunedValue"]
