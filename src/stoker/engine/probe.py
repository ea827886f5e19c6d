"""Asking a program what it is, by running it without a model."""

import os
import re
import signal
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from stoker.engine import output
from stoker.engine.kernels import NO_LOADER, is_fault, read_report, variables_for
from stoker.engine.programs import RPC_WORKERS, SUFFIX, Program, is_engine_file
from stoker.engine.tools import Outcome, capture
from stoker.errors import EngineError
from stoker.facts.engine import Device, Engine, Kernels

# A first launch may compile GPU shaders, or wait for a virus scanner.
TIMEOUT_SECONDS = 60
_SERVER_FLAGS = ("--model", "--ctx-size", "--host", "--port")
_ILLEGAL_INSTRUCTION = (-signal.SIGILL, 128 + signal.SIGILL, 0xC000001D)
_LOADER_FAULT = re.compile(r"error while loading|version `\w+_[\d.]+' not found|Library not loaded")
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


def probe(program: Program, offered: Kernels) -> Findings:
    usage, version = _run(program, [["--help"], ["--version"]], {})
    _require_llama_server(program, usage)
    with tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
        launch = _launch_without_a_model(usage.output, Path(scratch))
        runs = [launch, ["--list-devices"]]
        log, listing = _run(program, runs, _LOADER_TRACE | variables_for(offered))
        kernels = offered if offered.are_stock else read_report(log.output) or NO_LOADER
        if is_fault(log.status) and not offered.are_stock:
            log, listing = _run(program, runs, _LOADER_TRACE)
            kernels = kernels if is_fault(log.status) else _CRASHING
    if log.status in _ILLEGAL_INSTRUCTION:
        raise _failure(program, log)
    loaded = map(Path, output.parse_loaded_files(log.output))
    files = list(dict.fromkeys([*program.files, *filter(is_engine_file, loaded)]))
    reported, simd = output.parse_system_info(log.output)
    devices = output.parse_devices(listing.output)
    return Findings(
        *output.parse_version(version.output),
        backends=_backends(reported, devices, files),
        simd=tuple(simd),
        devices=tuple(device for device in devices if device.total_mib),  # BLAS is listed too.
        help=usage.output,
        files=tuple(map(str, files)),
        kernels=kernels,
    )


@dataclass(frozen=True)
class Opening:
    log: str
    """Of its back ends, devices and SIMD, and of why any of them failed."""
    libraries: tuple[Path, ...]


def opening_of(engine: Engine) -> Opening:
    """What the engine says now, on its way to a load."""
    program = Program(engine.command, (), engine.name)
    with tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
        launch = _launch_without_a_model(engine.help, Path(scratch))
        (log,) = _run(program, [launch], _LOADER_TRACE)
    lines = (line for line in log.output.splitlines() if not _TRACED.match(line))
    opening = takewhile(lambda line: _ABSENT_MODEL not in line, lines)
    return Opening("\n".join(opening), tuple(map(Path, output.parse_loaded_files(log.output))))


def _run(program: Program, arguments: list[list[str]], extra: dict[str, str]) -> list[Outcome]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    commands = [[*program.command, *words] for words in arguments]
    try:
        return capture(commands, TIMEOUT_SECONDS, env | extra)
    except OSError as error:
        raise EngineError(
            f"{program.label} cannot be run ({error.strerror}). "
            "Give an executable llama-server that was built for this system."
        ) from error


def _launch_without_a_model(usage: str, scratch: Path) -> list[str]:
    """SIMD is only printed on the way to a load, and by newer builds only at verbosity 4."""
    host = str(scratch / "probe.sock") if ".sock" in usage else "127.0.0.1"
    words = ["--model", str(scratch / _ABSENT_MODEL), "--host", host, "--port", "0"]
    if "--log-verbosity" in usage:
        words += ["--log-verbosity", "4"]
    if "--offline" in usage:  # llama.cpp's config.ini may name a model to download.
        words.append("--offline")
    return words


def _require_llama_server(program: Program, usage: Outcome) -> None:
    if usage.status is None or not all(flag in usage.output for flag in _SERVER_FLAGS):
        raise _failure(program, usage)


def _failure(program: Program, outcome: Outcome) -> EngineError:
    lines = [line.strip()[:200] for line in outcome.output.splitlines() if line.strip()]
    build_one = "Run `stoker engine build` to compile one for this machine."
    if outcome.status in _ILLEGAL_INSTRUCTION:
        return EngineError(f"{program.label} needs instructions that this CPU lacks. {build_one}")
    if fault := next(filter(_LOADER_FAULT.search, outcome.output.splitlines()), None):
        return EngineError(
            f"{program.label} cannot start: {fault.strip()}. Install that library. {build_one}"
        )
    if outcome.status is None:
        evidence = "its --help does not end"
    elif outcome.status:
        evidence = f"--help ended with status {outcome.status}" + "".join(
            f": {line}" for line in lines[-1:]
        )
    else:
        evidence = f"its --help does not list {', '.join(_SERVER_FLAGS)}"
    return EngineError(
        f"{program.label} does not behave as llama-server ({evidence}). "
        "Give the path of a working llama-server, or get one with `stoker engine install`."
    )


def _backends(reported: list[str], devices: Iterable[Device], files: list[Path]) -> tuple[str, ...]:
    """Includes a back end that is there but finds no device, which only its library shows."""
    names = [*reported, *(device.id.rstrip("0123456789") for device in devices)]
    found = {_BACKENDS.get(name.lower(), name) for name in names}
    libraries = (re.match(r"(?:lib)?ggml-([a-z]+)", file.name) for file in files)
    found.update(_BACKENDS[match[1]] for match in libraries if match and match[1] in _BACKENDS)
    # Every build's help lists --rpc. A static build shows the back end only by its worker.
    if any(files[0].resolve().with_name(worker + SUFFIX).is_file() for worker in RPC_WORKERS):
        found.add("RPC")
    return ("CPU", *sorted(found - {"CPU"}))
