"""Forwards to `info`, until the last imports have moved."""

from stoker.engine.info import (
    BACKENDS_FOR_VENDOR,
    GPU_BACKENDS,
    best_gpu,
    can_use,
    has_no_driver,
    vendor_of,
)

__all__ = [
    "BACKENDS_FOR_VENDOR",
    "GPU_BACKENDS",
    "best_gpu",
    "can_use",
    "has_no_driver",
    "vendor_of",
]
