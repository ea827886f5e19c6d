"""Facts that stoker knows without a log, in the form that the rules read, and its own remedies."""

from collections.abc import Sequence
from dataclasses import replace

from stoker.doctor.findings import Evidence, Finding
from stoker.doctor.reading import read_runs
from stoker.doctor.rules import VERSION_MISMATCHES, find
from stoker.doctor.run import Run, Seen
from stoker.engine.info import Engine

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


def runs_in(text: str, source: str) -> list[Run]:
    """One empty run if the text says nothing."""
    return read_runs(text.split("\n"), source) or [Run(source)]


def read_run(text: str, source: str) -> Run:
    """The last in the text."""
    return runs_in(text, source)[-1]


def add_simd(run: Run, engine: Engine) -> None:
    quote = Evidence(f"the engine {engine.name}", 0, f"SIMD: {' '.join(engine.simd)}")
    run.simd = Seen(frozenset(engine.simd), quote)


def add_threads(run: Run, threads: int, cpus: int) -> None:
    """An engine counts the host's processors, not those that a container or affinity leaves."""
    run.cores = Seen(cpus, Evidence("this machine", 0, f"CPUs that stoker may use: {cpus}"))
    if threads > 0:
        run.threads = Seen(threads, Evidence("settings", 0, f"--threads {threads}"))


def find_live(runs: Sequence[Run]) -> list[Finding]:
    return [replace(finding, fix=_FIXES.get(finding.code, finding.fix)) for finding in find(runs)]


def version_mismatch(output: str) -> str | None:
    """The cause and its fix, if an engine's output shows that it is older or newer than a file."""
    found = (f for f in find_live(runs_in(output, "")) if f.code in VERSION_MISMATCHES)
    return next((f"{finding.summary} {finding.fix}" for finding in found), None)
