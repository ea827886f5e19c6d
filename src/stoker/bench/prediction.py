"""The former home of the predicted speed, until its last importer has moved."""

from stoker.bench.bandwidth import DecodeSpeed, SpeedPredictor

__all__ = ["DecodeSpeed", "SpeedPredictor"]
