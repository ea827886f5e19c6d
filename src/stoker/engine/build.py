"""Compiles llama.cpp for this machine, with cmake, and registers the result as an engine."""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stoker.engine.info import Engine, best_gpu
from stoker.engine.programs import RPC_WORKERS, SERVER, SUFFIX, find_server
from stoker.engine.registry import Engines, version_label
from stoker.engine.source import PINNED_COMMIT, pinned_source
from stoker.engine.tools import BuildLog, capture, exclusive
from stoker.errors import EngineError, InputError
from stoker.files import require_space
from stoker.hardware import Gpu, Hardware, format_version
from stoker.notes import OnProgress, Progress
from stoker.settings import Settings
from stoker.units import GIB

_OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "GGML_NATIVE": "ON",
    "GGML_RPC": "ON",
    "BUILD_SHARED_LIBS": "OFF",  # So the programs run from any folder.
    **dict.fromkeys(("LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_APP"), "OFF"),
    # The chat page would be downloaded or need npm; both spellings have been in use.
    **dict.fromkeys(("LLAMA_BUILD_UI", "LLAMA_USE_PREBUILT_UI"), "OFF"),
    **dict.fromkeys(("LLAMA_BUILD_WEBUI", "LLAMA_USE_PREBUILT_WEBUI"), "OFF"),
    # stoker does the downloading, so the engine needs no TLS library.
    **dict.fromkeys(("LLAMA_OPENSSL", "LLAMA_CURL"), "OFF"),
}
_LOADER = {"CMAKE_PROJECT_llama.cpp_INCLUDE": str(Path(__file__).parent / "loader/loader.cmake")}
_COMPILER_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS", "CUDAHOSTCXX", "CUDAFLAGS")
_INSTALL_HINTS = {
    "linux": "`sudo apt install build-essential cmake` or `sudo dnf install gcc-c++ make cmake`",
    "macos": "`xcode-select --install` and `brew install cmake`",
    "windows": "`winget install Kitware.CMake` and Visual Studio's C++ build tools",
}
_VULKAN_HINT = (
    "Vulkan needs glslc and the Vulkan and SPIR-V headers: install the Vulkan SDK, or run "
    "`sudo apt install glslc libvulkan-dev spirv-headers`. Then build again."
)
_GPU_BACKENDS = {"nvidia": "cuda", "apple": "metal", "amd": "vulkan", "intel": "vulkan"}
_RAM_PER_JOB = {"cpu": 3 * GIB // 2, "metal": 3 * GIB // 2, "cuda": 3 * GIB, "vulkan": 3 * GIB}
_DISK_BYTES = {"cpu": GIB, "metal": GIB, "cuda": 3 * GIB, "vulkan": 3 * GIB}
_STEP = re.compile(r"\[(\d+)/(\d+)\] |\[ *(\d+)%\] ")

_CUDA_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDAToolkit_ROOT")
_CUDA_FOLDERS = (
    ("/usr/local", "cuda*"),
    ("/opt", "cuda*"),
    ("/opt/nvidia/hpc_sdk", "*/*/cuda/*"),
    ("/usr/lib", "nvidia-cuda-toolkit"),
    ("C:/Program Files/NVIDIA GPU Computing Toolkit/CUDA", "v*"),
)
_NVCC_SECONDS = 30
_OTHER_WAYS = (
    "`stoker engine install` needs no toolkit, and `stoker engine build --backend cpu` no GPU."
)


def build_engine(
    settings: Settings,
    machine: Hardware,
    on_progress: OnProgress,
    *,
    source: Path | None = None,
    backend: str = "auto",
    jobs: int | None = None,
) -> Engine:
    """Builds and registers an engine. The build folder is kept, so a rerun resumes."""
    if source:
        _rpc_target(source := source.resolve())
    _require_tools(machine.system)
    if backend == "auto":
        backend = _GPU_BACKENDS[gpu.vendor] if (gpu := best_gpu(machine)) else "cpu"
    options = _cmake_options(machine, backend, is_pinned=source is None)
    takes_kernels = source is None and (machine.system, machine.architecture) == ("linux", "x64")
    work_folder = settings.paths.cache / "engine-build"
    with exclusive(work_folder, "build", on_progress):
        require_space(work_folder, _DISK_BYTES[backend], "Building an engine")
        log = BuildLog(settings.paths.logs / "engine-build.log")
        on_progress(Progress(f"Building for {backend.upper()}. The log is {log.path}"))
        source = source or pinned_source(work_folder, log, on_progress)
        folder = work_folder / _folder_name(source, options, machine)
        if takes_kernels:  # The loader is not in the folder's name: it changes no object file.
            options |= _LOADER
        _configure(source, folder, options, log, on_progress)
        _compile(source, folder, jobs or default_jobs(machine, backend), log, on_progress)
        return _register(Engines(settings), folder, backend)


def default_jobs(machine: Hardware, backend: str) -> int:
    return max(1, min(machine.cpu.cores, machine.ram_free_bytes // _RAM_PER_JOB[backend]))


def _cmake_options(machine: Hardware, backend: str, *, is_pinned: bool) -> dict[str, str]:
    options = _OPTIONS | {"GGML_METAL": "ON" if backend == "metal" else "OFF"}
    if is_pinned:
        options["LLAMA_BUILD_COMMIT"] = PINNED_COMMIT
    if backend == "cuda":
        gpus = [gpu for gpu in machine.gpus if gpu.vendor == "nvidia"]
        options |= cuda_options(gpus, os.environ)
    if backend == "vulkan":
        options["GGML_VULKAN"] = "ON"
    return options


def _environment(source: Path | None = None) -> dict[str, str]:
    # `pip install cmake ninja` puts them beside Python, which need not be on PATH.
    path = os.pathsep.join((os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)))
    env = {**os.environ, "PATH": path, "NINJA_STATUS": "[%f/%t] "}
    if source:  # Or a tree without .git would take its version from a repository around it.
        env["GIT_CEILING_DIRECTORIES"] = str(source.parent)
    return env


def _find(*names: str) -> str | None:
    path = _environment()["PATH"]
    return next(filter(None, (shutil.which(name, path=path) for name in names)), None)


def _require_tools(system: str) -> None:
    tools = {"cmake": ["cmake"]}
    if system != "windows":  # There cmake finds Visual Studio, which is not on PATH.
        named = os.environ.get("CXX", "").split()[:1]
        tools[named[0] if named else "a C++ compiler"] = named or ["c++", "g++", "clang++"]
        tools["make or ninja"] = ["ninja", "make", "gmake"]
    if missing := [tool for tool, names in tools.items() if not _find(*names)]:
        raise EngineError(
            f"Building needs {' and '.join(missing)}. Install with {_INSTALL_HINTS[system]}, "
            "or, for a GPU, run `stoker engine install`, which needs no compiler."
        )


def _rpc_target(source: Path) -> str:
    for below in ("tools", "examples"):
        if (lists := source / below / "rpc/CMakeLists.txt").is_file():
            return next((t for t in RPC_WORKERS if t.encode() in lists.read_bytes()), "rpc-server")
    raise InputError(
        f"{source} is not llama.cpp's source: it has no tools/rpc/CMakeLists.txt. "
        "Give the top folder of a checkout, or leave `--source` out."
    )


def _folder_name(source: Path, options: Mapping[str, str], machine: Hardware) -> str:
    """Returns a name that differs whenever an earlier build's object files would be wrong."""
    compilers = [os.environ.get(name) for name in _COMPILER_VARIABLES]
    recipe = (source, options, compilers, _generator(), machine.cpu.name, sorted(machine.cpu.simd))
    return hashlib.sha256(ascii(recipe).encode()).hexdigest()[:12]


def _generator() -> list[str]:
    return ["-G", "Ninja"] if sys.platform != "win32" and _find("ninja") else []


def _cmake() -> str:
    return _find("cmake") or "cmake"


def _configure(
    source: Path, folder: Path, options: Mapping[str, str], log: BuildLog, on_progress: OnProgress
) -> None:
    on_progress(Progress("Configuring"))
    configured = folder / "configured"
    if not configured.exists():  # cmake would keep what a failed or interrupted run concluded.
        shutil.rmtree(folder, ignore_errors=True)
    command = [_cmake(), "-S", str(source), "-B", str(folder), "--no-warn-unused-cli"]
    command += [*_generator(), *(f"-D{name}={value}" for name, value in options.items())]
    if not (source / "tools/server").is_dir():
        command.append("-DLLAMA_BUILD_EXAMPLES=ON")  # Where the server was until May 2025.
    hint = _VULKAN_HINT if "GGML_VULKAN" in options else "Fix that and build again."
    try:
        log.run("Configuring", command, _environment(source), hint=hint)
    except EngineError:
        configured.unlink(missing_ok=True)
        raise
    configured.touch()


def _compile(source: Path, folder: Path, jobs: int, log: BuildLog, on_progress: OnProgress) -> None:
    def report(line: str) -> None:
        if step := _STEP.match(line):
            done, total = (step[1], step[2]) if step[1] else (step[3], "100")
            on_progress(Progress("Compiling", int(done), int(total), "steps"))

    command = [_cmake(), "--build", str(folder), "--config", "Release", "--parallel", str(jobs)]
    command += ["--target", "llama-server", _rpc_target(source)]
    hint = "Fix that and build again: what has been compiled is kept."
    log.run("Compiling", command, _environment(source), hint=hint, on_line=report)


def _register(engines: Engines, folder: Path, backend: str) -> Engine:
    server = find_server(folder)
    if server is None:
        raise EngineError(f"The build left no {SERVER} in {folder}. Check the source folder.")
    with engines.staging() as staged:
        for name in (SERVER, *(worker + SUFFIX for worker in RPC_WORKERS)):
            if (program := server.with_name(name)).is_file():
                shutil.copy(program, staged)
        engine = engines.examine(staged / SERVER)
        return engines.adopt(staged, engine, "built", f"built-{version_label(engine)}-{backend}")


@dataclass(frozen=True)
class _Toolkit:
    nvcc: Path
    version: tuple[int, int]
    architectures: frozenset[int]
    """What it can compile for: 86 stands for compute capability 8.6."""
    named_by_user: bool


def cuda_options(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> dict[str, str]:
    """Returns cmake's options for CUDA, with a toolkit that suits the driver and the GPUs.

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
    nvcc = _choose_toolkit(_find_toolkits(environ), driven).nvcc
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


def _find_toolkits(environ: Mapping[str, str]) -> list[_Toolkit]:
    found: dict[Path, _Toolkit | None] = {}
    for path, named_by_user in _nvcc_candidates(environ):
        if path.is_file() and (nvcc := path.resolve()) not in found:
            found[nvcc] = _examine_nvcc(nvcc, named_by_user)
    return [toolkit for toolkit in found.values() if toolkit]


def _choose_toolkit(toolkits: Sequence[_Toolkit], gpus: Sequence[Gpu]) -> _Toolkit:
    if not toolkits:
        raise EngineError(
            "No working nvcc was found on PATH, in CUDA_HOME or in the usual folders. Install the "
            f"CUDA toolkit, or set CUDA_HOME to it. {_OTHER_WAYS}"
        )
    faults = {toolkit: _mismatch(toolkit, gpus) for toolkit in toolkits}
    if suitable := [toolkit for toolkit, fault in faults.items() if not fault]:
        # A newer minor version than the driver's works, but lacks some features.
        def rank(toolkit: _Toolkit) -> tuple[bool, bool, tuple[int, int]]:
            within = all(toolkit.version <= (gpu.driver_cuda or (0, 0)) for gpu in gpus)
            return toolkit.named_by_user, within, toolkit.version

        return max(suitable, key=rank)
    lines = [f"  {t.nvcc} is CUDA {format_version(t.version)}: {why}." for t, why in faults.items()]
    raise EngineError("\n".join(["No CUDA toolkit here suits this machine.", *lines, _OTHER_WAYS]))


def _mismatch(toolkit: _Toolkit, gpus: Sequence[Gpu]) -> str | None:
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


def _nvcc_candidates(environ: Mapping[str, str]) -> Iterator[tuple[Path, bool]]:
    def in_root(root: str | Path) -> Path:
        return Path(root, "bin", f"nvcc{SUFFIX}")

    search_path = environ.get("PATH", "")
    if compiler := environ.get("CUDACXX"):
        yield Path(shutil.which(compiler, path=search_path) or compiler), True
    yield from ((in_root(root), True) for name in _CUDA_VARIABLES if (root := environ.get(name)))
    if on_path := shutil.which("nvcc", path=search_path):
        yield Path(on_path), False
    if conda := environ.get("CONDA_PREFIX"):
        yield from ((in_root(root), False) for root in (conda, Path(conda, "Library")))
    for folder, pattern in _CUDA_FOLDERS:
        yield from ((in_root(root), False) for root in sorted(Path(folder).glob(pattern)))


def _examine_nvcc(nvcc: Path, named_by_user: bool) -> _Toolkit | None:
    commands = [[str(nvcc), "--version"], [str(nvcc), "--list-gpu-arch"]]
    try:
        about, listing = capture(commands, _NVCC_SECONDS)
    except OSError:
        return None
    release = re.search(r"release (\d+)\.(\d+)", about.output)
    architectures = frozenset(map(int, re.findall(r"compute_(\d+)", listing.output)))
    if not release or not architectures:
        return None
    return _Toolkit(nvcc, (int(release[1]), int(release[2])), architectures, named_by_user)
