"""The checks of the engine, and of the GPUs and their driver against it."""

import re
from collections.abc import Iterable
from pathlib import Path

from stoker.diagnose.live import read_run
from stoker.diagnose.run import Gpu as Listed
from stoker.diagnose.run import Run, Seen
from stoker.doctor.checks import Checks
from stoker.engine.advising import assess
from stoker.engine.backends import BACKENDS_FOR_VENDOR, GPU_BACKENDS, can_use, has_no_driver
from stoker.engine.probe import opening_of
from stoker.facts.engine import Engine
from stoker.facts.findings import Evidence
from stoker.facts.hardware import Gpu, Hardware
from stoker.facts.units import format_bytes
from stoker.hardware.nvidia_health import driver_report

_CUDA_RUNTIME = re.compile(r"(?:libcudart\.so\.|cudart64_)(\d\d)")


def check_driver(checks: Checks, machine: Hardware) -> None:
    checks.facts["GPUs"] = "; ".join(map(_describe, machine.gpus)) or "none, or all hidden"
    if report := driver_report():
        source, text = report
        run = read_run(text, source)
        _take(checks.run, run, ("driver", "driver_cuda", "cards"))
        checks.facts["NVIDIA driver"] = _driver(run, source)


def check_engine(checks: Checks, machine: Hardware, engine: Engine) -> None:
    devices = ", ".join(f"{device.id} ({device.name})" for device in engine.devices)
    checks.facts["Engine"] = (
        f"{engine.name} ({engine.identity[:7]}); back ends {', '.join(engine.backends)}; "
        f"uses {devices or 'no GPU'}; {' '.join(engine.simd) or 'no SIMD seen'}"
    )
    checks.facts["CPU kernels"] = str(engine.kernels)
    opening = opening_of(engine)
    unused = [gpu for gpu in machine.gpus if not (gpu.integrated or can_use(engine, gpu))]
    said = read_run(opening.log, f"the engine {engine.name}")
    if not (unused or engine.devices):  # Where there is no GPU, failing to find one is right.
        said = Run(said.file, simd=said.simd)
    _take(checks.run, said, ("simd",))
    listing = checks.quote("Engine")
    checks.run.gpus = [Listed(device.name, listing, device.id) for device in engine.devices]
    if unused or engine.devices:
        checks.run.backends = Seen(GPU_BACKENDS.intersection(engine.backends) | {"CPU"}, listing)
    folder = Path(engine.command[0]).parent
    if runtime := _cuda_runtime([*opening.libraries, *folder.glob("*cudart*")]):
        checks.facts["Engine's CUDA"] = f"{runtime.value[0]} ({runtime.evidence.text})"
        if any(gpu.vendor == "nvidia" for gpu in unused):
            checks.run.build_cuda = runtime
    for gpu in unused:
        has_backend = not set(BACKENDS_FOR_VENDOR[gpu.vendor]).isdisjoint(engine.backends)
        code = "gpu-not-visible" if has_backend or has_no_driver(gpu) else "gpu-backend-missing"
        checks.run.note(code, checks.quote("GPUs"))
        checks.run.note(code, listing)
    if not unused:
        for note in assess(machine, engine):
            checks.adopt("Engine", note.code, "info", note.text)


def _take(into: Run, run: Run, facts: Iterable[str]) -> None:
    for name in facts:
        setattr(into, name, getattr(run, name))
    into.messages |= run.messages


def _cuda_runtime(libraries: Iterable[Path]) -> Seen[tuple[int, int]] | None:
    """A driver runs every minor version of its own major one."""
    for library in libraries:
        if found := _CUDA_RUNTIME.match(library.name):
            return Seen((int(found[1]), 0), Evidence("the engine's libraries", 0, library.name))
    return None


def _describe(gpu: Gpu) -> str:
    if has_no_driver(gpu):
        return f"{gpu.name}, whose driver does not answer"
    if not gpu.total_bytes:
        return gpu.name
    return f"{gpu.name}, {format_bytes(gpu.free_bytes)} free of {format_bytes(gpu.total_bytes)}"


def _driver(run: Run, source: str) -> str:
    if run.driver is None:
        return f"gives {source} no answer"
    cuda = ", for CUDA up to {}.{}".format(*run.driver_cuda.value) if run.driver_cuda else ""
    return f"{run.driver.value}{cuda}; {source} was asked for licences, heat and power"
