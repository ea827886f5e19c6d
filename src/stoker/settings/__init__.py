"""The settings that the environment gives."""

from stoker.settings.loaded import Settings, load_settings
from stoker.settings.paths import Paths
from stoker.settings.values import (
    DEFAULT_ADDRESS,
    DEFAULT_HOST,
    Address,
    parse_address,
    parse_duration,
    parse_size,
)
from stoker.settings.variables import CACHE_DIR

__all__ = [
    "CACHE_DIR",
    "DEFAULT_ADDRESS",
    "DEFAULT_HOST",
    "Address",
    "Paths",
    "Settings",
    "load_settings",
    "parse_address",
    "parse_duration",
    "parse_size",
]
