"""The processor's name and the SIMD extensions that llama.cpp has kernels for."""

import ctypes
import os
import platform
import re
import sys
from typing import NamedTuple

from stoker.hardware.system_files import read_system_file


class _Names(NamedTuple):
    cpuinfo: str
    sysctl: str | None = None
    windows_feature: int | None = None


_EXTENSIONS = {
    "AVX": _Names("avx", "hw.optional.avx1_0", 39),
    "AVX2": _Names("avx2", "hw.optional.avx2_0", 40),
    "F16C": _Names("f16c", "hw.optional.f16c"),
    "FMA": _Names("fma", "hw.optional.fma"),
    "AVX_VNNI": _Names("avx_vnni"),
    "AVX512": _Names("avx512f", "hw.optional.avx512f", 41),
    "AVX512_VBMI": _Names("avx512vbmi", "hw.optional.avx512vbmi"),
    "AVX512_VNNI": _Names("avx512_vnni"),
    "AVX512_BF16": _Names("avx512_bf16"),
    "AMX_INT8": _Names("amx_int8"),
    "NEON": _Names("asimd", "hw.optional.neon", 19),
    "DOTPROD": _Names("asimddp", "hw.optional.arm.FEAT_DotProd", 43),
    "MATMUL_INT8": _Names("i8mm", "hw.optional.arm.FEAT_I8MM"),
    "SVE": _Names("sve", None, 46),
    "SME": _Names("sme", "hw.optional.arm.FEAT_SME"),
}


def describe() -> tuple[str, frozenset[str]]:
    if sys.platform == "darwin":
        name = _sysctl("machdep.cpu.brand_string").decode(errors="replace").rstrip("\0")
        present = (x for x, n in _EXTENSIONS.items() if n.sysctl and any(_sysctl(n.sysctl)))
        return name, frozenset(present)
    if sys.platform == "win32":
        has = ctypes.windll.kernel32.IsProcessorFeaturePresent
        present = (
            x for x, n in _EXTENSIONS.items() if n.windows_feature and has(n.windows_feature)
        )
        return platform.processor(), frozenset(present)
    return parse_cpuinfo(read_system_file("proc/cpuinfo") or "")


def parse_cpuinfo(text: str) -> tuple[str, frozenset[str]]:
    name = re.search(r"^model name\s*: *(.+)", text, re.MULTILINE)
    line = re.search(r"^(?:flags|Features)\s*:(.*)", text, re.MULTILINE)
    flags = line[1].split() if line else []
    present = frozenset(x for x, names in _EXTENSIONS.items() if names.cpuinfo in flags)
    return name[1].strip() if name else "unknown", present


def physical_cores() -> int:
    if sys.platform == "darwin" and (fast := _sysctl("hw.perflevel0.physicalcpu")):
        return int.from_bytes(fast, sys.byteorder)
    import psutil

    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    process = psutil.Process()
    return min(cores, len(process.cpu_affinity())) if hasattr(process, "cpu_affinity") else cores


def _sysctl(name: str) -> bytes:
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    read = ctypes.CDLL(None).sysctlbyname
    failed = read(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]
