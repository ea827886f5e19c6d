"""Compiles the kernels into a wheel, or in place for an editable install."""

import platform
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # pyproject.toml asks for Zig on x86-64 Linux, but its markers cannot tell glibc from musl.
        is_supported = platform.machine() == "x86_64" and platform.libc_ver()[0] == "glibc"
        if not is_supported:
            return
        sys.path.insert(0, str(Path(self.root, "src")))
        from stoker.kernels.libraries import GLIBC, compile_all

        build_data["artifacts"] += [f"/src/stoker/kernels/{path.name}" for path in compile_all()]
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-manylinux_{GLIBC.replace('.', '_')}_x86_64"
