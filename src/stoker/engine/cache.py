"""Probing an engine once, and again only when its files or its view of the GPUs may differ."""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from stoker import __version__
from stoker.engine.backends import GPU_BACKENDS
from stoker.engine.kernels import variables_for
from stoker.engine.probe import Findings, probe
from stoker.engine.programs import Program, identity
from stoker.errors import StokerError
from stoker.facts.engine import Kernels
from stoker.files import load_record, save_record
from stoker.hardware.system_files import read_system_file

_FORMAT = 1
_DEVICE_VARIABLES = ("CUDA_", "HIP_", "ROCR_", "HSA_", "GGML_", "VK_", "ONEAPI_", "LD_", "DYLD_")
# These change when a driver or a library is installed or loaded.
_DRIVER_FILES = (
    *("/etc/ld.so.cache", "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/kfd", "/dev/dri"),
    *("/usr/share/vulkan/icd.d", "/etc/vulkan/icd.d"),
    *("C:/Windows/System32/nvcuda.dll", "C:/Windows/System32/DriverStore/FileRepository"),
)
# A GPU back end without a device may be a passing fault, so that finding is not kept for long.
_DOUBT_SECONDS = 60


@dataclass(frozen=True)
class Probed:
    findings: Findings
    identity: str
    file_stamps: list[str]
    machine_stamps: list[str]
    probed_at: float


def probe_cached(
    program: Program, offered: Kernels, folder: Path, *, refresh: bool = False
) -> Probed:
    path = folder / f"{_key(program, offered)}.json"
    try:
        known = load_record(path, Probed, _FORMAT)
    except (StokerError, OSError):
        known = None
    if known and not refresh and _is_current(known, program, offered):
        return known
    probed = probe_afresh(program, offered, known)
    with contextlib.suppress(OSError):  # A read-only or full disk only costs the next probe.
        save_record(path, probed, _FORMAT)
    return probed


def probe_afresh(program: Program, offered: Kernels, earlier: Probed | None = None) -> Probed:
    """GPU libraries reach a gigabyte, so files unchanged since `earlier` are not hashed again."""
    machine_stamps = _machine_stamps(offered)
    findings = probe(program, offered)
    file_stamps = _stamps(findings.files)
    if earlier and earlier.file_stamps == file_stamps:
        digest = earlier.identity
    else:
        digest = identity(map(Path, findings.files))
    return Probed(findings, digest, file_stamps, machine_stamps, time.time())


def _key(program: Program, offered: Kernels) -> str:
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_DEVICE_VARIABLES))
    key = (__version__, program.command, variables, offered)
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:32]


def _is_current(known: Probed, program: Program, offered: Kernels) -> bool:
    findings = known.findings
    in_doubt = not findings.devices and not GPU_BACKENDS.isdisjoint(findings.backends)
    return (
        set(map(str, program.files)) <= set(findings.files)
        and known.file_stamps == _stamps(findings.files)
        and known.machine_stamps == _machine_stamps(offered)
        and not (in_doubt and abs(time.time() - known.probed_at) > _DOUBT_SECONDS)
    )


def _machine_stamps(offered: Kernels) -> list[str]:
    files = (*_DRIVER_FILES, *variables_for(offered).values())
    return [read_system_file("proc/sys/kernel/random/boot_id") or "", *_stamps(files)]


def _stamps(paths: Iterable[str]) -> list[str]:
    return [_stamp(Path(path)) for path in paths]


def _stamp(path: Path) -> str:
    try:
        stat = path.stat()
    except OSError:
        return "absent"
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
