import pytest

from stoker.engine.install import Asset, backends_for, choose_package
from stoker.hardware import Gpu
from tests.support.engines import machine, nvidia

UNIX = """macos-arm64 macos-x64 ubuntu-x64 ubuntu-arm64 ubuntu-s390x ubuntu-26.04-s390x
ubuntu-zdnn-s390x ubuntu-vulkan-x64 ubuntu-vulkan-arm64 ubuntu-cuda-12.8-x64 ubuntu-cuda-13.5-x64
ubuntu-cuda-13.5-arm64 ubuntu-rocm-10.0-x64 ubuntu-openvino-2026.4.1-x64 ubuntu-sycl-fp16-x64
linux-arm64-snapdragon android-arm64"""
WINDOWS = """win-cpu-x64 win-cpu-arm64 win-opencl-adreno-arm64 win-cuda-12.4-x64 win-cuda-13.5-x64
win-cuda-13.5-arm64 win-vulkan-x64 win-vulkan-arm64 win-sycl-x64 win-rocm-10.0-x64"""
NAMES = [
    *(f"cudart-llama-b1-bin-{p}.tar.gz" for p in UNIX.split() if "cuda" in p),
    *(f"cudart-llama-bin-{p}.zip" for p in WINDOWS.split() if "cuda" in p),
    *(f"llama-b1-bin-{p}.tar.gz" for p in UNIX.split()),
    *(f"llama-b1-bin-{p}.zip" for p in WINDOWS.split()),
    "llama-b1-ui.tar.gz",
    "llama-b1-xcframework.zip",
]


def chosen(host, backend):
    package = choose_package([Asset(name, "", 0) for name in NAMES], host, backend)
    return [asset.name for asset in package.archives] if package else []


@pytest.mark.parametrize(
    ("system", "architecture", "backend", "platform"),
    [
        ("linux", "x64", "cpu", "ubuntu-x64.tar.gz"),
        ("linux", "arm64", "cpu", "ubuntu-arm64.tar.gz"),
        ("linux", "s390x", "cpu", "ubuntu-s390x.tar.gz"),
        ("linux", "riscv64", "cpu", None),
        ("linux", "arm64", "vulkan", "ubuntu-vulkan-arm64.tar.gz"),
        ("linux", "x64", "rocm", "ubuntu-rocm-10.0-x64.tar.gz"),
        ("linux", "x64", "metal", None),
        ("macos", "arm64", "metal", "macos-arm64.tar.gz"),
        ("macos", "x64", "cpu", "macos-x64.tar.gz"),
        ("macos", "arm64", "cuda", None),
        ("windows", "x64", "cpu", "win-cpu-x64.zip"),
        ("windows", "arm64", "cpu", "win-cpu-arm64.zip"),
        ("windows", "x64", "rocm", "win-rocm-10.0-x64.zip"),
    ],
)
def test_system_and_architecture(system, architecture, backend, platform):
    expected = [f"llama-b1-bin-{platform}"] if platform else []
    assert chosen(machine(system=system, architecture=architecture), backend) == expected


@pytest.mark.parametrize(
    ("cards", "version"),
    [
        ([nvidia((8, 9), (13, 5))], "13.5"),
        ([nvidia((8, 9), (13, 0))], "13.5"),  # Machine code runs on any driver of its major.
        ([nvidia((8, 0), (13, 0))], "12.8"),  # An A100 gets PTX, which does not.
        ([nvidia((8, 6), (12, 2))], "12.8"),
        ([nvidia((8, 0), (12, 2))], None),
        ([nvidia((6, 1), (13, 5))], "12.8"),  # CUDA 13 dropped Pascal.
        ([nvidia((12, 0), (13, 5)), nvidia((6, 1), (13, 5))], "12.8"),
        ([nvidia((8, 6), (11, 8))], None),
        ([nvidia((3, 5), (12, 8))], None),
        ([], "12.8"),
    ],
)
def test_cuda_against_the_driver_and_cards(cards, version):
    archive = f"llama-b1-bin-ubuntu-cuda-{version}-x64.tar.gz"
    assert chosen(machine(*cards), "cuda") == ([archive, f"cudart-{archive}"] if version else [])


def test_the_windows_runtime_has_no_tag_in_its_name():
    assert chosen(machine(nvidia(driver=(12, 6)), system="windows"), "cuda") == [
        "llama-b1-bin-win-cuda-12.4-x64.zip",
        "cudart-llama-bin-win-cuda-12.4-x64.zip",
    ]


def test_backends_in_order_of_preference():
    assert backends_for(None, has_rocm=True) == ["cpu"]
    assert backends_for(nvidia(), has_rocm=True) == ["cuda", "vulkan"]
    assert backends_for(Gpu("amd", ""), has_rocm=True) == ["rocm", "vulkan"]
    assert backends_for(Gpu("amd", ""), has_rocm=False) == ["vulkan"]
    assert backends_for(Gpu("intel", ""), has_rocm=False) == ["vulkan"]
