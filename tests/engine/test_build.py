"""The real command and the real cmake, on a miniature of llama.cpp's tree."""

import importlib.util
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from stoker.engine import build, source
from stoker.errors import EngineError
from stoker.hardware import Gpu, detect
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from tests.support.commands import STOKER, stoker
from tests.support.engines import (
    capital_of_france,
    fake_server,
    listed,
    machine,
    nvidia,
    write_program,
)
from tests.support.releases import tarball

needs_tools = pytest.mark.skipif(
    not (shutil.which("cmake") and shutil.which("c++")), reason="needs cmake and a compiler"
)
CMAKE_LISTS = """cmake_minimum_required(VERSION 3.14)
project(miniature NONE)
file(MAKE_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(HERE ${CMAKE_SOURCE_DIR})
add_custom_command(OUTPUT first COMMAND echo run >> ${HERE}/first.runs COMMAND touch first)
add_custom_command(OUTPUT second COMMAND ${HERE}/compiler COMMAND touch second DEPENDS first)
add_custom_target(llama-server COMMAND cp ${HERE}/llama-server bin/ DEPENDS second)
add_custom_target(WORKER COMMAND cp ${HERE}/llama-server bin/WORKER)
"""


def miniature(folder, compiler="true", worker="ggml-rpc-server"):
    fake_server(folder)
    write_program(folder / "compiler", f"#!/bin/sh\n{compiler}\n")
    (folder / "CMakeLists.txt").write_text(CMAKE_LISTS.replace("WORKER", worker))
    (folder / "tools/server").mkdir(parents=True, exist_ok=True)
    write_program(folder / "tools/rpc/CMakeLists.txt", f"set(TARGET {worker})")
    return ["engine", "build", "--backend", "cpu", "--source", str(folder)]


@needs_tools
@pytest.mark.parametrize("worker", ["ggml-rpc-server", "rpc-server"])
def test_a_build_becomes_the_engine_in_use(worker, tmp_path, home):
    command = miniature(tmp_path / "my source", worker=worker)
    assert "Compiling: " in stoker(*command).stderr
    stoker(*command)
    shutil.rmtree(home / "cache")
    _, built = listed().values()
    assert (built["name"], built["in_use"]) == ("built-b7000-cpu", True)
    assert built["backends"] == ["CPU", "RPC"]
    assert Path(built["command"][0]).with_name(worker).is_file()
    assert "-DLLAMA_USE_PREBUILT_UI=OFF" in (home / "logs/engine-build.log").read_text()


@needs_tools
def test_make_serves_where_there_is_no_ninja(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "_generator", list)
    miniature(tmp_path / "source")
    reports = []
    build.build_engine(load_settings(), machine(), reports.append, source=tmp_path / "source")
    assert (reports[-1].completed, reports[-1].total) == (100, 100)


@needs_tools
@pytest.mark.parametrize(
    ("error", "hint"),
    [
        ("a.cpp:3:1: error: no such type", "Fix that"),
        ("c++: fatal error: Killed signal terminated program cc1plus", "--jobs 1"),
    ],
)
def test_a_failure_quotes_the_error(error, hint, tmp_path, home):
    compiler = f"seq 1000 1100; echo '{error}'; seq 2000 2100; exit 1"
    message = stoker(*miniature(tmp_path / "source", compiler), status=1).stderr
    assert f"Compiling failed:\n  {error}\n" in message
    assert hint in message
    assert "2100" not in message.partition("The whole log")[0].partition("failed:")[2]
    assert "2100" in (home / "logs/engine-build.log").read_text()
    assert not (home / "engines").exists()


@needs_tools
def test_a_toolkit_without_cublas_is_named(tmp_path):
    command = miniature(tmp_path / "source")
    with (tmp_path / "source/CMakeLists.txt").open("a") as lists:
        lists.write('message(FATAL_ERROR "CUDA::cublas was not found")')
    message = stoker(*command, status=1).stderr
    assert "CUDA::cublas was not found" in message
    assert "libcublas-dev" in message


@needs_tools
@pytest.mark.full
def test_ctrl_c_stops_the_compilers_and_the_next_build_resumes(tmp_path):
    pid_file = tmp_path / "pid"
    stubborn = f"trap '' TERM INT; echo $$ > '{pid_file}.new'; mv '{pid_file}.new' '{pid_file}'"
    command = miniature(tmp_path / "source", f"{stubborn}; exec sleep 60")
    with subprocess.Popen(
        [*STOKER, *command], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        while not pid_file.exists():
            assert process.poll() is None
            time.sleep(0.02)
        compiler = psutil.Process(int(pid_file.read_text()))
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    _, alive = psutil.wait_procs([compiler], timeout=2)
    assert not [p for p in alive if p.status() != psutil.STATUS_ZOMBIE]
    stoker(*miniature(tmp_path / "source"))
    assert (tmp_path / "source/first.runs").read_text() == "run\n"


def test_missing_tools_are_named_first(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(EngineError, match=r"a C\+\+ compiler.*apt install"):
        build.build_engine(load_settings(), machine(), ignore_progress)


def test_a_folder_that_is_not_llama_cpp(tmp_path):
    assert (
        "not llama.cpp's source" in stoker("engine", "build", "--source", tmp_path, status=2).stderr
    )


@needs_tools
def test_a_gpu_that_cannot_be_built_for_stops_the_build_before_it_starts(home):
    with pytest.raises(EngineError, match="--backend cpu"):
        build.build_engine(load_settings(), machine(nvidia((2, 0))), ignore_progress)
    assert not home.exists()


@needs_tools
def test_an_amd_gpu_gets_vulkan_and_is_told_what_that_needs(tmp_path):
    miniature(tmp_path)
    with (tmp_path / "CMakeLists.txt").open("a") as lists:
        lists.write('if(GGML_VULKAN)\nmessage(FATAL_ERROR "Could NOT find Vulkan")\nendif()\n')
    radeon = machine(Gpu("amd", "Radeon RX 7900 XT"))
    with pytest.raises(EngineError, match="Vulkan needs glslc"):
        build.build_engine(load_settings(), radeon, ignore_progress, source=tmp_path)


def test_jobs_fit_the_cores_and_the_memory():
    assert build.default_jobs(machine(cores=8, free=64), "cpu") == 8
    assert build.default_jobs(machine(cores=32, free=6), "cpu") == 4
    assert build.default_jobs(machine(cores=32, free=6), "cuda") == 2
    assert build.default_jobs(machine(free=0), "cpu") == 1


@needs_tools
@pytest.mark.parametrize("has_pip", [True, False])
def test_pip_uses_the_users_index_and_checks_the_hash(has_pip, tmp_path, monkeypatch):
    (tmp_path / "llama_cpp_python-0.3.38.tar.gz").write_bytes(tarball({"another/file": b""}))
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    if not has_pip:
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(EngineError, match=r"(?s)DO NOT MATCH THE HASHES.*--source"):
        build.build_engine(load_settings(), machine(), ignore_progress)


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_the_real_build(built_engine, models):
    env = {"STOKER_ENGINE": built_engine}
    engine = listed(env)[str(built_engine)]
    assert engine["commit"] == source.PINNED_COMMIT
    assert "RPC" in engine["backends"]
    assert detect().cpu.simd & {"AVX2", "AVX512", "NEON", "DOTPROD"} <= set(engine["simd"])
    assert "Paris" in capital_of_france(models["chat"], env)


ARCHITECTURES = {
    "11.8": "35 61 86 89",
    "12.4": "50 61 86 89 90",
    "12.8": "50 61 86 89 90 100 120",
    "13.0": "75 86 89 90 100 120",
}


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Installs a stand-in nvcc, by default in the one usual folder."""
    monkeypatch.setattr(build, "_CUDA_FOLDERS", [(tmp_path, "cuda*")])

    def install(version, folder=None):
        root = tmp_path / (folder or f"cuda-{version}")
        script = (
            f'#!/bin/sh\nif [ "$1" = --version ]; then echo "release {version}, V{version}.1"'
            f"\nelse printf 'compute_%s\\n' {ARCHITECTURES[version]}; fi"
        )
        write_program(root / "bin/nvcc", script)
        return root

    return install


def chosen(cards, **environ):
    return build.cuda_options(cards, environ)["CUDAToolkit_ROOT"].rpartition("/")[2]


@pytest.mark.parametrize(
    ("variable", "below"),
    [
        ("CUDA_HOME", ""),
        ("CUDA_PATH", ""),
        ("CONDA_PREFIX", ""),
        ("CUDACXX", "bin/nvcc"),
        ("PATH", "bin"),
    ],
)
def test_nvcc_is_found(variable, below, toolkit):
    root = toolkit("12.8", "else where")
    assert chosen([nvidia()], **{variable: str(root / below)}) == "else where"


@pytest.mark.parametrize(
    ("cards", "version"),
    [
        ([nvidia((8, 9), (13, 1))], "13.0"),
        ([nvidia((8, 9), (12, 6))], "12.4"),
        ([nvidia((8, 9), (12, 0))], "11.8"),
        ([nvidia((9, 0), (12, 0))], "12.8"),  # Only newer minor versions know the card.
        ([nvidia((6, 1), (13, 0))], "12.8"),
        ([nvidia((6, 1), (13, 0)), nvidia((12, 0), (13, 0))], "12.8"),
    ],
)
def test_the_best_of_several_toolkits(cards, version, toolkit):
    for each in ARCHITECTURES:
        toolkit(each)
    assert chosen(cards) == f"cuda-{version}"


def test_the_users_toolkit_wins_unless_it_cannot_work(toolkit):
    older, newer = toolkit("12.4"), toolkit("13.0")
    assert chosen([nvidia(driver=(13, 0))], CUDA_HOME=str(older)) == "cuda-12.4"
    assert chosen([nvidia(driver=(12, 8))], CUDA_HOME=str(newer)) == "cuda-12.4"


@pytest.mark.parametrize(
    ("version", "cards", "message"),
    [
        ("13.0", [nvidia(driver=(12, 4))], "is CUDA 13.0: the driver runs CUDA up to 12.4"),
        ("13.0", [nvidia((6, 1))], r"capability 6.1\). Install an older"),
        ("12.4", [nvidia((12, 0))], r"capability 12.0\). Install a newer"),
        ("12.4", [Gpu("nvidia", "card")], "driver does not answer"),
        ("12.4", [], "No NVIDIA card"),
    ],
)
def test_a_mismatch_is_named(version, cards, message, toolkit):
    toolkit(version)
    with pytest.raises(EngineError, match=message):
        chosen(cards)


def test_a_broken_nvcc_counts_as_none(toolkit):
    (toolkit("12.4") / "bin/nvcc").write_text("not a program")
    with pytest.raises(EngineError, match="No working nvcc"):
        chosen([nvidia()])


def test_architectures_are_the_cards_own_or_the_users(toolkit):
    toolkit("12.8")
    cards = [nvidia((8, 9)), nvidia((6, 1)), nvidia((8, 9))]
    assert build.cuda_options(cards, {})["CMAKE_CUDA_ARCHITECTURES"] == "61-real;89-real"
    assert build.cuda_options([], {"CUDAARCHS": "90"})["CMAKE_CUDA_ARCHITECTURES"] == "90"
