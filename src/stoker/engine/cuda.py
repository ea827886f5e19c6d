"""Chooses a CUDA toolkit that suits the driver and the GPUs, before anything is compiled."""

import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stoker.engine.programs import SUFFIX
from stoker.engine.tools import capture
from stoker.errors import EngineError
from stoker.hardware import Gpu, format_version

_ROOT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDAToolkit_ROOT")
_USUAL_ROOTS = (
    ("/usr/local", "cuda*"),
    ("/opt", "cuda*"),
    ("/opt/nvidia/hpc_sdk", "*/*/cuda/*"),
    ("/usr/lib", "nvidia-cuda-toolkit"),
    ("C:/Program Files/NVIDIA GPU Computing Toolkit/CUDA", "v*"),
)
_TIMEOUT_SECONDS = 30
_OTHER_WAYS = (
    "`stoker engine install` needs no toolkit, and `stoker engine build --backend cpu` no GPU."
)


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    version: tuple[int, int]
    architectures: frozenset[int]
    """What it can compile for: 86 stands for compute capability 8.6."""
    named_by_user: bool


def cmake_options(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> dict[str, str]:
    """Returns cmake's options for CUDA.

    Without a GPU, as on a cluster's login node, CUDAARCHS says what to compile for.
    """
    driven = [gpu for gpu in gpus if gpu.driver_cuda]
    architectures = environ.get("CUDAARCHS") or ";".join(
        # Machine code only: a driver cannot compile the PTX of a toolkit newer than itself.
        f"{number}-real"
        for number in sorted({_architecture(gpu) for gpu in driven})
    )
    if not architectures:
        cause = "The NVIDIA driver does not answer" if gpus else "No NVIDIA card is visible"
        raise EngineError(
            f"{cause}, so there is nothing to check CUDA against. Make `nvidia-smi` work, set "
            "CUDAARCHS (such as 86) to build for another machine, or pass `--backend cpu`."
        )
    nvcc = choose_toolkit(find_toolkits(environ), driven).nvcc
    return {
        "GGML_CUDA": "ON",
        "CMAKE_CUDA_COMPILER": nvcc.as_posix(),
        "CUDAToolkit_ROOT": nvcc.parent.parent.as_posix(),
        "CMAKE_CUDA_ARCHITECTURES": architectures,
        # cmake's own build path to the toolkit's libraries ends in an empty entry, which the
        # loader reads as the working directory. Its install path does not.
        "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
        "CMAKE_INSTALL_RPATH_USE_LINK_PATH": "ON",
    }


def find_toolkits(environ: Mapping[str, str]) -> list[Toolkit]:
    found: dict[Path, Toolkit | None] = {}
    for path, named_by_user in _candidates(environ):
        if path.is_file() and (nvcc := path.resolve()) not in found:
            found[nvcc] = _examine(nvcc, named_by_user)
    return [toolkit for toolkit in found.values() if toolkit]


def choose_toolkit(toolkits: Sequence[Toolkit], gpus: Sequence[Gpu]) -> Toolkit:
    if not toolkits:
        raise EngineError(
            "No working nvcc was found on PATH, in CUDA_HOME or in the usual folders. Install the "
            f"CUDA toolkit, or set CUDA_HOME to it. {_OTHER_WAYS}"
        )
    faults = {toolkit: _fault(toolkit, gpus) for toolkit in toolkits}
    if suitable := [toolkit for toolkit, fault in faults.items() if not fault]:
        # A newer minor version than the driver's works, but lacks some features.
        def rank(toolkit: Toolkit) -> tuple[bool, bool, tuple[int, int]]:
            within = all(toolkit.version <= (gpu.driver_cuda or (0, 0)) for gpu in gpus)
            return toolkit.named_by_user, within, toolkit.version

        return max(suitable, key=rank)
    lines = [f"  {t.nvcc} is CUDA {format_version(t.version)}: {why}." for t, why in faults.items()]
    raise EngineError("\n".join(["No CUDA toolkit here suits this machine.", *lines, _OTHER_WAYS]))


def _fault(toolkit: Toolkit, gpus: Sequence[Gpu]) -> str | None:
    for gpu in gpus:
        if gpu.driver_cuda and toolkit.version[0] > gpu.driver_cuda[0]:
            limit = format_version(gpu.driver_cuda)
            return f"the driver runs CUDA up to {limit}. Upgrade it, or install toolkit {limit}"
        if (architecture := _architecture(gpu)) not in toolkit.architectures:
            which = "a newer" if architecture > min(toolkit.architectures) else "an older"
            return (
                f"it cannot compile for the {gpu.name} (compute capability {architecture / 10}). "
                f"Install {which} toolkit"
            )
    return None


def _architecture(gpu: Gpu) -> int:
    major, minor = gpu.compute_capability or (0, 0)
    return 10 * major + minor


def _candidates(environ: Mapping[str, str]) -> Iterator[tuple[Path, bool]]:
    def in_root(root: str | Path) -> Path:
        return Path(root, "bin", f"nvcc{SUFFIX}")

    search_path = environ.get("PATH", "")
    if compiler := environ.get("CUDACXX"):
        yield Path(shutil.which(compiler, path=search_path) or compiler), True
    yield from ((in_root(root), True) for name in _ROOT_VARIABLES if (root := environ.get(name)))
    if on_path := shutil.which("nvcc", path=search_path):
        yield Path(on_path), False
    if conda := environ.get("CONDA_PREFIX"):
        yield from ((in_root(root), False) for root in (conda, Path(conda, "Library")))
    for folder, pattern in _USUAL_ROOTS:
        yield from ((in_root(root), False) for root in sorted(Path(folder).glob(pattern)))


def _examine(nvcc: Path, named_by_user: bool) -> Toolkit | None:
    commands = [[str(nvcc), "--version"], [str(nvcc), "--list-gpu-arch"]]
    try:
        about, listing = capture(commands, _TIMEOUT_SECONDS)
    except OSError:
        return None
    release = re.search(r"release (\d+)\.(\d+)", about.output)
    architectures = frozenset(map(int, re.findall(r"compute_(\d+)", listing.output)))
    if not release or not architectures:
        return None
    return Toolkit(nvcc, (int(release[1]), int(release[2])), architectures, named_by_user)
