"""Reading what llama-server, old or new, prints about itself."""

import re

from stoker.facts.engine import Device

_VERSIONS = (
    re.compile(r"build (\d{1,9}), commit (\w+)"),
    re.compile(r"^(?:version|build): (\d{1,9}) \((\w+)\)", re.MULTILINE),
)
_DEVICE = re.compile(r"([A-Za-z]+\d*): (.*) \((\d{1,12}) MiB, (\d{1,12}) MiB free\)")
_SYSTEM_INFO = re.compile(r"system_info: [^|\n]*\|(.*)")
_FEATURE = re.compile(r"(?:(\w+) : )?(\w+) = (.*)")
_BUILD_OPTIONS = {
    *("LLAMAFILE", "OPENMP", "REPACK", "AARCH64_REPACK", "ACCELERATE", "KLEIDIAI", "BLAS"),
    "CPU_HBM",
}
_LOADED_LIBRARY = re.compile(
    r"(?:calling init:|initialize program:|dyld\[\d+\]: <[-\w]+>) (/.*)", re.MULTILINE
)


def parse_version(text: str) -> tuple[int, str]:
    """The build number and the commit in the output of `--version`."""
    for pattern in _VERSIONS:
        if match := pattern.search(text):
            return int(match[1]), match[2]
    return 0, "unknown"


def parse_devices(text: str) -> list[Device]:
    matches = (_DEVICE.fullmatch(line.strip()) for line in text.splitlines())
    return [Device(m[1], m[2], int(m[3]), int(m[4])) for m in matches if m]


def parse_system_info(log: str) -> tuple[list[str], list[str]]:
    """The back ends and the CPU's SIMD in `system_info: … | CUDA : A = 1 | CPU : AVX = 1 |`."""
    line = _SYSTEM_INFO.search(log)
    return parse_features(line[1] if line else "")


def parse_features(text: str) -> tuple[list[str], list[str]]:
    backends, simd = ["CPU"], []  # Builds before late 2024 name no back end.
    for item in text.split("|"):
        if not (match := _FEATURE.fullmatch(item.strip())):
            continue
        backend, feature, value = match.groups()
        if backend:
            backends.append(backend)
        if backends[-1] == "CPU" and value == "1" and feature not in _BUILD_OPTIONS:
            simd.append(feature)
    return list(dict.fromkeys(backends)), simd


def parse_loaded_files(log: str) -> list[str]:
    """The paths that the dynamic loader names under LD_DEBUG or DYLD_PRINT_LIBRARIES."""
    return _LOADED_LIBRARY.findall(log)
