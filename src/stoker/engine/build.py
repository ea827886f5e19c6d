"""Compiles llama.cpp for this machine, with cmake, and registers the result as an engine."""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from stoker.engine import cuda
from stoker.engine.backends import best_gpu
from stoker.engine.info import Engine
from stoker.engine.programs import RPC_WORKERS, SERVER, SUFFIX, find_server
from stoker.engine.registry import Engines, version_label
from stoker.engine.source import PINNED_COMMIT, pinned_source
from stoker.engine.tools import BuildLog, exclusive
from stoker.errors import EngineError, InputError
from stoker.files import require_space
from stoker.hardware import Hardware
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
_NINJA_STATUS = "[%f/%t] "
_STEP = re.compile(r"\[(\d+)/(\d+)\] |\[ *(\d+)%\] ")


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
    backend = _backend_for(machine) if backend == "auto" else backend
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
        jobs = jobs or default_jobs(machine, backend)
        _compile(source, folder, jobs, log, on_progress)
        return _register(Engines(settings), folder, backend)


def default_jobs(machine: Hardware, backend: str) -> int:
    return max(1, min(machine.cpu.cores, machine.ram_free_bytes // _RAM_PER_JOB[backend]))


def _backend_for(machine: Hardware) -> str:
    gpu = best_gpu(machine)
    return _GPU_BACKENDS[gpu.vendor] if gpu else "cpu"


def _cmake_options(machine: Hardware, backend: str, *, is_pinned: bool) -> dict[str, str]:
    options = _OPTIONS | {"GGML_METAL": "ON" if backend == "metal" else "OFF"}
    if is_pinned:
        options["LLAMA_BUILD_COMMIT"] = PINNED_COMMIT
    if backend == "cuda":
        gpus = [gpu for gpu in machine.gpus if gpu.vendor == "nvidia"]
        options |= cuda.cmake_options(gpus, os.environ)
    if backend == "vulkan":
        options["GGML_VULKAN"] = "ON"
    return options


def _environment(source: Path | None = None) -> dict[str, str]:
    # `pip install cmake ninja` puts them beside Python, which need not be on PATH.
    path = os.pathsep.join((os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)))
    env = {**os.environ, "PATH": path, "NINJA_STATUS": _NINJA_STATUS}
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
    command = [_cmake(), "--build", str(folder), "--config", "Release", "--parallel", str(jobs)]
    command += ["--target", "llama-server", _rpc_target(source)]
    hint = "Fix that and build again: what has been compiled is kept."
    report = partial(_report_step, on_progress)
    log.run("Compiling", command, _environment(source), hint=hint, on_line=report)


def _report_step(on_progress: OnProgress, line: str) -> None:
    if step := _STEP.match(line):
        done, total = (step[1], step[2]) if step[1] else (step[3], "100")
        on_progress(Progress("Compiling", int(done), int(total), "steps"))


def _register(engines: Engines, folder: Path, backend: str) -> Engine:
    server = find_server(folder)
    if server is None:
        raise EngineError(f"The build left no {SERVER} in {folder}. Check the source folder.")
    with engines.staging() as staged:
        for name in (SERVER, *(worker + SUFFIX for worker in RPC_WORKERS)):
            if (program := server.with_name(name)).is_file():
                shutil.copy(program, staged)
        engine = engines.examine(staged / SERVER)
        name = engines.adopt(staged, engine, "built", f"built-{version_label(engine)}-{backend}")
    return engines.get(name, refresh=True)
