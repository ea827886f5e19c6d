"""A model's samples of speed on disk, and the setup under which each was taken."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

from stoker import hardware
from stoker.diagnose.speeds import Sample, slowness, with_sample
from stoker.facts.reports import Note
from stoker.files import load_renewable, save_record
from stoker.hardware.contention import cpus_left_by_others
from stoker.hardware.system_files import read_system_file
from stoker.launch.config import ModelConfig, Setting
from stoker.launch.render import as_option
from stoker.runtime.launch import Launch
from stoker.settings import Settings
from stoker.store.tuning import tuning_folder

_FORMAT = 1
_LOCK_SECONDS = 2
_C = ModelConfig
# By the flags under which samples are stored.
_SETTINGS: dict[str, Setting[Any]] = {
    "--threads": _C.threads,
    "--threads-batch": _C.prefill_threads,
    "--ubatch-size": _C.micro_batch,
    "--flash-attn": _C.flash_attention,
    "--cache-type-k": _C.key_type,
    "--cache-type-v": _C.value_type,
    "--gpu-layers": _C.gpu_layers,
    "--n-cpu-moe": _C.cpu_experts,
    "--split-mode": _C.split_mode,
    "--spec-type": _C.draft_kinds,
    "--rpc": _C.workers,
}


@dataclass(frozen=True)
class _Record:
    samples: tuple[Sample, ...]


class SpeedHistory:
    """Everything here blocks."""

    def __init__(self, settings: Settings, launch: Launch) -> None:
        self._launch = launch
        self._path = tuning_folder(settings.paths, launch.model.identity) / "speeds.json"
        self._is_stored = settings.records_traffic
        self._samples: Sequence[Sample] = ()

    @cached_property
    def setup(self) -> dict[str, str]:
        """What decides the speed, and can change between launches."""
        planned, machine = self._launch.plan, hardware.detect()
        chosen = {flag: planned.config.choice(setting) for flag, setting in _SETTINGS.items()}
        nvidia = (read_system_file("sys/module/nvidia/version") or "").strip()
        cuda = next((gpu.driver_cuda for gpu in machine.gpus if gpu.driver_cuda), None)
        setup = {
            "engine": f"{planned.engine.name} ({planned.engine.identity[:7]})",
            "CPU kernels": "" if planned.engine.kernels.are_stock else planned.engine.kernels.name,
            "processor": f"{machine.cpu.cores} cores of {machine.cpu.name}",
            "kernel": platform.release(),  # It holds the drivers of all GPUs but NVIDIA's.
            "NVIDIA driver": nvidia or (f"CUDA {cuda[0]}.{cuda[1]}" if cuda else ""),
            "memory": "+".join(device.name for device in planned.devices if device.use.weights),
            **{flag: as_option(choice).values[0] for flag, choice in chosen.items() if choice},
        }
        return {name: value for name, value in setup.items() if value}

    def add(self, samples: Sequence[Sample]) -> None:
        import filelock  # Not at the top: it would delay every start.

        # Of a model that was removed while loaded, nothing may return.
        if not (self._is_stored and self._launch.model.weights[0].exists()):
            self._samples = reduce(with_sample, samples, list(self._samples))
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self._path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
            self._samples = reduce(with_sample, samples, self._load())
            save_record(self._path, _Record(tuple(self._samples)), _FORMAT)

    def verdict(self) -> Note | None:
        note = slowness(self._samples, self.setup)
        if note and cpus_left_by_others().is_crowded:
            text = f"Other programs are using the CPU, which may explain this: {note.text}"
            return Note("machine-busy", text)
        return note

    def _load(self) -> list[Sample]:
        record = load_renewable(self._path, _Record, _FORMAT)
        return list(record.samples) if record else []
