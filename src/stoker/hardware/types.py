"""The former place of these names, until their last importer has moved."""

from stoker.hardware import Cpu, Gpu, Hardware, format_version

__all__ = ["Cpu", "Gpu", "Hardware", "format_version"]
