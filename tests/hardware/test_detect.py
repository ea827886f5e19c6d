import os
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
import xllamacpp

from stoker import hardware
from stoker.engine.probe import parse_system_info
from stoker.hardware import Gpu, cpu, gpus, nvidia
from stoker.units import GIB


def test_this_machine():
    machine = hardware.detect()
    assert 1 <= machine.cpu.cores <= os.cpu_count()
    assert 0 < machine.ram_free_bytes <= machine.ram_total_bytes
    _, running = parse_system_info(f"system_info: | {xllamacpp.get_system_info()}")
    assert set() < {"AVX2", "NEON"} & set(running) <= machine.cpu.simd


@pytest.mark.skipif(sys.platform != "linux", reason="sets the affinity")
def test_affinity_limits_the_cores():
    code = (
        "import os, stoker.hardware; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
        "print(stoker.hardware.usable_cores())"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b"1\n"


def test_cpuinfo():
    x86 = "model name\t: Xeon 8480 \nflags\t\t: fpu avx avx2 avx512f amx_int8\nvmx flags\t: fma\n"
    assert cpu.parse_cpuinfo(x86) == ("Xeon 8480", {"AVX", "AVX2", "AVX512", "AMX_INT8"})
    arm = "processor\t: 0\nFeatures\t: fp asimd asimddp i8mm sve2\n"
    assert cpu.parse_cpuinfo(arm) == ("unknown", {"NEON", "DOTPROD", "MATMUL_INT8"})


@pytest.mark.parametrize(
    ("address", "kind", "vendor", "driver", "vram", "expected"),
    [
        ("0000:01:00.0", "0x030000", "0x10de", "nouveau", 0, ("nvidia", False)),
        ("0000:01:00.0", "0x030200", "0x10de", None, 0, ("nvidia", False)),
        ("0000:01:00.0", "0x030200", "0x10de", "vfio-pci", 0, None),
        ("0000:01:00.1", "0x040300", "0x10de", "snd_hda_intel", 0, None),
        ("0000:03:00.0", "0x030000", "0x1002", "amdgpu", 24 * GIB, ("amd", False)),
        ("0000:03:00.0", "0x120000", "0x1002", "amdgpu", 192 * GIB, ("amd", False)),
        ("0000:c1:00.0", "0x030000", "0x1002", "amdgpu", GIB // 2, ("amd", True)),
        ("0000:00:02.0", "0x030000", "0x8086", "i915", 0, ("intel", True)),
        ("0000:03:00.0", "0x030000", "0x8086", "xe", 0, ("intel", False)),
        ("0000:00:0b.0", "0x120000", "0x8086", "intel_vpu", 0, None),
        ("0000:02:00.0", "0x030000", "0x1a03", "ast", 0, None),
        ("0000:02:00.0", "0x030000", "0x102b", "mgag200", 0, None),
        ("0000:02:00.0", "0x030000", "0x1002", "radeon", 0, None),
    ],
)
def test_pci_devices(address, kind, vendor, driver, vram, expected):
    uevent = f"DRIVER={driver}\nPCI_CLASS=1" if driver else "PCI_CLASS=1"
    fields = {"class": kind, "vendor": vendor, "uevent": uevent, "mem_info_vram_total": vram}
    files = {f"sys/bus/pci/devices/{address}/{name}": f"{text}\n" for name, text in fields.items()}
    found = [(g.vendor, g.integrated, g.total_bytes) for g in gpus.on_pci_bus(files.get, [address])]
    assert found == ([(*expected, vram)] if expected else [])


@pytest.mark.parametrize(
    ("environ", "vendors"),
    [
        ({}, ["nvidia", "amd"]),
        ({"CUDA_VISIBLE_DEVICES": "0"}, ["nvidia", "amd"]),
        ({"CUDA_VISIBLE_DEVICES": ""}, ["amd"]),
        ({"CUDA_VISIBLE_DEVICES": "-1", "ROCR_VISIBLE_DEVICES": "none"}, []),
    ],
)
def test_gpus_hidden_on_purpose(environ, vendors):
    cards = [Gpu("nvidia", ""), Gpu("amd", "")]
    assert [gpu.vendor for gpu in gpus.not_hidden(cards, environ)] == vendors


def fail(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)


@pytest.fixture
def three_cards(monkeypatch):
    """The first is healthy, the second is lost, and the third reports no memory."""
    monkeypatch.setattr(nvidia, "driver_is_installed", lambda: True)
    memory = SimpleNamespace(total=24 * GIB, free=20 * GIB)
    for name, function in {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "SystemGetCudaDriverVersion": lambda: 12080,
        "DeviceGetCount": lambda: 3,
        "DeviceGetHandleByIndex": lambda index: fail() if index == 1 else index,
        "DeviceGetName": lambda card: f"card {card}",
        "DeviceGetCudaComputeCapability": lambda card: (8, 9),
        "DeviceGetMemoryInfo": lambda card: fail() if card else memory,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)


def test_nvml(three_cards):
    assert nvidia.query() == [
        Gpu("nvidia", "card 0", 24 * GIB, 20 * GIB, (8, 9), (12, 8)),
        Gpu("nvidia", "card 2", 0, 0, (8, 9), (12, 8)),
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the PCI bus")
def test_the_bus_shows_a_card_only_when_its_driver_does_not(three_cards, monkeypatch):
    monkeypatch.setattr(gpus, "on_pci_bus", lambda *_: [Gpu("nvidia", "on the bus")])
    assert [gpu.name for gpu in hardware.detect().gpus] == ["card 0", "card 2"]
    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    monkeypatch.setenv("PATH", "")
    assert [gpu.name for gpu in hardware.detect().gpus] == ["on the bus"]


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is a shell script")
@pytest.mark.parametrize("status", [0, 9])
def test_nvidia_smi_answers_when_the_library_does_not(monkeypatch, tmp_path, status):
    (tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\n"
        '[ "$1" ] || echo "| NVIDIA-SMI 570.1  Driver Version: 570.1  CUDA Version: 12.8 |"\n'
        '[ "$1" ] && echo "0, 24576, 20480, 8.9, Big, fast" && echo "1, [N/A], [N/A], 12.1, GB10"\n'
        f"exit {status}\n"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(nvidia, "driver_is_installed", lambda: False)
    monkeypatch.setattr(gpus, "on_pci_bus", lambda *_: [])
    cards = [
        Gpu("nvidia", "Big, fast", 24 * GIB, 20 * GIB, (8, 9), (12, 8)),
        Gpu("nvidia", "GB10", 0, 0, (12, 1), (12, 8)),
    ]
    assert hardware.detect().gpus == (() if status else tuple(cards))


@pytest.mark.parametrize(("set_aside", "shares_ram"), [(GIB // 2, True), (96 * GIB, False)])
def test_strix_halo_is_a_real_gpu(set_aside, shares_ram):
    fields = {"class": "0x038000", "vendor": "0x1002", "device": "0x1586"}
    fields |= {"uevent": "DRIVER=amdgpu", "mem_info_vram_total": str(set_aside)}
    files = {f"sys/bus/pci/devices/a/{name}": text for name, text in fields.items()}
    on_windows = gpus.windows_gpu("PCI\\VEN_1002&DEV_1586&REV_C1", "Radeon 8060S", set_aside)
    for gpu in (*gpus.on_pci_bus(files.get, ["a"]), on_windows):
        assert (gpu.integrated, gpu.shares_ram, gpu.total_bytes) == (False, shares_ram, set_aside)


def test_other_adapters_on_windows_are_told_by_name():
    assert gpus.windows_gpu("PCI\\VEN_1002&DEV_15BF", "AMD Radeon 780M", 4 * GIB).integrated
    assert not gpus.windows_gpu("PCI\\VEN_1002&DEV_744C", "AMD Radeon RX 7900 XT", 0).integrated
    assert gpus.windows_gpu("ROOT\\BasicDisplay", "Microsoft Basic Display Adapter", 0) is None
