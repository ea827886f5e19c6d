"""Gets an engine for the GPU without being asked, on a machine where nobody has chosen one."""

import contextlib
import time
from dataclasses import dataclass

from stoker import __version__, hardware
from stoker.engine.advisor import advice, assess
from stoker.engine.backends import best_gpu, can_use, has_no_driver
from stoker.engine.info import Engine
from stoker.engine.registry import EMBEDDED, Engines
from stoker.errors import StokerError
from stoker.files import load_renewable, save_record
from stoker.hardware import Gpu, Hardware
from stoker.notes import Note, OnProgress, Progress
from stoker.settings import Settings

_FORMAT = 1
_RETRY_SECONDS = 86_400


@dataclass(frozen=True)
class _Failure:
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
    last = load_renewable(path, _Failure, _FORMAT)
    if last and last.setup == setup and (last.retry_at is None or time.time() < last.retry_at):
        raise StokerError(f"At an earlier start: {last.reason}")
    on_progress(Progress(f"Getting an engine for the {gpu.name}, once"))
    try:
        return install_engine(settings, machine, on_progress)
    except (StokerError, OSError) as error:
        retry_at = None if isinstance(error, UnsuitableError) else time.time() + _RETRY_SECONDS
        save_record(path, _Failure(setup, str(error), retry_at), _FORMAT)
        raise
