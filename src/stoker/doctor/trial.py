"""A short real run of one model, against what the speed of memory allows."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from stoker.bench.trials import Work, run_trial
from stoker.doctor.checks import Checks
from stoker.doctor.watch import examine
from stoker.engine.info import RAM, Engine
from stoker.engine.log import latest_logs, read_log, read_placement
from stoker.errors import DoesNotFitError, EngineError
from stoker.hardware.nvidia_health import memory_bandwidths
from stoker.hardware.types import Hardware
from stoker.launch.config import Choice, ModelConfig, Source
from stoker.launch.memory.layers import Hparams
from stoker.launch.plan import LaunchPlan
from stoker.launch.profiles import plan_as_tuned
from stoker.launch.sources import resolve
from stoker.models.model import Model
from stoker.scheduler.launcher import CPU_FALLBACK, fell_back
from stoker.settings import Settings
from stoker.units import format_bytes

BELOW_BANDWIDTH = "below-bandwidth"
TRIAL_FAILED = "trial-failed"
_WORK = Work(prompt_tokens=128, reply_tokens=24)
_SECONDS = 300
# Starting kernels and joining threads, which in a small model take longer than reading it.
_SECONDS_PER_LAYER = 1e-4
# Some quantisations are bound by arithmetic, and reach only a third.
_LOW_SHARE = 0.2
_REPORT = "`stoker doctor --report` collects what a bug report needs."


@dataclass(frozen=True)
class TrialModel:
    model: Model
    server: ModelConfig


def check_model(
    checks: Checks, machine: Hardware, engine: Engine, settings: Settings, subject: TrialModel
) -> None:
    checks.facts["Model"] = subject.model.name
    # Drafts would measure how much the text repeats.
    undrafted = Choice(ModelConfig.speculation, "off", Source.VARIABLE)
    plain = replace(subject.server, choices=(undrafted, *subject.server.choices))
    try:
        launch = plan_as_tuned(subject.model, resolve(plain, subject.model), engine, settings)
    except DoesNotFitError as error:
        checks.adopt("Model", "out-of-ram", "fault", str(error))
        return
    checks.facts["CPU kernels"] = str(launch.engine.kernels)
    for note in launch.notes:
        if note.severity == "warning":
            checks.adopt("Model", note.code, "warning", note.text)
    logs = settings.paths.logs / "doctor"
    try:
        rates = asyncio.run(run_trial(launch, _WORK, logs, seconds=_SECONDS)).rates
    except EngineError as error:
        checks.facts["Trial"] = str(error)
        checks.find("Trial", TRIAL_FAILED, "fault", "The model did not run.", _REPORT)
        rates = {}
    weights = _read_log(checks, launch, latest_logs(logs / "trials")[0])
    if rates:
        checks.facts["Reading"] = f"{rates['prefill']:.0f} tokens a second"
    if "decode" in rates:
        _judge(checks, launch, rates["decode"], _bandwidth(machine, launch.engine, weights))


def _read_log(checks: Checks, launch: LaunchPlan, path: Path) -> Mapping[str, int]:
    """Gives the bytes of weights on each device."""
    text = read_log(path)
    placement = read_placement(text)
    weights = placement.weights or {d.name: d.use.weights for d in launch.devices if d.use.weights}
    places = (f"{format_bytes(size)} in {name}" for name, size in weights.items())
    checks.facts["Weights"] = ", ".join(places)
    checks.findings += examine(launch, text, str(path))
    if fell_back(launch, placement):
        summary = "The model was meant for the GPU, but the engine put it on the CPU."
        checks.find("Weights", CPU_FALLBACK, "fault", summary, f"Its log is {path}")
    return weights


def _bandwidth(machine: Hardware, engine: Engine, weights: Mapping[str, int]) -> float:
    """Bytes a second over all the weights. A GPU of unknown speed is held to that of RAM."""
    from stoker.bench.bandwidth import read_speed  # A server that checks itself needs no numpy.

    known = memory_bandwidths()
    speeds = {device.id: known.get(device.name) for device in engine.devices}
    ram = 0 if RAM not in weights and all(map(speeds.get, weights)) else read_speed(machine)
    seconds = sum(size / (speeds.get(name) or ram) for name, size in weights.items())
    return sum(weights.values()) / seconds


def _judge(checks: Checks, launch: LaunchPlan, rate: float, bandwidth: float) -> None:
    from stoker.bench.bandwidth import bytes_per_token

    facts = launch.facts
    size, layers = bytes_per_token(facts), Hparams(facts.architecture, facts.hparams).trunk
    limit = bandwidth / size
    checks.facts["Writing"] = (
        f"{rate:.1f} tokens a second, {rate / limit:.0%} of the {limit:.0f} that memory allows "
        f"({format_bytes(size)} for each token, at {format_bytes(bandwidth)} a second)"
    )
    if rate * (1 / limit + layers * _SECONDS_PER_LAYER) < _LOW_SHARE:
        summary = f"The model writes {limit / rate:.0f} times slower than memory allows."
        fix = f"`stoker tune` tries other settings and engines. {_REPORT}"
        checks.find("Writing", BELOW_BANDWIDTH, "warning", summary, fix)
