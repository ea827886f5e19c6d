"""A really compiled engine, and stand-ins for the engines and hardware that are not here."""

import json
import shlex
from pathlib import Path

import pytest

from stoker.hardware import Cpu, Gpu, Hardware
from stoker.units import GIB
from tests.support.commands import stoker
from tests.support.models import TEST_CACHE

RTX_4090 = "CUDA0: NVIDIA GeForce RTX 4090 (24564 MiB, 24000 MiB free)"
# So that a command sees the same machine with or without a GPU.
NO_GPUS = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES"), "-1")


@pytest.fixture(scope="session")
def built_engine():
    """The llama-server of a real `stoker engine build`, compiled once and kept between runs."""
    env = {"STOKER_HOME": TEST_CACHE / "built", "STOKER_ENGINE": ""}
    if not (server := _built_server(env)):
        stoker("engine", "build", "--backend", "cpu", env=env, timeout=3600)
        server = _built_server(env)
    return server


def _built_server(env):
    engines = listed(env).values()
    return next((Path(e["command"][0]) for e in engines if e.get("kind") == "built"), None)


def listed(env=None):
    report = json.loads(stoker("engine", "list", "--json", env=env).stdout)
    return {engine["name"]: engine for engine in report["engines"]}


def capital_of_france(model, env=None):
    question = "What is the capital of France?"
    return stoker("run", "--temperature", 0, model.weights[0], question, env=env).stdout


def server_script(*, build=7000, devices=(), simd=("AVX", "AVX2")):
    """Answers a probe as llama-server does, and counts its runs in the file $RUNS."""
    features = "".join(f"{name} = 1 | " for name in simd)
    listing = "".join(f"  {device}\n" for device in devices)
    return f"""#!/bin/sh
echo "$1" >> "${{RUNS:-/dev/null}}"
[ -z "$LLAMA_ARG_CTX_SIZE" ] || exit 9
case "$1" in
--help) printf '%s\\n' '-m, --model FNAME' '-c, --ctx-size N' '--host HOST' '--port PORT' ;;
--version) echo 'version: {build} (abcdef0)' >&2 ;;
--list-devices) echo 'Available devices:'; [ -n "$HIDE" ] || printf %s {shlex.quote(listing)} ;;
*) echo 'system_info: n_threads = 2 / 2 | CPU : {features}OPENMP = 1 | ' >&2; exit 1 ;;
esac
"""


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def fake_server(folder, **traits):
    return write_program(folder / "llama-server", server_script(**traits))


def nvidia(capability=(8, 9), driver=(13, 0), name="NVIDIA GeForce RTX 4090"):
    return Gpu("nvidia", name, 24 * GIB, 23 * GIB, capability, driver)


def machine(*gpus, system="linux", architecture="x64", simd=("AVX", "AVX2"), cores=8, free=32):
    cpu = Cpu("A processor", cores, frozenset(simd))
    return Hardware(system, architecture, cpu, 64 * GIB, free * GIB, gpus)
