import dataclasses
import io

import pytest

from stoker import hardware
from stoker.cli import engine as cli
from stoker.engine.advisor import advice, assess
from stoker.engine.info import Device, Engine, Kernels
from stoker.engine.kernels import NO_LOADER
from stoker.engine.registry import Engines
from stoker.hardware import Gpu
from stoker.settings import load_settings
from tests.support.engines import RTX_4090, fake_server, machine, nvidia
from tests.support.releases import release_server

PLAIN = Engine("plain", "added", ("x",), "f" * 64, 1, "c", ("CPU",), ("AVX", "AVX2"), (), "")
AVX512 = ("AVX", "AVX2", "AVX512")
RADEON = Gpu("amd", "Radeon RX 7900")
LAPTOP = Gpu("intel", "Intel GPU", integrated=True)


def engine(*backends, devices=(), **changes):
    found = tuple(Device(*device.split(": "), 8192, 8192) for device in devices)
    return dataclasses.replace(PLAIN, backends=("CPU", *backends), devices=found, **changes)


@pytest.mark.parametrize(
    ("host", "subject", "codes", "words"),
    [
        (machine(), PLAIN, [], ""),
        (machine(simd=AVX512), PLAIN, ["faster-engine"], "has AVX512,"),
        (machine(simd=AVX512), engine(kind="built"), [], ""),
        (machine(simd=(*AVX512, "AVX_VNNI")), engine(simd=AVX512), [], ""),
        (machine(simd=AVX512), engine(kernels=Kernels("avx2")), [], ""),
        (machine(simd=AVX512), engine(kernels=NO_LOADER), ["stock-kernels"], "use embedded`"),
        (machine(nvidia()), engine("CUDA", devices=["CUDA0: RTX"], kernels=NO_LOADER), [], ""),
        (machine(nvidia()), PLAIN, ["gpu-unused", "faster-engine"], "no CUDA or Vulkan back end"),
        (machine(nvidia(), nvidia()), engine("CUDA"), ["gpu-unused"], "does not find it"),
        (machine(Gpu("nvidia", "NVIDIA GPU")), PLAIN, ["gpu-unused"], "nvidia-smi"),
        (machine(nvidia(), simd=AVX512), engine("CUDA", devices=["CUDA0: RTX"]), [], ""),
        (machine(RADEON), engine("Vulkan", devices=["Vulkan0: AMD Radeon (RADV)"]), [], ""),
        (machine(RADEON), engine("CUDA"), ["gpu-unused", "faster-engine"], "no ROCm or Vulkan"),
        (
            machine(nvidia(), LAPTOP),
            engine("Vulkan", devices=["Vulkan0: Intel(R) UHD Graphics"]),
            ["gpu-unused"],
            "RTX 4090",
        ),
        (machine(nvidia(), LAPTOP), engine("CUDA", devices=["CUDA0: RTX"]), [], ""),
        (machine(LAPTOP), PLAIN, ["integrated-gpu-unused"], "--backend vulkan"),
        (machine(Gpu("apple", "Apple M3")), engine("Metal", devices=["MTL0: Apple M3"]), [], ""),
    ],
)
def test_assessment(host, subject, codes, words):
    notes = assess(host, subject)
    assert [note.code for note in notes] == codes
    assert words in " ".join(note.text for note in notes)


def test_a_faster_engine_that_is_here_is_named():
    blind, wide = engine(name="blind", simd=()), engine(name="wide", simd=AVX512)
    gpu = engine("CUDA", devices=["CUDA0: RTX"], name="gpu")
    for host, others, words in (
        (machine(simd=AVX512), [blind, wide], "`stoker engine use wide`"),
        (machine(simd=AVX512), [blind, PLAIN], "`stoker engine install`"),
        (machine(nvidia()), [wide, gpu], "`stoker engine use gpu`"),
    ):
        assert words in assess(host, PLAIN, others)[-1].text


def test_a_built_engine_with_kernels_is_named_before_the_embedded_one():
    old, new = engine(kernels=NO_LOADER), engine(name="new", kind="built", kernels=Kernels("avx2"))
    assert "`stoker engine use new`" in assess(machine(), old, [new])[0].text


def test_the_gpu_warning_repeats_and_the_offer_does_not(monkeypatch):
    monkeypatch.setattr(hardware, "detect", lambda: machine(nvidia()))
    calls = [advice(load_settings(), PLAIN) for _ in range(2)]
    assert [[note.severity for note in notes] for notes in calls] == [
        ["warning", "info"],
        ["warning"],
    ]


@pytest.mark.parametrize(
    ("terminal", "answer", "published", "result"),
    [
        (True, "i\n", True, "installed-b9000-cuda"),
        (True, "i\n", False, "added-b7000"),
        (True, "\n", True, "added-b7000"),
        (True, "", True, "added-b7000"),
        (False, "i\n", True, "added-b7000"),
    ],
)
def test_a_terminal_is_offered_the_faster_engine(
    terminal, answer, published, result, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(hardware, "detect", lambda: machine(nvidia()))
    monkeypatch.setattr(cli, "is_interactive", lambda: terminal)
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    with release_server(monkeypatch) as releases:
        if published:
            releases.publish("b9000", {"ubuntu-cuda-12.8-x64": {"devices": [RTX_4090]}})
        Engines(load_settings()).use(str(fake_server(tmp_path)))
        assert cli.choose_engine(load_settings()).name == result
    shown = capsys.readouterr()
    assert "THE GPU IS NOT USED" in shown.err
    assert ("Get it now?" in shown.err, shown.out) == (terminal, "")
