"""The checks of the processor, memory, disk and port."""

import asyncio
import os
import shutil
import time
from pathlib import Path

import psutil

from stoker.client.http import Client
from stoker.client.machines import is_listening, is_this_machine
from stoker.diagnose.live import add_threads
from stoker.doctor.checks import Checks
from stoker.facts.endpoint import Endpoint
from stoker.facts.hardware import Hardware
from stoker.facts.units import GIB, MIB, format_bytes
from stoker.hardware import limits, usable_cpus
from stoker.hardware.contention import cpus_left_by_others
from stoker.hardware.system_files import read_system_file
from stoker.settings import Address

_WATCHED_SECONDS = 0.25
_SWAPPING_BYTES_A_SECOND = 4 * MIB
_SCARCE_MEMORY = 0.1
_FULL_DISK, _LOW_DISK = 200 * MIB, 4 * GIB
# Of network shares, and of a Windows or macOS folder seen from WSL or a container.
_SLOW_FILE_SYSTEMS = ("nfs", "cifs", "smb", "9p", "drvfs", "vboxsf", "fuse.sshfs", "fuse.grpcfuse")
_PROBE_SECONDS = 2


def check_processor(checks: Checks, machine: Hardware) -> None:
    cpu, quota = machine.cpu, limits.cpu_quota(read_system_file)
    checks.facts["Processor"] = f"{cpu.name}; {' '.join(sorted(cpu.simd)) or 'no SIMD'}"
    asked = os.environ.get("LLAMA_ARG_THREADS", "").strip()
    threads = int(asked) if asked.isdecimal() else 0
    limit = f", under a quota of {quota}" if quota else ""
    origin = "by LLAMA_ARG_THREADS" if threads else "one for each usable core"
    checks.facts["Threads"] = f"{threads or cpu.cores}, {origin}; {usable_cpus()} CPUs{limit}"
    add_threads(checks.run, threads, usable_cpus())
    spare = cpus_left_by_others()
    checks.facts["Load"] = f"other programs leave {spare.cpus:.1f} CPUs free"
    if spare.is_crowded:
        summary = "Other programs are using the CPU, and a model's threads wait for each other."
        checks.find("Load", "machine-busy", "info", summary, "Run models when they have ended.")


def check_memory(checks: Checks, machine: Hardware) -> None:
    free, total = machine.ram_free_bytes, machine.ram_total_bytes
    checks.facts["Memory"] = f"{format_bytes(free)} free of {format_bytes(total)}"
    before = psutil.swap_memory()
    if not before.total:
        checks.facts["Swap"] = "none"
        return
    time.sleep(_WATCHED_SECONDS)
    swap = psutil.swap_memory()
    moved = (swap.sin + swap.sout - before.sin - before.sout) / _WATCHED_SECONDS
    checks.facts["Swap"] = (
        f"{format_bytes(swap.used)} used of {format_bytes(swap.total)}; "
        f"{format_bytes(moved)} a second moved"
    )
    # Idle programs are swapped out on a healthy machine, and macOS counts any paging as swap.
    if free < _SCARCE_MEMORY * total and (moved > _SWAPPING_BYTES_A_SECOND or swap.used > free):
        summary = "Memory is short and the system swaps, so a model would be read from disk."
        fix = "Close other programs, or use a smaller model or context."
        checks.find("Swap", "swapping", "warning", summary, fix)


def check_disk(checks: Checks, models: Path) -> None:
    folder = next(filter(os.path.exists, (models, *models.parents))).resolve()
    free, kind = shutil.disk_usage(folder).free, _file_system(folder)
    checks.facts["Disk"] = f"{format_bytes(free)} free for {models}" + (
        f" ({kind})" if kind else ""
    )
    move = "set STOKER_HOME to a folder on another disk."
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        summary = f"stoker cannot write in {folder}, so it cannot store a model."
        checks.find("Disk", "disk-unwritable", "warning", summary, f"Correct that, or {move}")
    elif free < _LOW_DISK:
        summary = "The disk has little room for models and for saved conversations."
        fix = f"Free some with `stoker rm` or `stoker cache clear`, or {move}"
        checks.find("Disk", "disk-full", "fault" if free < _FULL_DISK else "warning", summary, fix)
    if kind.startswith(_SLOW_FILE_SYSTEMS):
        summary = "Models are on a shared or remote file system, from which they load slowly."
        checks.find("Disk", "slow-load", "warning", summary, f"If loads take long, {move}")


def _file_system(folder: Path) -> str:
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""


def check_port(checks: Checks, address: Address, is_serving: bool) -> None:
    where = address.host if address.is_socket else f"{address.host}:{address.port}"
    if is_serving:
        checks.facts["Port"] = "this server listens on it"
    elif address.is_socket or not is_this_machine(address):
        checks.facts["Port"] = f"{where} is no port of this machine"
    elif not is_listening(address):
        checks.facts["Port"] = f"{where} is free"
    elif asyncio.run(_is_stoker(address)):
        checks.facts["Port"] = f"stoker listens on {where}"
    else:
        checks.facts["Port"] = f"{_listener(address.port)} listens on {where}"
        checks.run.note("port-in-use", checks.quote("Port"), address=where)


async def _is_stoker(address: Address) -> bool:
    async with Client(Endpoint(address.url, None)) as client:
        health = await client.health(_PROBE_SECONDS)
    return bool(health and health.is_stoker)


def _listener(port: int) -> str:
    """The system names only this user's own processes."""
    try:
        for each in psutil.net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN and each.laddr[1:] == (port,) and each.pid:
                return f"{psutil.Process(each.pid).name()} (process {each.pid})"
    except psutil.Error:
        pass
    return "another program"
