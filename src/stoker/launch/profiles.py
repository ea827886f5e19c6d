"""What `stoker tune` found for a model, by engine and hardware."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from stoker import hardware
from stoker.engine.info import Engine
from stoker.engine.registry import Engines
from stoker.errors import StokerError
from stoker.files import load_record, save_record
from stoker.launch.config import Choice, Source
from stoker.launch.flags import NO_FLAGS, Option
from stoker.launch.sources import from_flags
from stoker.models.in_place import tuning_folder
from stoker.models.model import Model
from stoker.settings import Settings

_FORMAT = 1
_PATTERN = "profile-*.json"


@dataclass(frozen=True)
class TunedValue:
    flag: str
    values: tuple[str, ...]
    gain: float


@dataclass(frozen=True)
class BetterEngine:
    name: str
    identity: str
    gain: float


@dataclass(frozen=True)
class Profile:
    values: tuple[TunedValue, ...] = ()
    better_engine: BetterEngine | None = None
    """That engine has a profile of its own."""

    @property
    def choices(self) -> tuple[Choice[Any], ...]:
        options = (Option(v.flag, v.values, f"measured {v.gain:.2f}x as fast") for v in self.values)
        return from_flags(options, Source.TUNED, NO_FLAGS).choices


class Profiles:
    """One model's profiles for this hardware. Those for other hardware lie beside them."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._settings = settings
        self._folder = tuning_folder(settings.paths, model.identity)

    def exist(self) -> bool:
        return any(self._folder.glob(_PATTERN))

    def load(self, engine: Engine) -> Profile:
        return load_record(self._path(engine), Profile, _FORMAT) or Profile()

    def save(self, engine: Engine, profile: Profile) -> None:
        save_record(self._path(engine), profile, _FORMAT)

    def clear(self) -> int:
        """Deletes the profiles, and returns how many there were."""
        paths = list(self._folder.glob(_PATTERN))
        for path in paths:
            path.unlink(missing_ok=True)
        return len(paths)

    def better_engine(self, profile: Profile) -> Engine | None:
        """Returns it only if the user names no engine, and it is still what was measured."""
        better = profile.better_engine
        if better is None or self._settings.engine:
            return None
        try:
            engine = Engines(self._settings).get(better.name)
        except StokerError:
            return None
        return engine if engine.identity == better.identity else None

    @cached_property
    def _hardware(self) -> str:
        """The key leaves RAM out, since every launch checks that the tuned values fit."""
        found = hardware.detect()
        gpus = [(gpu.name, 0 if gpu.integrated else gpu.total_bytes) for gpu in found.gpus]
        return ascii((found.cpu.name, found.cpu.cores, sorted(found.cpu.simd), gpus))

    def _path(self, engine: Engine) -> Path:
        kernels = "" if engine.kernels.are_stock else f" {engine.kernels.name}"
        key = hashlib.sha256(f"{engine.identity} {self._hardware}{kernels}".encode()).hexdigest()
        return self._folder / _PATTERN.replace("*", key[:24])
