"""`stoker doctor` with no log. Every GPU here is a stand-in."""

import json
import os
import socket
import subprocess
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from stoker.doctor import machine as checks
from stoker.doctor.live import find_live, nvidia_driver_run
from stoker.doctor.machine import Checkup, diagnose_machine
from stoker.hardware import cpu, nvidia
from stoker.launch.config import ModelConfig
from stoker.settings import load_settings
from stoker.units import GIB, MIB
from tests.support.commands import STOKER, stoker
from tests.support.engines import NO_GPUS, RTX_4090, fake_server, machine, write_program
from tests.support.faults import card_report, with_nvidia_smi
from tests.support.server import serving

MISMATCH = "Failed to initialize NVML: Driver/library version mismatch"


@pytest.fixture
def check(monkeypatch):
    """Gives the findings that are not mere information, by code."""
    monkeypatch.setattr(cpu, "_WATCHED_SECONDS", 0.001)
    monkeypatch.setattr(checks, "_WATCHED_SECONDS", 0.001)
    monkeypatch.setattr(checks, "check_disk", lambda *_: None)

    def run(**env):
        for name, value in env.items():
            monkeypatch.setenv(name, str(value))
        findings = diagnose_machine(load_settings()).findings
        return {f.code: f for f in findings if f.severity != "info"}

    return run


@pytest.mark.full
def test_a_model_is_run_and_held_against_the_speed_of_memory(models):
    result = stoker("doctor", "--model", models["chat"].weights[0], "--json", env=NO_GPUS)
    facts = json.loads(result.stdout)["facts"]
    assert {"Processor", "Threads", "Memory", "Swap", "Disk", "Port", "Engine"} <= facts.keys()
    assert "that memory allows" in facts["Writing"]
    assert "tokens a second" in facts["Reading"]


@pytest.mark.full
def test_a_silent_pipe_that_the_caller_left_open_is_no_log():
    pipe = subprocess.PIPE
    with subprocess.Popen([*STOKER, "doctor"], stdin=pipe, stdout=pipe, text=True) as doctor:
        assert "Processor" in doctor.stdout.read()


def test_wrong_usage_is_refused(tmp_path):
    assert "Leave out" in stoker("doctor", "--model", "chat", "a.log", status=2).stderr
    assert "absent" in stoker("doctor", "--model", "absent", status=1).stderr


@pytest.mark.parametrize(
    ("report", "code"),
    [
        (card_report(), None),
        (card_report(licence="Licensed (Expiry: 2030-1-1 0:0:0 GMT)"), None),
        (card_report(licence="Unlicensed (Restricted)"), "vgpu-unlicensed"),
        (card_report(slowdown="Active", clock=210, degrees=96), "gpu-throttled"),
    ],
    ids=["healthy", "licensed", "unlicensed", "hot"],
)
def test_the_state_of_a_card(check, tmp_path, report, code):
    engine = fake_server(tmp_path, devices=[RTX_4090])
    found = check(STOKER_ENGINE=engine, **with_nvidia_smi(tmp_path, report))
    assert list(found) == ([code] if code else [])


def test_a_driver_that_does_not_match_its_library(check, tmp_path):
    found = check(STOKER_ENGINE=fake_server(tmp_path), **with_nvidia_smi(tmp_path, MISMATCH, 18))
    assert list(found) == ["driver-library-mismatch"]
    assert found["driver-library-mismatch"].evidence[0].text == MISMATCH


@pytest.mark.parametrize(
    ("libraries", "code"),
    [
        ((), "gpu-backend-missing"),
        (("libggml-cuda.so", "libcudart.so.12"), "gpu-not-visible"),
        (("libggml-cuda.so", "libcudart.so.13"), "driver-too-old"),
    ],
)
def test_a_card_that_the_engine_does_not_use(check, tmp_path, libraries, code):
    for name in libraries:
        (tmp_path / name).touch()
    env = with_nvidia_smi(tmp_path, card_report(cuda="12.2"))
    assert list(check(STOKER_ENGINE=fake_server(tmp_path), **env)) == [code]
    assert not check(**NO_GPUS), "a card that the user hid is not missed"


@pytest.fixture
def nvml(monkeypatch):
    """One unlicensed, hot card, and no `nvidia-smi`."""
    feature = SimpleNamespace(featureEnabled=1, featureState=0)
    answers = {
        **dict.fromkeys(("Init", "Shutdown", "DeviceGetHandleByIndex")),
        "SystemGetCudaDriverVersion": 12040,
        "SystemGetDriverVersion": "550.90.07",
        "DeviceGetCount": 1,
        "DeviceGetPciInfo": SimpleNamespace(busId="00000000:01:00.0"),
        "DeviceGetName": "NVIDIA GeForce RTX 4090",
        "DeviceGetGridLicensableFeatures": SimpleNamespace(
            isGridLicenseSupported=1, licensableFeaturesCount=1, gridLicensableFeatures=[feature]
        ),
        "DeviceGetCurrentClocksThrottleReasons": 0x48,
        "DeviceGetPerformanceState": 0,
        "DeviceGetTemperature": 96,
        "DeviceGetClockInfo": 210,
        "DeviceGetMaxClockInfo": 10501,
        "DeviceGetMemoryBusWidth": 384,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, answer=answer: answer)
    for name in (
        "DeviceGetEnforcedPowerLimit",
        "DeviceGetPowerManagementDefaultLimit",
        "DeviceGetUtilizationRates",
    ):
        monkeypatch.setattr(pynvml, f"nvml{name}", failing(pynvml.NVML_ERROR_NOT_SUPPORTED))
    monkeypatch.setattr(nvidia, "driver_is_installed", lambda: True)
    monkeypatch.setattr(nvidia.shutil, "which", lambda _: None)


def failing(code):
    def fail(*_):
        raise pynvml.NVMLError(code)

    return fail


def test_the_library_stands_in_for_nvidia_smi(check, nvml, monkeypatch, tmp_path):
    found = check(STOKER_ENGINE=fake_server(tmp_path, devices=[RTX_4090]))
    assert found.keys() == {"vgpu-unlicensed"}
    assert [symptom.code for symptom in found["vgpu-unlicensed"].symptoms] == ["gpu-throttled"]
    assert nvidia.memory_bandwidths() == {"NVIDIA GeForce RTX 4090": 1008.096e9}
    monkeypatch.setattr(
        pynvml, "nvmlDeviceGetHandleByIndex", failing(pynvml.NVML_ERROR_GPU_IS_LOST)
    )
    assert list(check()) == ["gpu-lost"]
    monkeypatch.setattr(pynvml, "nvmlInit", failing(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    assert list(check()) == ["driver-library-mismatch"]


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (pynvml.NVML_ERROR_UNKNOWN, "gpu-lost"),
        (pynvml.NVML_ERROR_RESET_REQUIRED, "gpu-lost"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "gpu-not-visible"),
        (pynvml.NVML_ERROR_NO_PERMISSION, "gpu-not-visible"),
        (pynvml.NVML_ERROR_OPERATING_SYSTEM, "gpu-not-visible"),
    ],
)
def test_an_error_of_the_library_is_known_by_its_code(nvml, monkeypatch, error, code):
    monkeypatch.setattr(pynvml, "nvmlInit", failing(error))
    assert [finding.code for finding in find_live([nvidia_driver_run()])] == [code]


def test_a_sensor_that_is_missing_hides_no_other(nvml):
    (gpu,) = nvidia.health().gpus
    assert gpu.slowdowns == ["HW Slowdown", "HW Thermal Slowdown"]
    assert gpu.readings == {"state": 0, "temperature": 96, "clock": 210, "max_clock": 10501}


def test_an_engine_without_simd_and_too_many_threads(check, tmp_path):
    engine = fake_server(tmp_path, simd=["SSE3"])
    found = check(STOKER_ENGINE=engine, LLAMA_ARG_THREADS=4 * os.cpu_count(), **NO_GPUS)
    assert found.keys() == {"cpu-no-simd", "cpu-oversubscribed"}
    assert "stoker engine use embedded" in found["cpu-no-simd"].fix


def test_an_engine_that_does_not_start(check, tmp_path):
    engine = write_program(tmp_path / "llama-server", "#!/bin/sh\nkill -ILL $$\n")
    assert (
        "instructions that this CPU lacks" in check(STOKER_ENGINE=engine)["engine-broken"].summary
    )


def test_only_a_stranger_on_the_port_is_a_finding(check, monkeypatch, tmp_path):
    monkeypatch.setattr(checks, "_PROBE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        address = f"127.0.0.1:{stranger.getsockname()[1]}"
        found = check(STOKER_HOST=address, STOKER_ENGINE=fake_server(tmp_path), **NO_GPUS)
        assert f"(process {os.getpid()})" in found["port-in-use"].evidence[0].text
        assert "port-in-use" not in str(diagnose_machine(load_settings(), is_serving=True))
    monkeypatch.setattr(checks, "_PROBE_SECONDS", 60)
    with serving() as server:
        assert not check(STOKER_HOST=server.url)


@pytest.mark.parametrize(("free", "codes"), [(1, ["swapping"]), (30, [])])
def test_swap_matters_only_when_memory_is_short(monkeypatch, free, codes):
    swap = SimpleNamespace(total=16 * GIB, used=8 * GIB, sin=0, sout=0)
    monkeypatch.setattr(psutil, "swap_memory", lambda: swap)
    checks.check_memory(checkup := Checkup(), machine(free=free))
    assert [finding.code for finding in checkup.findings] == codes


@pytest.mark.parametrize(
    ("free", "kind", "found"),
    [
        (50 * GIB, "ext4", []),
        (GIB, "ext4", [("disk-full", "warning")]),
        (MIB, "9p", [("disk-full", "fault"), ("slow-load", "warning")]),
    ],
)
def test_the_disk(monkeypatch, tmp_path, free, kind, found):
    mounts = [
        SimpleNamespace(mountpoint=m, fstype=k) for m, k in ((str(tmp_path), kind), ("/", ""))
    ]
    monkeypatch.setattr(checks.shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    checks.check_disk(checkup := Checkup(), tmp_path / "not" / "yet")
    assert [(finding.code, finding.severity) for finding in checkup.findings] == found


def test_a_speed_far_below_the_limit_is_folded_under_its_cause(check, models, monkeypatch):
    monkeypatch.setattr(checks, "_WORK", checks.TrialSize(8, 2))
    monkeypatch.setattr(checks, "_bandwidth", lambda *_: 1e18)
    monkeypatch.setattr(checks, "_SECONDS_PER_LAYER", 0)
    monkeypatch.setenv("LLAMA_ARG_THREADS", str(4 * os.cpu_count()))
    subject = checks.TrialModel(models["chat"], ModelConfig())
    found = {f.code: f for f in diagnose_machine(load_settings(), subject=subject).findings}
    assert [f.code for f in found["cpu-oversubscribed"].symptoms] == ["below-bandwidth"]
