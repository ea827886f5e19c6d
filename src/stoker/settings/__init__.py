"""The settings that the environment gives."""

from stoker.settings.loaded import Settings, load_settings
from stoker.settings.paths import CACHE_DIR, Paths
from stoker.settings.values import (
    DEFAULT_ADDRESS,
    DEFAULT_HOST,
    Address,
    parse_address,
    parse_duration,
    parse_size,
)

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
