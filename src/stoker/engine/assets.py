"""Which of a release's archives suit a machine, best first. Pure."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from stoker.engine.backends import BACKENDS_FOR_VENDOR
from stoker.engine.releases import Asset
from stoker.facts.hardware import Gpu, Hardware

_SYSTEMS = {"linux": "ubuntu", "macos": "macos", "windows": "win"}
# What stands between the system and the architecture in an archive's name.
_VARIANTS = {
    "cpu": r"(?:-cpu)?",
    "metal": r"",
    "vulkan": r"-vulkan",
    "rocm": r"-(?:rocm-[\d.]+|hip-radeon)",
    "cuda": r"-cuda-(?P<major>\d{1,3})\.(?P<minor>\d{1,3})",
}
_OLDEST_CARD = {12: (5, 0), 13: (7, 5)}
# The cards for which the archives hold machine code, and since which CUDA version. The others
# get PTX, which a driver can only compile if it is at least as new as the archive's toolkit.
_MACHINE_CODE = {
    (8, 6): (11, 1),
    (8, 9): (11, 8),
    (10, 3): (12, 9),
    (12, 0): (12, 8),
    (12, 1): (12, 9),
}


@dataclass(frozen=True)
class Package:
    backend: str
    archives: tuple[Asset, ...]
    """The programs, then any libraries that belong beside them."""


def backends_for(gpu: Gpu | None, *, has_rocm: bool) -> list[str]:
    """The ROCm and SYCL archives are large, and useless without their vendors' libraries."""
    names = [name.lower() for name in BACKENDS_FOR_VENDOR[gpu.vendor]] if gpu else ["cpu"]
    return [name for name in names if name != "sycl" and (name != "rocm" or has_rocm)]


def choose_package(assets: Sequence[Asset], machine: Hardware, backend: str) -> Package | None:
    if backend == "metal" and (machine.system, machine.architecture) != ("macos", "arm64"):
        return None
    pattern = re.compile(
        rf"llama-[\w.-]+?(?P<platform>-bin-{_SYSTEMS[machine.system]}{_VARIANTS[backend]}"
        rf"-{re.escape(machine.architecture)}\.(?:tar\.gz|zip))"
    )
    matches = [(match, asset) for asset in assets if (match := pattern.fullmatch(asset.name))]
    if backend != "cuda":
        return Package(backend, (matches[-1][1],)) if matches else None
    cards = [gpu for gpu in machine.gpus if gpu.driver_cuda]
    packages = {}
    for match, asset in matches:
        version = int(match["major"]), int(match["minor"])
        runtime = re.compile(rf"cudart-llama[\w.-]*{re.escape(match['platform'])}")
        if all(_cuda_runs_on(version, card) for card in cards):
            libraries = [other for other in assets if runtime.fullmatch(other.name)]
            packages[version] = Package(backend, (asset, *libraries[:1]))
    # With no driver to ask, the oldest runs on the most machines.
    return packages[(max if cards else min)(packages)] if packages else None


def _cuda_runs_on(version: tuple[int, int], card: Gpu) -> bool:
    driver, capability = card.driver_cuda or (0, 0), card.compute_capability or (0, 0)
    if capability < _OLDEST_CARD.get(version[0], max(_OLDEST_CARD.values())):
        return False
    has_machine_code = capability in _MACHINE_CODE and version >= _MACHINE_CODE[capability]
    return version[0] <= driver[0] if has_machine_code else version <= driver
