"""Applies the rules to stoker's own machine and engines.

What stoker knows without a log goes into a `Run` as values, and findings get stoker's own fixes.
"""

from collections.abc import Sequence
from dataclasses import replace

from stoker.doctor.findings import Evidence, Finding
from stoker.doctor.reading import read_runs
from stoker.doctor.rules import VERSION_MISMATCHES, find
from stoker.doctor.run import Fact, GpuReport, Run
from stoker.engine.info import Engine
from stoker.hardware import nvidia
from stoker.hardware.types import format_version

_ANOTHER_ENGINE = (
    "`stoker engine install` downloads an engine that suits this machine, and "
    "`stoker engine build` compiles one."
)
# The rules' own remedies are for any program that runs llama.cpp.
_FIXES = {
    "driver-too-old": f"Upgrade the NVIDIA driver, or change the engine. {_ANOTHER_ENGINE}",
    "gpu-backend-missing": _ANOTHER_ENGINE,
    "gpu-unsupported": _ANOTHER_ENGINE,
    "cpu-no-simd": (
        "`stoker engine use embedded` chooses the engine that comes with stoker, and "
        "`stoker engine build` compiles one for this machine."
    ),
    "illegal-instruction": _ANOTHER_ENGINE,
    "unknown-architecture": "`stoker engine install` downloads the newest engine.",
    "engine-too-old": (
        "`stoker engine install` downloads the newest engine. If that fails too, the file was made "
        "for a fork of llama.cpp: pull another quantisation, such as Q4_K_M."
    ),
    "cpu-oversubscribed": (
        "Leave out --threads (LLAMA_ARG_THREADS, THREADS, num_thread), and stoker starts one for "
        "each core that it may use."
    ),
    "port-in-use": "Stop that program, or choose another address with --port or STOKER_HOST.",
}
_NVML_FAULTS: dict[nvidia.FaultKind, str] = {
    "version-mismatch": "driver-library-mismatch",
    "lost": "gpu-lost",
    "no-access": "gpu-not-visible",
}


def runs_in(text: str, source: str) -> list[Run]:
    """Returns the runs in a text, or one empty run if it shows none."""
    return read_runs(text.split("\n"), source) or [Run(source)]


def read_run(text: str, source: str) -> Run:
    """Returns the last run in a text."""
    return runs_in(text, source)[-1]


def nvidia_driver_run() -> Run | None:
    """Returns what NVIDIA's driver says of itself and its GPUs, or None without a driver.

    `nvidia-smi` comes first because its report also has the temperature limits and the counters.
    """
    if (report := nvidia.nvidia_smi_report()) is not None:
        return read_run(report, "nvidia-smi -q")
    driver = nvidia.health()
    return _run_from_nvml(driver) if driver else None


def add_simd(run: Run, engine: Engine) -> None:
    quote = Evidence(f"the engine {engine.name}", 0, f"SIMD: {' '.join(engine.simd)}")
    run.simd = Fact(frozenset(engine.simd), quote)


def add_threads(run: Run, threads: int, cpus: int) -> None:
    """Adds the threads, and the CPUs that they really have.

    An engine counts the host's processors, not those that a container or affinity leaves.
    """
    run.cores = Fact(cpus, Evidence("this machine", 0, f"CPUs that stoker may use: {cpus}"))
    if threads > 0:
        run.threads = Fact(threads, Evidence("settings", 0, f"--threads {threads}"))


def find_live(runs: Sequence[Run]) -> list[Finding]:
    return [replace(finding, fix=_FIXES.get(finding.code, finding.fix)) for finding in find(runs)]


def version_mismatch(output: str) -> str | None:
    """Returns the cause and its fix if the output shows an engine too old or new for a file."""
    found = (f for f in find_live(runs_in(output, "")) if f.code in VERSION_MISMATCHES)
    return next((f"{finding.summary} {finding.fix}" for finding in found), None)


def _run_from_nvml(driver: nvidia.DriverHealth) -> Run:
    run = Run("NVML")

    def quote(text: str) -> Evidence:
        return Evidence(run.file, 0, text)

    if driver.version and driver.cuda:
        run.driver = Fact(driver.version, quote(f"driver {driver.version}"))
        run.driver_cuda = Fact(driver.cuda, quote(f"CUDA up to {format_version(driver.cuda)}"))
    for kind, text in driver.faults:
        run.note(_NVML_FAULTS[kind], quote(text))
    for gpu in driver.gpus:
        if gpu.is_unlicensed:
            run.note("vgpu-unlicensed", quote(f"{gpu.name}: unlicensed"))
        slowdowns = [Fact(reason, quote(f"{gpu.name}: {reason}")) for reason in gpu.slowdowns]
        readings = {
            name: Fact(value, quote(f"{gpu.name}: {name.replace('_', ' ')} {value:g}"))
            for name, value in gpu.readings.items()
        }
        run.gpu_reports.append(GpuReport(Fact(gpu.name, quote(gpu.name)), slowdowns, readings))
    return run
