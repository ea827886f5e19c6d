"""Asks an engine what it is and what it can do, by running it without a model.

The answer is cached until the engine's files, or its view of the GPUs, may have changed. The
parsers read what llama-server prints in every version.
"""

import contextlib
import hashlib
import os
import re
import signal
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from stoker import __version__
from stoker.engine.environment import inherited
from stoker.engine.info import GPU_BACKENDS, Device, Engine, EngineKind, Kernels
from stoker.engine.kernels import NO_LOADER, is_fault, read_report, variables_for
from stoker.engine.programs import Program, identity, is_engine_file, rpc_worker_beside
from stoker.engine.tools import CommandResult, capture
from stoker.errors import EngineError, StokerError
from stoker.files import load_record, save_record
from stoker.hardware.cpu import read_system_file

_VERSIONS = (
    re.compile(r"build (\d{1,9}), commit (\w+)"),
    re.compile(r"^(?:version|build): (\d{1,9}) \((\w+)\)", re.MULTILINE),
)
_DEVICE = re.compile(r"([A-Za-z]+\d*): (.*) \((\d{1,12}) MiB, (\d{1,12}) MiB free\)")
_SYSTEM_INFO = re.compile(r"system_info: [^|\n]*\|(.*)")
_FEATURE = re.compile(r"(?:(\w+) : )?(\w+) = (.*)")
_CUDA_ARCHITECTURES = re.compile(r"CUDA : ARCHS = (\d+(?:,\d+)*)")
_COMPUTE_CAPABILITY = re.compile(r"Device \d+: .*, compute capability (\d+)\.(\d+)")
_BUILD_OPTIONS = {
    *("LLAMAFILE", "OPENMP", "REPACK", "AARCH64_REPACK", "ACCELERATE", "KLEIDIAI", "BLAS"),
    "CPU_HBM",
}
_LOADED_LIBRARY = re.compile(
    r"(?:calling init:|initialize program:|dyld\[\d+\]: <[-\w]+>) (/.*)", re.MULTILINE
)

# A first launch may compile GPU shaders, or wait for a virus scanner.
TIMEOUT_SECONDS = 60
_SERVER_FLAGS = ("--model", "--ctx-size", "--host", "--port")
_ILLEGAL_INSTRUCTION = (-signal.SIGILL, 128 + signal.SIGILL, 0xC000001D)
_DLL_NOT_FOUND = 0xC0000135
_LOADER_FAULT = re.compile(
    r"error while loading|cannot open shared object|version `\w+_[\d.]+' not found"
    r"|Library not loaded"
)
_LOADER_TRACE = {"LD_DEBUG": "files", "DYLD_PRINT_LIBRARIES": "1"}
_TRACED = re.compile(r" *\d+:\t|dyld\[")
_ABSENT_MODEL = "absent.gguf"
_CRASHING = Kernels(reason="the engine dies as it loads stoker's")
# By a library's name, a device's prefix or the name in the system_info line, in lower case.
_BACKENDS = {
    **{name.lower(): name for name in ("CUDA", "ROCm", "Metal", "Vulkan", "SYCL", "OpenCL")},
    **{name.lower(): name for name in ("MUSA", "CANN", "OpenVINO", "BLAS", "RPC", "CPU")},
    "hip": "ROCm",
    "mtl": "Metal",
    "gpuopencl": "OpenCL",
}

_FORMAT = 1
_DEVICE_VARIABLES = ("CUDA_", "HIP_", "ROCR_", "HSA_", "GGML_", "VK_", "ONEAPI_", "LD_", "DYLD_")
# These change when a driver or a library is installed or loaded.
_DRIVER_FILES = (
    *("/etc/ld.so.cache", "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/kfd", "/dev/dri"),
    *("/usr/share/vulkan/icd.d", "/etc/vulkan/icd.d"),
    *("C:/Windows/System32/nvcuda.dll", "C:/Windows/System32/DriverStore/FileRepository"),
)
# A GPU back end without a device may be a passing fault, so that finding is not kept for long.
_NO_DEVICE_SECONDS = 60


@dataclass(frozen=True)
class Findings:
    build: int
    commit: str
    backends: tuple[str, ...]
    simd: tuple[str, ...]
    devices: tuple[Device, ...]
    help: str
    files: tuple[str, ...]
    kernels: Kernels = NO_LOADER
    is_too_new: bool = False
    """Whether it lists a GPU that is older than any it was compiled for."""


@dataclass(frozen=True)
class StartupOutput:
    log: str
    """What it says of its back ends, devices and SIMD, and of why any of them failed."""
    libraries: tuple[Path, ...]


@dataclass(frozen=True)
class Probe:
    """The findings, with what tells whether they still hold."""

    findings: Findings
    identity: str
    file_stamps: list[str]
    machine_stamps: list[str]
    probed_at: float

    def engine(self, name: str, kind: EngineKind, program: Program) -> Engine:
        found = self.findings
        return Engine(
            name=name,
            kind=kind,
            command=program.command,
            identity=self.identity,
            build=found.build,
            commit=found.commit,
            backends=found.backends,
            simd=found.simd,
            devices=found.devices,
            help=found.help,
            kernels=found.kernels,
            env=program.env,
        )


def probe_cached(
    program: Program, offered: Kernels, folder: Path, *, refresh: bool = False
) -> Probe:
    path = folder / f"{_key(program, offered)}.json"
    try:
        known = load_record(path, Probe, _FORMAT)
    except (StokerError, OSError):
        known = None
    if known and not refresh and _is_current(known, program, offered):
        return known
    probed = probe(program, offered, known)
    with contextlib.suppress(OSError):  # A read-only or full disk only costs the next probe.
        save_record(path, probed, _FORMAT)
    return probed


def probe(program: Program, offered: Kernels, earlier: Probe | None = None) -> Probe:
    """Probes without the cache.

    GPU libraries reach a gigabyte, so files unchanged since `earlier` are not hashed again.
    """
    machine_stamps = _machine_stamps(offered)
    found = _ask(program, offered)
    file_stamps = _stamps(found.files)
    if earlier and earlier.file_stamps == file_stamps:
        digest = earlier.identity
    else:
        digest = identity(map(Path, found.files))
    return Probe(found, digest, file_stamps, machine_stamps, time.time())


def run_briefly(
    engine: Engine,
    arguments: Iterable[Sequence[str]],
    seconds: float,
    variables: Mapping[str, str] | None = None,
) -> list[CommandResult]:
    """Runs the engine once for each list of arguments, side by side, and returns what it prints."""
    program = Program(engine.command, (), engine.name, engine.env)
    return _run(program, arguments, variables or {}, seconds)


def startup_output(engine: Engine) -> StartupOutput:
    """Runs the engine now, and returns what it prints on its way to a load."""
    with tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
        launch = _launch_without_a_model(engine.help, Path(scratch))
        (log,) = run_briefly(engine, [launch], TIMEOUT_SECONDS, _LOADER_TRACE)
    lines = (line for line in log.output.splitlines() if not _TRACED.match(line))
    startup = takewhile(lambda line: _ABSENT_MODEL not in line, lines)
    return StartupOutput("\n".join(startup), tuple(map(Path, parse_loaded_files(log.output))))


def parse_version(text: str) -> tuple[int, str]:
    """Returns the build number and the commit in the output of `--version`."""
    for pattern in _VERSIONS:
        if match := pattern.search(text):
            return int(match[1]), match[2]
    return 0, "unknown"


def parse_devices(text: str) -> list[Device]:
    matches = (_DEVICE.fullmatch(line.strip()) for line in text.splitlines())
    return [Device(m[1], m[2], int(m[3]), int(m[4])) for m in matches if m]


def parse_system_info(log: str) -> tuple[list[str], list[str]]:
    """Returns the back ends and SIMD in `system_info: … | CUDA : A = 1 | CPU : AVX = 1 |`."""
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
    """Returns the paths that the dynamic loader names under LD_DEBUG or DYLD_PRINT_LIBRARIES."""
    return _LOADED_LIBRARY.findall(log)


def _ask(program: Program, offered: Kernels) -> Findings:
    """Runs the program four times: for its help, its version, its devices, and a load.

    The load is of a file that does not exist. On the way to that error the engine prints its SIMD
    and its kernels, and the dynamic loader names its libraries. If it crashes with stoker's
    kernels, it is run again without them.
    """
    usage, version = _run(program, [["--help"], ["--version"]], {}, TIMEOUT_SECONDS)
    if usage.status is None or not all(flag in usage.output for flag in _SERVER_FLAGS):
        raise _failure(program, usage)
    with tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
        launch = _launch_without_a_model(usage.output, Path(scratch))
        runs = [launch, ["--list-devices"]]
        log, listing = _run(program, runs, _LOADER_TRACE | variables_for(offered), TIMEOUT_SECONDS)
        kernels = offered if offered.are_stock else read_report(log.output) or NO_LOADER
        if is_fault(log.status) and not offered.are_stock:
            log, listing = _run(program, runs, _LOADER_TRACE, TIMEOUT_SECONDS)
            kernels = kernels if is_fault(log.status) else _CRASHING
    if log.status in _ILLEGAL_INSTRUCTION:
        raise _failure(program, log)
    loaded = map(Path, parse_loaded_files(log.output))
    files = list(dict.fromkeys([*program.files, *filter(is_engine_file, loaded)]))
    reported, simd = parse_system_info(log.output)
    devices = parse_devices(listing.output)
    return Findings(
        *parse_version(version.output),
        backends=_backends(reported, devices, files),
        simd=tuple(simd),
        devices=tuple(device for device in devices if device.total_mib),  # BLAS is listed too.
        help=usage.output,
        files=tuple(map(str, files)),
        kernels=kernels,
        is_too_new=_is_too_new(log.output + listing.output),
    )


def _is_too_new(log: str) -> bool:
    """CUDA 13 still lists a GTX 1080, and fails only at the first kernel."""
    compiled = _CUDA_ARCHITECTURES.search(log)
    oldest = min(map(int, compiled[1].split(","))) if compiled else 0
    capabilities = _COMPUTE_CAPABILITY.findall(log)
    return any(100 * int(major) + 10 * int(minor) < oldest for major, minor in capabilities)


def _run(
    program: Program, arguments: Iterable[Sequence[str]], extra: Mapping[str, str], seconds: float
) -> list[CommandResult]:
    # Variables such as LLAMA_LOG_FILE would change what is printed.
    env = {k: v for k, v in inherited(os.environ).items() if not k.startswith("LLAMA_")}
    commands = [[*program.command, *words] for words in arguments]
    try:
        return capture(commands, seconds, {**env, **program.env, **extra})
    except OSError as error:
        raise EngineError(
            f"{program.label} cannot be run ({error.strerror}). "
            "Give an executable llama-server that was built for this system."
        ) from error


def _launch_without_a_model(usage: str, scratch: Path) -> list[str]:
    """Returns the arguments of a load that fails at once.

    SIMD is only printed on the way to a load, and by newer builds only at verbosity 4.
    """
    host = str(scratch / "probe.sock") if ".sock" in usage else "127.0.0.1"
    words = ["--model", str(scratch / _ABSENT_MODEL), "--host", host, "--port", "0"]
    if "--log-verbosity" in usage:
        words += ["--log-verbosity", "4"]
    if "--offline" in usage:  # llama.cpp's config.ini may name a model to download.
        words.append("--offline")
    return words


def _failure(program: Program, result: CommandResult) -> EngineError:
    lines = [line.strip() for line in result.output.splitlines() if line.strip()]
    build_one = "Run `stoker engine build` to compile one for this machine."
    if result.status in _ILLEGAL_INSTRUCTION:
        return EngineError(f"{program.label} needs instructions that this CPU lacks. {build_one}")
    if result.status == _DLL_NOT_FOUND or "DLL load failed" in result.output:
        return EngineError(
            f"{program.label} cannot start because a DLL is missing, most likely one of the "
            "Microsoft Visual C++ runtime. Install that with `winget install "
            "Microsoft.VCRedist.2015+.x64`, or from https://aka.ms/vs/17/release/vc_redist.x64.exe."
        )
    if fault := next(filter(_LOADER_FAULT.search, lines), None):
        return EngineError(
            f"{program.label} cannot start: {fault}. Install that library. {build_one}"
        )
    if result.status is None:
        evidence = "its --help does not end"
    elif result.status:
        last = [line[:200] for line in lines[-1:]]
        evidence = ": ".join([f"--help ended with status {result.status}", *last])
    else:
        evidence = f"its --help does not list {', '.join(_SERVER_FLAGS)}"
    return EngineError(
        f"{program.label} does not behave as llama-server ({evidence}). "
        "Give the path of a working llama-server, or get one with `stoker engine install`."
    )


def _backends(reported: list[str], devices: Iterable[Device], files: list[Path]) -> tuple[str, ...]:
    """Names the back ends, also one that finds no device and so shows only by its library."""
    names = [*reported, *(device.id.rstrip("0123456789") for device in devices)]
    found = {_BACKENDS.get(name.lower(), name) for name in names}
    libraries = (re.match(r"(?:lib)?ggml-([a-z]+)", file.name) for file in files)
    found.update(_BACKENDS[match[1]] for match in libraries if match and match[1] in _BACKENDS)
    # Every build's help lists --rpc. A static build shows the back end only by its worker.
    if rpc_worker_beside(files[0]):
        found.add("RPC")
    return ("CPU", *sorted(found - {"CPU"}))


def _key(program: Program, offered: Kernels) -> str:
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_DEVICE_VARIABLES))
    key = (__version__, program.command, program.env, variables, offered)
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:32]


def _is_current(known: Probe, program: Program, offered: Kernels) -> bool:
    found = known.findings
    in_doubt = not found.devices and not GPU_BACKENDS.isdisjoint(found.backends)
    return (
        set(map(str, program.files)) <= set(found.files)
        and known.file_stamps == _stamps(found.files)
        and known.machine_stamps == _machine_stamps(offered)
        and not (in_doubt and abs(time.time() - known.probed_at) > _NO_DEVICE_SECONDS)
    )


def _machine_stamps(offered: Kernels) -> list[str]:
    files = (*_DRIVER_FILES, *variables_for(offered).values())
    return [read_system_file("proc/sys/kernel/random/boot_id") or "", *_stamps(files)]


def _stamps(paths: Iterable[str]) -> list[str]:
    return [_stamp(Path(path)) for path in paths]


def _stamp(path: Path) -> str:
    try:
        stat = path.stat()
    except OSError:
        return "absent"
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
