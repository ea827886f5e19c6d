"""Asking an engine to run stoker's CPU kernels, and reading its answer.

An engine with a loader (see `stoker.engine.loader`) installs the library that a variable names,
and prints one line about it. Any other engine ignores the variable.
"""

import re
import signal
from pathlib import Path

from stoker.engine.environment import KERNEL_LIBRARY
from stoker.engine.info import Kernels
from stoker.hardware import cpu
from stoker.kernels.libraries import INSTRUCTION_SETS, best_for, library_of

NO_LOADER = Kernels(
    reason="only the embedded engine and a new one from `stoker engine build` can load stoker's"
)
_REPORT = re.compile(r"^stoker kernels: (?:running (.+)|stock, because (.+))", re.MULTILINE)
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGTRAP")


def on_offer(is_wanted: bool) -> Kernels:
    """Returns the kernels that an engine with a loader is asked to run on this machine."""
    if not is_wanted:
        return Kernels(reason="STOKER_KERNELS is off")
    if not any(each.library.is_file() for each in INSTRUCTION_SETS):
        return Kernels(reason="stoker's are compiled only for x86-64 Linux with glibc")
    if best := best_for(cpu.describe()[1]):
        return Kernels(best.name)
    needed = ", ".join(sorted(INSTRUCTION_SETS[-1].cpu_flags))
    return Kernels(reason=f"stoker's need a CPU with {needed}")


def variables_for(kernels: Kernels) -> dict[str, str]:
    return {} if kernels.are_stock else {KERNEL_LIBRARY: str(library_of(kernels.name))}


def read_report(log: str) -> Kernels | None:
    """Returns the kernels that an engine's log says it runs, or None if it has no loader."""
    if not (report := _REPORT.search(log)):
        return None
    return Kernels(Path(report[1]).stem) if report[1] else Kernels(reason=report[2].rstrip("."))


def is_fault(status: int | None) -> bool:
    """Whether a process ended as it would by a bug in the kernels."""
    return any(status == -each for each in signal.Signals if each.name in _FAULTS)
