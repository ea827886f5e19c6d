"""How much of the processor other programs take."""

import contextlib
import time
from dataclasses import dataclass

from stoker.hardware import usable_cores

_SECONDS = 0.25
_ENOUGH = 0.75


@dataclass(frozen=True)
class Spare:
    cpus: float
    """Idle, or at work for this process and its children."""
    wanted: int

    @property
    def is_crowded(self) -> bool:
        return self.cpus < _ENOUGH * self.wanted


def cpus_left_by_others() -> Spare:
    """Watches for a quarter of a second."""
    import psutil

    own = psutil.Process()
    family = [own, *own.children(recursive=True)]
    allowed = own.cpu_affinity() if hasattr(own, "cpu_affinity") else None

    def left() -> float:
        cpus = enumerate(psutil.cpu_times(percpu=True))
        idle = (t.idle + getattr(t, "iowait", 0) for n, t in cpus if not allowed or n in allowed)
        seconds: float = sum(idle)
        for process in family:
            with contextlib.suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:2])
        return seconds

    before, began = left(), time.monotonic()
    time.sleep(_SECONDS)
    return Spare(max(left() - before, 0) / (time.monotonic() - began), usable_cores())
