"""Matches the engine to the machine: gets one for the GPU on the first run, or else advises."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stoker import __version__, hardware
from stoker.engine.info import BACKENDS_FOR_VENDOR, Engine, best_gpu, can_use, has_no_driver
from stoker.engine.kernels import NO_LOADER
from stoker.engine.registry import EMBEDDED, Engines
from stoker.errors import StokerError
from stoker.files import load_renewable, save_record
from stoker.hardware import Gpu, Hardware
from stoker.hardware.gpus import HIDING_VARIABLES
from stoker.notes import Note, OnProgress, Progress
from stoker.settings import Settings

FASTER_ENGINE = "faster-engine"
GPU_UNUSED = "gpu-unused"
STOCK_KERNELS = "stock-kernels"
# Extensions that llama.cpp's matrix kernels gain from, and one that makes up for each if any.
_WORTHWHILE_SIMD = {
    "AVX": None,
    "AVX2": None,
    "AVX_VNNI": "AVX512",
    "AVX512": None,
    "AVX512_VNNI": None,
    "AMX_INT8": None,
    "DOTPROD": None,
    "MATMUL_INT8": None,
}
_FORMAT = 1
_RETRY_SECONDS = 86_400


@dataclass(frozen=True)
class _FailedInstall:
    """A failed installation, kept so that the next start neither waits nor downloads again."""

    setup: str
    """It holds only while stoker, the GPU and its driver are the same."""
    reason: str
    retry_at: float | None
    """None if what is published cannot work here, as opposed to a network or a disk failing."""


def engine_for_machine(
    settings: Settings, on_progress: OnProgress, cpu_flag: str | None = None
) -> tuple[Engine, list[Note]]:
    """Returns the engine to run on, and the notes to show about it.

    For an unused GPU it takes an installed Ollama's engine, or else downloads one, and stores the
    choice. `cpu_flag` is a flag or variable by which the user has asked for the CPU.
    """
    engines, machine = Engines(settings), hardware.detect()
    current, gpu = engines.current(), best_gpu(machine)
    if gpu is None or can_use(current, gpu):
        return current, advice(settings, current)
    if cause := cpu_flag or (settings.is_cpu_only and "OLLAMA_LLM_LIBRARY or STOKER_LLM_LIBRARY"):
        return current, [Note("cpu-asked", f"Models run on the CPU, as {cause} asks.")]
    if current.name != EMBEDDED or engines.has_users_choice() or has_no_driver(gpu):
        return current, advice(settings, current)
    try:
        found = _ollamas(engines, gpu) or _install(settings, machine, gpu, on_progress).name
        current = engines.use(found, is_automatic=True)
    except (StokerError, OSError) as error:
        text = f"stoker could not get an engine for the {gpu.name}. {error}"
        outcome = Note("no-gpu-engine", text, "warning")
    else:
        text = f"Using the engine {current.name} ({', '.join(current.backends)}) for the {gpu.name}"
        outcome = Note("gpu-engine", f"{text}. `stoker engine rollback` undoes that.")
    return current, [outcome, *(n for n in assess(machine, current) if n.severity == "warning")]


def advice(settings: Settings, engine: Engine) -> list[Note]:
    """Returns the notes to show now: every warning, and other notes only once for an engine."""
    said = settings.paths.data / "engine-advice"
    return [
        note
        for note in assess(hardware.detect(), engine)
        if note.severity == "warning" or _first_time(said / f"{note.code}-{engine.identity[:16]}")
    ]


def assess(machine: Hardware, engine: Engine, others: Sequence[Engine] = ()) -> list[Note]:
    """Returns what the engine leaves unused. `others` are here already, and need only be chosen."""
    unused = [gpu for gpu in machine.gpus if not can_use(engine, gpu)]
    if discrete := list({gpu.vendor: gpu for gpu in unused if not gpu.integrated}.values()):
        notes = [Note(GPU_UNUSED, _why_unused(engine, gpu), "warning") for gpu in discrete]
        if better := next((o for o in others if any(can_use(o, gpu) for gpu in discrete)), None):
            text = f"An engine for the GPU is here already: `stoker engine use {better.name}`."
            notes.append(Note(FASTER_ENGINE, text))
        elif any(_needs_another_engine(engine, gpu) for gpu in discrete):
            notes.append(Note(FASTER_ENGINE, "An engine for the GPU would be much faster."))
        return notes
    if engine.devices:
        return []
    notes = []
    # stoker's kernels gain more than wider SIMD does, and an installed engine would lose them.
    if engine.kernels == NO_LOADER:
        notes.append(Note(STOCK_KERNELS, _way_to_kernels(engine, others)))
    elif engine.kernels.are_stock and (lacking := _lacking_simd(machine, engine)):
        text = f"This CPU has {', '.join(lacking)}, which the engine {engine.name} does not use"
        way = _way_to_more_simd(machine, len(lacking), others)
        notes.append(Note(FASTER_ENGINE, f"{text}, so {way}"))
    if unused:
        text = (
            f"The engine {engine.name} does not use the integrated {unused[0].name}. To see if it "
            "beats the CPU, run `stoker engine install --backend vulkan`, then `stoker bench`."
        )
        notes.append(Note("integrated-gpu-unused", text))
    return notes


def _ollamas(engines: Engines, gpu: Gpu) -> str | None:
    """Returns the path of Ollama's engine if that finds the GPU."""
    with contextlib.suppress(StokerError):
        if (engine := engines.ollamas()) and can_use(engine, gpu):
            return engine.command[0]
    return None


def _install(settings: Settings, machine: Hardware, gpu: Gpu, on_progress: OnProgress) -> Engine:
    from stoker.engine.install import UnsuitableError, install_engine

    if settings.hub_offline:
        raise StokerError("HF_HUB_OFFLINE is set, so none is downloaded.")
    path = settings.paths.cache / "engine-downloads" / "failure.json"
    setup = f"{__version__} {gpu.name} {gpu.driver_cuda} {machine.glibc} {settings.releases_url}"
    last = load_renewable(path, _FailedInstall, _FORMAT)
    if last and last.setup == setup and (last.retry_at is None or time.time() < last.retry_at):
        raise StokerError(f"At an earlier start: {last.reason}")
    on_progress(Progress(f"Getting an engine for the {gpu.name}, once"))
    try:
        return install_engine(settings, machine, on_progress)
    except (StokerError, OSError) as error:
        retry_at = None if isinstance(error, UnsuitableError) else time.time() + _RETRY_SECONDS
        save_record(path, _FailedInstall(setup, str(error), retry_at), _FORMAT)
        raise


def _way_to_kernels(engine: Engine, others: Sequence[Engine]) -> str:
    built = (o.name for o in others if o.kind == "built" and not o.kernels.are_stock)
    return (
        f"The engine {engine.name} cannot load stoker's CPU kernels, which are faster, most of all "
        f"in long conversations. `stoker engine use {next(built, EMBEDDED)}` chooses an engine "
        "that runs them, and `stoker engine build` compiles a new one that does."
    )


def _way_to_more_simd(machine: Hardware, lacking: int, others: Sequence[Engine]) -> str:
    gaps = {other.name: len(_lacking_simd(machine, other)) for other in others if other.simd}
    if gaps and gaps[best := min(gaps, key=gaps.__getitem__)] < lacking:
        return f"{best} should be faster: `stoker engine use {best}` compares them and switches."
    return (
        "a faster one is to be had: `stoker engine install` downloads it, and "
        "`stoker engine build` compiles it."
    )


def _lacking_simd(machine: Hardware, engine: Engine) -> list[str]:
    # What a native build lacks, the compiler lacks. No SIMD at all means that the probe saw none.
    if engine.kind == "built" or not engine.simd:
        return []
    return [
        name
        for name, substitute in _WORTHWHILE_SIMD.items()
        if name in machine.cpu.simd and name not in engine.simd and substitute not in engine.simd
    ]


def _suitable_backends(engine: Engine, gpu: Gpu) -> list[str]:
    return [name for name in BACKENDS_FOR_VENDOR[gpu.vendor] if name in engine.backends]


def _needs_another_engine(engine: Engine, gpu: Gpu) -> bool:
    return not has_no_driver(gpu) and not _suitable_backends(engine, gpu)


def _why_unused(engine: Engine, gpu: Gpu) -> str:
    if has_no_driver(gpu):
        cause = (
            "its driver does not answer. Make `nvidia-smi` work: install the driver, restart "
            "after a driver upgrade, or start the container with `--gpus all`."
        )
    elif backends := _suitable_backends(engine, gpu):
        cause = (
            f"the {' or '.join(backends)} back end of the engine {engine.name} does not find it. "
            "Check the driver, the back end's libraries and your access to the device, or run "
            "`stoker engine install` for an engine that matches the driver."
        )
    else:
        wanted = " or ".join(BACKENDS_FOR_VENDOR[gpu.vendor])
        cause = f"the engine {engine.name} has no {wanted} back end. Run `stoker engine install`."
    effect = "" if engine.devices else " Models run on the CPU, many times slower."
    variables = HIDING_VARIABLES.get(gpu.vendor)
    silence = f" If that is what you want, set {variables[0]}=-1." if variables else ""
    return f"THE GPU IS NOT USED ({gpu.name}): {cause}{effect}{silence}"


def _first_time(marker: Path) -> bool:
    try:
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
