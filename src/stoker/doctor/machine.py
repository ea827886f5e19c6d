"""`stoker doctor` without a log: the checks of this machine, and a short trial of a model.

Each check adds to a `Checkup`. What a log could also show goes into its `Run`, for the same rules
that read logs. Anything else becomes a finding directly.
"""

import asyncio
import os
import re
import shutil
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from stoker import hardware
from stoker.bench.trials import TrialSize, run_trial
from stoker.client.endpoint import Endpoint, is_listening, is_this_machine
from stoker.client.http import Client
from stoker.doctor.findings import (
    FATAL,
    GPU_FAILURES,
    Diagnosis,
    Evidence,
    Finding,
    Severity,
    Verdict,
)
from stoker.doctor.live import add_threads, examine, find_live, nvidia_driver_run, read_run
from stoker.doctor.run import Fact, ListedGpu, Run
from stoker.engine.advisor import FASTER_ENGINE, STOCK_KERNELS, assess
from stoker.engine.info import (
    BACKENDS_FOR_VENDOR,
    GPU_BACKENDS,
    RAM,
    Engine,
    can_use,
    has_no_driver,
)
from stoker.engine.log import latest_logs, read_log, read_placement
from stoker.engine.probe import startup_output
from stoker.engine.registry import Engines
from stoker.errors import DoesNotFitError, EngineError, StokerError
from stoker.hardware import Gpu, Hardware, format_version, usable_cpus
from stoker.hardware.cpu import cpu_quota, cpus_left_by_others, read_system_file
from stoker.hardware.nvidia import memory_bandwidths
from stoker.launch.architectures import Hparams
from stoker.launch.config import Choice, ModelConfig, Source
from stoker.launch.gather import plan_as_tuned
from stoker.launch.plan import LaunchPlan
from stoker.launch.sources import resolve
from stoker.models.model import Model
from stoker.scheduler.launcher import CPU_FALLBACK, fell_back
from stoker.settings import Address, Settings
from stoker.units import GIB, MIB, format_bytes

BELOW_BANDWIDTH = "below-bandwidth"
TRIAL_FAILED = "trial-failed"

_CUDA_RUNTIME = re.compile(r"(?:libcudart\.so\.|cudart64_)(\d\d)")

_WATCHED_SECONDS = 0.25
_SWAPPING_BYTES_A_SECOND = 4 * MIB
_SCARCE_MEMORY = 0.1
_FULL_DISK, _LOW_DISK = 200 * MIB, 4 * GIB
# These are network shares, and a Windows or macOS folder seen from WSL or a container.
_SLOW_FILE_SYSTEMS = ("nfs", "cifs", "smb", "9p", "drvfs", "vboxsf", "fuse.sshfs", "fuse.grpcfuse")
_PROBE_SECONDS = 2

_WORK = TrialSize(prompt_tokens=128, reply_tokens=24)
_TRIAL_SECONDS = 300
# Starting kernels and joining threads, which in a small model take longer than reading it.
_SECONDS_PER_LAYER = 1e-4
# Some quantisations are bound by arithmetic, and reach only a third.
_LOW_SHARE = 0.2
_REPORT = "`stoker doctor --report` collects what a bug report needs."

_SEVERITIES = ("fault", "warning", "info")
# What only this check finds, with the causes under which it is folded.
_CAUSES: dict[str, Collection[str]] = {
    CPU_FALLBACK: GPU_FAILURES,
    TRIAL_FAILED: FATAL,
    FASTER_ENGINE: {"cpu-no-simd"},
    STOCK_KERNELS: {"cpu-no-simd"},
    BELOW_BANDWIDTH: {
        *("cpu-no-simd", "cpu-oversubscribed", "gpu-throttled", "vgpu-unlicensed"),
        *("graph-splits", "swapping", "machine-busy"),
    },
}
_SUMMARIES: dict[Verdict, str] = {
    "fault": "This machine has a fault.",
    "warning": "This machine has no fault, but something needs a look.",
    "healthy": "Nothing is wrong with this machine.",
}


@dataclass
class Checkup:
    """What the checks have found so far."""

    run: Run = field(default_factory=lambda: Run("this machine"))
    """The facts that the rules read, as if one log had shown them all."""
    findings: list[Finding] = field(default_factory=list)
    """The findings that no log could show."""
    facts: dict[str, str] = field(default_factory=dict)
    """What was looked at, by label, whether or not it is well."""

    def quote(self, label: str) -> Evidence:
        return Evidence(label, 0, self.facts[label])

    def find(self, label: str, code: str, severity: Severity, summary: str, fix: str) -> None:
        self.findings.append(Finding(code, severity, summary, (self.quote(label),), fix))

    def adopt(self, label: str, code: str, severity: Severity, message: str) -> None:
        """Adds a finding from a note or an error, whose text gives the cause and then the fix."""
        cause, *rest = re.split(r"\. |, so ", message, maxsplit=1)
        fix = "".join(step[:1].upper() + step[1:] for step in rest)
        self.find(label, code, severity, f"{cause.rstrip('.')}.", fix)


@dataclass(frozen=True)
class TrialModel:
    """A model to run briefly, with the config that a server would give it."""

    model: Model
    server: ModelConfig


def diagnose_machine(
    settings: Settings, *, is_serving: bool = False, subject: TrialModel | None = None
) -> Diagnosis:
    """Runs every check. It blocks for about a second, and may run in a thread.

    With `is_serving`, the caller is the server, so its port being taken is no fault.
    """
    checkup, machine = Checkup(), hardware.detect()
    check_processor(checkup, machine)
    check_memory(checkup, machine)
    check_disk(checkup, settings.paths.data)
    check_port(checkup, settings.address, is_serving)
    check_driver(checkup, machine)
    try:
        engines = Engines(settings)
        engine = engines.get(engines.current().name, refresh=True)
        check_engine(checkup, machine, engine)
    except StokerError as error:
        checkup.facts["Engine"] = "does not start"
        checkup.adopt("Engine", "engine-broken", "fault", str(error))
    else:
        if subject:
            check_model(checkup, machine, engine, settings, subject)
    findings = _folded([*find_live([checkup.run]), *checkup.findings])
    verdict: Verdict = "healthy"
    if findings and (worst := findings[0].severity) != "info":
        verdict = worst
    return Diagnosis(verdict, _SUMMARIES[verdict], tuple(findings), checkup.facts)


def check_driver(checkup: Checkup, machine: Hardware) -> None:
    checkup.facts["GPUs"] = "; ".join(map(_describe_gpu, machine.gpus)) or "none, or all hidden"
    if run := nvidia_driver_run():
        checkup.run.driver, checkup.run.driver_cuda = run.driver, run.driver_cuda
        checkup.run.gpu_reports = run.gpu_reports
        checkup.run.messages |= run.messages
        checkup.facts["NVIDIA driver"] = _describe_driver(run)


def check_engine(checkup: Checkup, machine: Hardware, engine: Engine) -> None:
    """Holds the engine's back ends, devices and CUDA version against the machine's GPUs."""
    devices = ", ".join(f"{device.id} ({device.name})" for device in engine.devices)
    checkup.facts["Engine"] = (
        f"{engine.name} ({engine.identity[:7]}); back ends {', '.join(engine.backends)}; "
        f"uses {devices or 'no GPU'}; {' '.join(engine.simd) or 'no SIMD seen'}"
    )
    checkup.facts["CPU kernels"] = str(engine.kernels)
    startup = startup_output(engine)
    unused = [gpu for gpu in machine.gpus if not (gpu.integrated or can_use(engine, gpu))]
    logged = read_run(startup.log, f"the engine {engine.name}")
    checkup.run.simd = logged.simd
    listing = checkup.quote("Engine")
    checkup.run.gpus = [ListedGpu(device.name, listing, device.id) for device in engine.devices]
    if unused or engine.devices:  # Where there is no GPU, failing to find one is right.
        checkup.run.messages |= logged.messages
        checkup.run.backends = Fact(GPU_BACKENDS.intersection(engine.backends) | {"CPU"}, listing)
    folder = Path(engine.command[0]).parent
    if runtime := _cuda_runtime([*startup.libraries, *folder.glob("*cudart*")]):
        checkup.facts["Engine's CUDA"] = f"{runtime.value[0]} ({runtime.evidence.text})"
        if any(gpu.vendor == "nvidia" for gpu in unused):
            checkup.run.build_cuda = runtime
    for gpu in unused:
        has_backend = not set(BACKENDS_FOR_VENDOR[gpu.vendor]).isdisjoint(engine.backends)
        code = "gpu-not-visible" if has_backend or has_no_driver(gpu) else "gpu-backend-missing"
        checkup.run.note(code, checkup.quote("GPUs"))
        checkup.run.note(code, listing)
    if not unused:
        for note in assess(machine, engine):
            checkup.adopt("Engine", note.code, "info", note.text)


def check_processor(checkup: Checkup, machine: Hardware) -> None:
    cpu, quota = machine.cpu, cpu_quota(read_system_file)
    checkup.facts["Processor"] = f"{cpu.name}; {' '.join(sorted(cpu.simd)) or 'no SIMD'}"
    asked = os.environ.get("LLAMA_ARG_THREADS", "").strip()
    threads = int(asked) if asked.isdecimal() else 0
    limit = f", under a quota of {quota}" if quota else ""
    origin = "by LLAMA_ARG_THREADS" if threads else "one for each usable core"
    checkup.facts["Threads"] = f"{threads or cpu.cores}, {origin}; {usable_cpus()} CPUs{limit}"
    add_threads(checkup.run, threads)
    spare = cpus_left_by_others()
    checkup.facts["Load"] = f"other programs leave {spare.cpus:.1f} CPUs free"
    if spare.is_crowded:
        summary = "Other programs are using the CPU, and a model's threads wait for each other."
        checkup.find("Load", "machine-busy", "info", summary, "Run models when they have ended.")


def check_memory(checkup: Checkup, machine: Hardware) -> None:
    free, total = machine.ram_free_bytes, machine.ram_total_bytes
    checkup.facts["Memory"] = f"{format_bytes(free)} free of {format_bytes(total)}"
    before = psutil.swap_memory()
    if not before.total:
        checkup.facts["Swap"] = "none"
        return
    time.sleep(_WATCHED_SECONDS)
    swap = psutil.swap_memory()
    moved = (swap.sin + swap.sout - before.sin - before.sout) / _WATCHED_SECONDS
    checkup.facts["Swap"] = (
        f"{format_bytes(swap.used)} used of {format_bytes(swap.total)}; "
        f"{format_bytes(moved)} a second moved"
    )
    # Idle programs are swapped out on a healthy machine, and macOS counts any paging as swap.
    if free < _SCARCE_MEMORY * total and (moved > _SWAPPING_BYTES_A_SECOND or swap.used > free):
        summary = "Memory is short and the system swaps, so a model would be read from disk."
        fix = "Close other programs, or use a smaller model or context."
        checkup.find("Swap", "swapping", "warning", summary, fix)


def check_disk(checkup: Checkup, models: Path) -> None:
    folder = next(filter(os.path.exists, (models, *models.parents))).resolve()
    free, kind = shutil.disk_usage(folder).free, _file_system(folder)
    aside = f" ({kind})" if kind else ""
    checkup.facts["Disk"] = f"{format_bytes(free)} free for {models}{aside}"
    move = "set STOKER_HOME to a folder on another disk."
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        summary = f"stoker cannot write in {folder}, so it cannot store a model."
        checkup.find("Disk", "disk-unwritable", "warning", summary, f"Correct that, or {move}")
    elif free < _LOW_DISK:
        summary = "The disk has little room for models and for saved conversations."
        fix = f"Free some with `stoker rm` or `stoker cache clear`, or {move}"
        checkup.find("Disk", "disk-full", "fault" if free < _FULL_DISK else "warning", summary, fix)
    if kind.startswith(_SLOW_FILE_SYSTEMS):
        summary = "Models are on a shared or remote file system, from which they load slowly."
        checkup.find("Disk", "slow-load", "warning", summary, f"If loads take long, {move}")


def check_port(checkup: Checkup, address: Address, is_serving: bool) -> None:
    where = address.host if address.is_socket else f"{address.host}:{address.port}"
    if is_serving:
        checkup.facts["Port"] = "this server listens on it"
    elif address.is_socket or not is_this_machine(address):
        checkup.facts["Port"] = f"{where} is no port of this machine"
    elif not is_listening(address):
        checkup.facts["Port"] = f"{where} is free"
    elif asyncio.run(_is_stoker(address)):
        checkup.facts["Port"] = f"stoker listens on {where}"
    else:
        checkup.facts["Port"] = f"{_listener(address.port)} listens on {where}"
        checkup.run.note("port-in-use", checkup.quote("Port"), address=where)


def check_model(
    checkup: Checkup, machine: Hardware, engine: Engine, settings: Settings, subject: TrialModel
) -> None:
    """Runs the model briefly, and holds its decode speed against the memory's bandwidth."""
    checkup.facts["Model"] = subject.model.name
    # Drafts would measure how much the text repeats.
    undrafted = Choice(ModelConfig.speculation, "off", Source.VARIABLE)
    plain = replace(subject.server, choices=(undrafted, *subject.server.choices))
    try:
        launch = plan_as_tuned(subject.model, resolve(plain, subject.model), engine, settings)
    except DoesNotFitError as error:
        checkup.adopt("Model", "out-of-ram", "fault", str(error))
        return
    checkup.facts["CPU kernels"] = str(launch.engine.kernels)
    for note in launch.notes:
        if note.severity == "warning":
            checkup.adopt("Model", note.code, "warning", note.text)
    logs = settings.paths.logs / "doctor"
    try:
        rates = asyncio.run(run_trial(launch, _WORK, logs, seconds=_TRIAL_SECONDS)).rates
    except EngineError as error:
        checkup.facts["Trial"] = str(error)
        checkup.find("Trial", TRIAL_FAILED, "fault", "The model did not run.", _REPORT)
        rates = {}
    weights = _read_log(checkup, launch, latest_logs(logs / "trials")[0])
    if rates:
        checkup.facts["Reading"] = f"{rates['prefill']:.0f} tokens a second"
    if "decode" in rates:
        bandwidth = _bandwidth(machine, launch.engine, weights)
        _judge_decode_speed(checkup, launch, rates["decode"], bandwidth)


def _cuda_runtime(libraries: Iterable[Path]) -> Fact[tuple[int, int]] | None:
    """Returns the engine's major CUDA version. A driver runs every minor version of its own."""
    for library in libraries:
        if found := _CUDA_RUNTIME.match(library.name):
            return Fact((int(found[1]), 0), Evidence("the engine's libraries", 0, library.name))
    return None


def _describe_gpu(gpu: Gpu) -> str:
    if has_no_driver(gpu):
        return f"{gpu.name}, whose driver does not answer"
    if not gpu.total_bytes:
        return gpu.name
    return f"{gpu.name}, {format_bytes(gpu.free_bytes)} free of {format_bytes(gpu.total_bytes)}"


def _describe_driver(run: Run) -> str:
    if run.driver is None:
        return f"gives {run.file} no answer"
    cuda = f", for CUDA up to {format_version(run.driver_cuda.value)}" if run.driver_cuda else ""
    return f"{run.driver.value}{cuda}; {run.file} was asked for licences, heat and power"


def _file_system(folder: Path) -> str:
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""


async def _is_stoker(address: Address) -> bool:
    async with Client(Endpoint(address.url, None)) as client:
        health = await client.health(_PROBE_SECONDS)
    return bool(health and health.is_stoker)


def _listener(port: int) -> str:
    """Names the process on a port. The system reveals only this user's own."""
    try:
        for each in psutil.net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN and each.laddr[1:] == (port,) and each.pid:
                return f"{psutil.Process(each.pid).name()} (process {each.pid})"
    except psutil.Error:
        pass
    return "another program"


def _read_log(checkup: Checkup, launch: LaunchPlan, path: Path) -> Mapping[str, int]:
    """Adds the findings of the trial's log, and returns the bytes of weights on each device."""
    text = read_log(path)
    placement = read_placement(text)
    weights = placement.weights or {d.name: d.use.weights for d in launch.devices if d.use.weights}
    places = (f"{format_bytes(size)} in {name}" for name, size in weights.items())
    checkup.facts["Weights"] = ", ".join(places)
    checkup.findings += examine(launch, text, str(path))
    if fell_back(launch, placement):
        summary = "The model was meant for the GPU, but the engine put it on the CPU."
        checkup.find("Weights", CPU_FALLBACK, "fault", summary, f"Its log is {path}")
    return weights


def _bandwidth(machine: Hardware, engine: Engine, weights: Mapping[str, int]) -> float:
    """Returns bytes a second over all the weights. A GPU of unknown speed counts as RAM."""
    from stoker.bench.bandwidth import read_speed  # A server that checks itself needs no numpy.

    known = memory_bandwidths()
    speeds = {device.id: known.get(device.name) for device in engine.devices}
    ram = 0 if RAM not in weights and all(map(speeds.get, weights)) else read_speed(machine)
    seconds = sum(size / (speeds.get(name) or ram) for name, size in weights.items())
    return sum(weights.values()) / seconds


def _judge_decode_speed(
    checkup: Checkup, launch: LaunchPlan, rate: float, bandwidth: float
) -> None:
    from stoker.bench.bandwidth import bytes_per_token

    facts = launch.facts
    size, layers = bytes_per_token(facts), Hparams(facts.architecture, facts.hparams).trunk
    limit = bandwidth / size
    checkup.facts["Writing"] = (
        f"{rate:.1f} tokens a second, {rate / limit:.0%} of the {limit:.0f} that memory allows "
        f"({format_bytes(size)} for each token, at {format_bytes(bandwidth)} a second)"
    )
    if rate * (1 / limit + layers * _SECONDS_PER_LAYER) < _LOW_SHARE:
        summary = f"The model writes {limit / rate:.0f} times slower than memory allows."
        fix = f"`stoker tune` tries other settings and engines. {_REPORT}"
        checkup.find("Writing", BELOW_BANDWIDTH, "warning", summary, fix)


def _folded(found: Sequence[Finding]) -> list[Finding]:
    """Keeps each code once, the gravest first, and folds symptoms under their causes."""
    by_code: dict[str, Finding] = {}
    for finding in sorted(found, key=lambda finding: _SEVERITIES.index(finding.severity)):
        by_code.setdefault(finding.code, finding)
    for code, causes in _CAUSES.items():
        cause = next((by_code[other] for other in by_code if other in causes), None)
        if cause and code in by_code:
            others = (symptom for symptom in cause.symptoms if symptom.code != code)
            by_code[cause.code] = replace(cause, symptoms=(*others, by_code.pop(code)))
    return list(by_code.values())
