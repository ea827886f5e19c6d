"""A machine with a GPU gets an engine for it unasked. Hardware and releases are stand-ins."""

import asyncio
import importlib.metadata
import io
import shutil
import time
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from stoker import hardware
from stoker.cli.engine import choose_engine
from stoker.cli.serve import configure
from stoker.cli.terminal import progress_display
from stoker.connect import Connector, FoundModel
from stoker.engine import advisor, programs, registry
from stoker.engine.install import install_engine
from stoker.engine.registry import Engines
from stoker.errors import EngineError
from stoker.hardware import Gpu
from stoker.launch import gather
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from tests.support.commands import stoker
from tests.support.engines import (
    RTX_4090,
    capital_of_france,
    fake_server,
    machine,
    nvidia,
    server_script,
    write_program,
)
from tests.support.releases import release_server, tarball

VERSION = importlib.metadata.version("xllamacpp")
CUDA = {"ubuntu-cuda-12.8-x64": {"devices": [RTX_4090]}}
RUNTIME = "cudart-llama-b9000-bin-ubuntu-cuda-12.8-x64"
# A wheel that answers as the script beside it, if the loader would find the CUDA runtime.
WHEEL_MODULE = """
import os, sys
if not os.path.exists(os.environ["LD_LIBRARY_PATH"].split(":")[0] + "/libcudart.so.12"):
    raise ImportError("libcudart.so.12: cannot open shared object file")
os.execv("/bin/sh", ["sh", os.path.dirname(__file__) + "/script.so", *sys.argv[1:]])
"""


@pytest.fixture(autouse=True)
def releases(tmp_path, monkeypatch):
    """The machine has an RTX 4090 and no Ollama, and its embedded engine is quick to probe."""
    embedded = programs.server_program(fake_server(tmp_path / "embedded"))
    monkeypatch.setattr(registry, "embedded_program", lambda: embedded)
    monkeypatch.setattr(programs, "_OLLAMA_FOLDERS", [tmp_path / "lib/ollama"])
    monkeypatch.setattr(programs, "_BESIDE_COMMAND", ())
    become(monkeypatch, nvidia())
    with release_server(monkeypatch) as server:
        yield server


def become(monkeypatch, gpu, glibc=(2, 39)):
    monkeypatch.setattr(hardware, "detect", lambda: replace(machine(gpu), glibc=glibc))


def start():
    return choose_engine(load_settings())


def downloads(releases):
    return [Path(path).name for path in releases.requested if "-bin-" in path or ".whl" in path]


def install_ollama(tmp_path, capability="8.9"):
    """Like Ollama's, it lists the GPU under either CUDA, and none without a back end."""
    folder = tmp_path / "lib/ollama"
    for version in (12, 13):
        write_program(folder / f"cuda_v{version}/libggml-cuda.so", "")
    preamble = f"""#!/bin/sh
case "$GGML_BACKEND_PATH" in *v13*) archs=750,890 ;; *v12*) archs=500,890 ;; *) HIDE=1 ;; esac
echo "  Device 0: NVIDIA GeForce, compute capability {capability}, VMM: yes" >&2
echo "CUDA : ARCHS = $archs |" >&2
"""
    write_program(folder / "llama-server", preamble + server_script(devices=[RTX_4090]))
    return folder


def publish_wheel(releases, variant, files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        for name, data in files.items():
            wheel.writestr(f"xllamacpp/{name}", data)
    name = f"xllamacpp-{VERSION}-cp310-abi3-linux_x86_64.whl"
    releases.release(f"v{VERSION}-{variant}", {name: buffer.getvalue()})
    return name


def test_the_release_is_fetched_once_and_named_in_one_line(releases, capsys):
    releases.publish("b9000", CUDA)
    assert start().name == "installed-b9000-cuda"
    shown = capsys.readouterr()
    assert "Using the engine installed-b9000-cuda (CPU, CUDA) for the NVIDIA" in shown.err
    assert (shown.out, "Warning" in shown.err) == ("", False)
    releases.requested.clear()
    assert start().name == Engines(load_settings()).current().name == "installed-b9000-cuda"
    assert (capsys.readouterr().err, releases.requested) == ("", [])
    Engines(load_settings()).rollback()
    assert start().name == "embedded"


def test_a_private_server_gets_the_gpu_too(releases, monkeypatch):
    def refuse(settings, engine, *_, **__):
        raise EngineError(engine.name)

    monkeypatch.setattr("stoker.server.serve.private_server", refuse)
    releases.publish("b9000", CUDA)
    notes = []
    with asyncio.Runner() as runner, pytest.raises(EngineError, match="installed-b9000-cuda"):
        connector = Connector(load_settings(), runner, notes.append, progress_display)
        connector.connect(FoundModel("a", local=object()))
    assert [note.code for note in notes] == ["gpu-engine"]


@pytest.mark.parametrize(("capability", "library"), [("8.9", "cuda_v13"), ("6.1", "cuda_v12")])
def test_ollamas_engine_comes_first_with_a_cuda_that_has_kernels_for_the_gpu(
    capability, library, releases, tmp_path
):
    folder = install_ollama(tmp_path, capability)
    engine = start()
    assert (engine.name, releases.requested) == ("ollama", [])
    assert engine.env["GGML_BACKEND_PATH"] == str(folder / library / "libggml-cuda.so")


def test_when_ollama_is_uninstalled_a_release_takes_its_place(releases, tmp_path):
    releases.publish("b9000", CUDA)
    folder = install_ollama(tmp_path)
    assert start().name == "ollama"
    shutil.rmtree(folder)
    assert start().name == "installed-b9000-cuda"


def test_adding_ollamas_folder_keeps_its_gpu(tmp_path):
    added = Engines(load_settings()).add(str(install_ollama(tmp_path)))
    assert [device.id for device in added.devices] == ["CUDA0"]


def test_ollamas_back_ends_on_windows_and_its_tarball_on_macos(tmp_path, monkeypatch):
    server = fake_server(tmp_path / "unpacked")
    library = write_program(server.parent / "cuda_v12/ggml-cuda.dll", "")
    monkeypatch.setenv("PATH", str(write_program(server.with_name("ollama"), "").parent))
    monkeypatch.setattr(programs, "_BESIDE_COMMAND", (".",))
    assert programs.find_ollamas_server() is None
    monkeypatch.setattr("sys.platform", "darwin")
    assert programs.find_ollamas_server() == server
    monkeypatch.setattr("sys.platform", "win32")
    (program,) = programs.with_gpu_backends(server)
    assert program.env["GGML_BACKEND_PATH"] == str(library)


def test_a_model_that_needs_ollamas_engine_is_not_put_on_the_cpu_in_silence(tmp_path, monkeypatch):
    fake_server(tmp_path / "lib/ollama")
    monkeypatch.setattr(gather, "patch_needed", lambda _: "It is in Ollama's form.")
    own = Engines(load_settings()).get(str(fake_server(tmp_path, devices=[RTX_4090])))
    notes = gather.engine_for(None, own, load_settings())[1]
    assert [(note.code, note.severity) for note in notes][-1] == ("gpu-unused", "warning")
    install_ollama(tmp_path)
    assert len(gather.engine_for(None, own, load_settings())[1]) == 1


@pytest.mark.parametrize("gpu", [nvidia(driver=(12, 8)), nvidia((10, 3), driver=(13, 0))])
def test_an_old_glibc_gets_the_wheel_and_the_runtime_but_no_archive(gpu, releases, monkeypatch):
    become(monkeypatch, gpu, glibc=(2, 35))
    runtime = {f"{RUNTIME}.tar.gz": tarball({f"{RUNTIME}/libcudart.so.12": b""})}
    releases.publish("b9000", CUDA, runtime)
    files = {"__init__.py": WHEEL_MODULE, "script.so": server_script(devices=[RTX_4090])}
    wheel = publish_wheel(releases, "cu128", files)
    engine = start()
    assert (engine.name, engine.devices[0].id) == (f"xllamacpp-{VERSION}-cuda", "CUDA0")
    assert downloads(releases) == [wheel, *runtime]


@pytest.mark.full
def test_an_unpacked_wheel_answers(releases, models, home):
    package = Path(importlib.metadata.distribution("xllamacpp").locate_file("xllamacpp"))
    files = {path.name: path.read_bytes() for path in package.iterdir() if path.is_file()}
    files["__init__.py"] += f"\nopen({str(home / 'ran')!r}, 'w').close()\n".encode()
    releases.publish("b9000", {"ubuntu-x64": {}})
    publish_wheel(releases, "vulkan-ubuntu-22.04", files)
    engine = install_engine(load_settings(), machine(), ignore_progress, backend="vulkan")
    stoker("engine", "use", engine.name, "--force")
    (home / "ran").unlink()
    assert "Paris" in capital_of_france(models["chat"])
    assert (home / "ran").exists()


def test_an_engine_that_finds_no_gpu_is_not_fetched_again_until_the_driver_changes(
    releases, monkeypatch, capsys
):
    releases.publish("b9000", {"ubuntu-cuda-12.8-x64": {}})
    for _ in range(2):
        assert start().name == "embedded"
        assert "does not find the NVIDIA" in capsys.readouterr().err
    assert (len(downloads(releases)), Engines(load_settings()).names()) == (1, ["embedded"])
    releases.publish("b9000", CUDA)
    become(monkeypatch, nvidia(driver=(13, 2)))
    assert start().name == "installed-b9000-cuda"


def test_a_failed_download_is_tried_again_a_day_later(releases, monkeypatch, capsys):
    assert start().name == "embedded"
    releases.publish("b9000", CUDA)
    releases.requested.clear()
    assert (start().name, releases.requested) == ("embedded", [])
    assert "At an earlier start" in capsys.readouterr().err
    tomorrow = time.time() + 86_401
    monkeypatch.setattr(advisor.time, "time", lambda: tomorrow)
    assert start().name == "installed-b9000-cuda"


@pytest.mark.parametrize(
    ("name", "value", "flags", "said"),
    [
        ("HF_HUB_OFFLINE", "1", "", "HF_HUB_OFFLINE is set"),
        ("STOKER_ENGINE", "embedded", "", "THE GPU IS NOT USED"),
        ("OLLAMA_LLM_LIBRARY", "cpu", "", "on the CPU, as OLLAMA_LLM_LIBRARY"),
        ("LLAMA_ARG_DEVICE", "none", "", "on the CPU, as LLAMA_ARG_DEVICE=none asks"),
        ("LLAMA_ARG_THREADS", "1", "-c 512 -ngl 0", "on the CPU, as -ngl 0 asks"),
        ("LLAMA_ARG_THREADS", "1", "--gpu-layers=0", "on the CPU, as --gpu-layers=0 asks"),
    ],
)
def test_nothing_is_fetched_offline_or_against_the_users_wish(
    name, value, flags, said, releases, monkeypatch, capsys
):
    monkeypatch.setattr("stoker.server.config.read_command_line", lambda *_: None)
    monkeypatch.setenv(name, value)
    configure(flags.split(), is_serving=True)
    assert releases.requested == []
    assert said in capsys.readouterr().err


def test_nothing_is_fetched_after_a_choice_or_for_a_gpu_that_would_not_help(releases, monkeypatch):
    for gpu in (Gpu("nvidia", "no driver"), Gpu("intel", "UHD", integrated=True)):
        become(monkeypatch, gpu)
        assert start().name == "embedded"
    become(monkeypatch, nvidia())
    Engines(load_settings()).use("embedded")
    assert (start().name, releases.requested) == ("embedded", [])


def test_a_missing_visual_cpp_runtime_is_named(tmp_path):
    error = "ImportError: DLL load failed while importing xllamacpp: The specified module"
    program = write_program(tmp_path / "llama-server", f"#!/bin/sh\necho {error} >&2; exit 1")
    with pytest.raises(EngineError, match=r"Visual C\+\+ runtime.*winget install"):
        Engines(load_settings()).get(str(program))
