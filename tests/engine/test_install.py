import json
import shlex
from pathlib import Path

import pytest

from stoker import hardware
from stoker.engine.install import install_engine
from stoker.engine.programs import embedded_program
from stoker.engine.registry import Engines
from stoker.errors import StokerError
from stoker.hardware import Gpu
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from tests.support.commands import stoker
from tests.support.engines import NO_GPUS, RTX_4090, capital_of_france, listed, machine, nvidia
from tests.support.releases import release_server, tarball

ARCHIVE = "llama-b9000-bin-ubuntu-x64.tar.gz"


@pytest.fixture
def releases(monkeypatch):
    with release_server(monkeypatch) as server:
        yield server


def install(host=None, on_progress=ignore_progress, **options):
    return install_engine(load_settings(), host or machine(), on_progress, **options)


def install_and_answer(releases, program, model):
    here = hardware.detect()
    system = {"linux": "ubuntu"}.get(here.system, here.system)
    name = f"llama-b9000-bin-{system}-{here.architecture}.tar.gz"
    releases.publish("b9000", {}, {name: tarball({"llama-b9000/llama-server": program})})
    assert "Now using installed-b9000" in stoker("engine", "install", env=NO_GPUS).stdout
    (engine,) = (engine for engine in listed().values() if engine["in_use"])
    assert (engine["kind"], bool(engine["simd"])) == ("installed", True)
    assert "Paris" in capital_of_france(model)


@pytest.mark.full
def test_an_installed_engine_answers(releases, models):
    wrapper = f'#!/bin/sh\nexec {shlex.join(embedded_program().command)} "$@"\n'
    install_and_answer(releases, wrapper.encode(), models["chat"])


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_an_installed_native_engine_answers(releases, models, built_engine):
    install_and_answer(releases, built_engine.read_bytes(), models["chat"])


def test_a_second_install_downloads_nothing_and_an_upgrade_keeps_the_old_one(releases, home):
    releases.publish("b9000", {"ubuntu-x64": {}})
    assert install() == install()
    assert releases.requested.count(f"/download/{ARCHIVE}") == 1
    releases.publish("b9001", {"ubuntu-x64": {}})
    assert install().build == 9001
    assert [install(tag=tag).build for tag in ("B9000", "9000", "v1.0.0")] == [9000, 9000, 9001]
    assert not list(home.rglob("*.tar.gz"))


def test_the_home_folder_can_move(releases, home, tmp_path):
    releases.publish("b9000", {"ubuntu-x64": {}})
    installed = install()
    moved = load_settings({"STOKER_HOME": str(home.rename(tmp_path / "moved"))})
    assert Engines(moved).get(installed.name).identity == installed.identity


def test_without_a_stable_release_the_newest_with_programs_is_taken(releases):
    releases.publish("b9000", {"ubuntu-x64": {}})
    del releases.bodies["/releases/latest"]
    newest_first = (releases.release("b9001", {}), releases.bodies["/releases/tags/b9000"])
    releases.bodies["/releases"] = b"[%s,%s]" % newest_first
    assert install().build == 9000


def test_the_cuda_runtime_goes_beside_the_program(releases):
    runtime = "cudart-llama-b9000-bin-ubuntu-cuda-12.8-x64"
    extra = {f"{runtime}.tar.gz": tarball({f"{runtime}/libcudart.so.12": b"runtime"})}
    releases.publish("b9000", {"ubuntu-cuda-12.8-x64": {"devices": [RTX_4090]}}, extra)
    server = Path(install(machine(nvidia())).command[0])
    assert server.with_name("libcudart.so.12").read_bytes() == b"runtime"


def test_vulkan_is_next_when_cuda_does_not_find_the_card(releases):
    vulkan = {"devices": [RTX_4090.replace("CUDA", "Vulkan")]}
    releases.publish("b9000", {"ubuntu-cuda-12.8-x64": {}, "ubuntu-vulkan-x64": vulkan})
    reports = []
    assert install(machine(nvidia()), reports.append).name == "installed-b9000-vulkan"
    assert any("does not find the NVIDIA" in report.task for report in reports)
    assert list(listed()) == ["embedded", "installed-b9000-vulkan"]


@pytest.mark.parametrize(
    ("gpu", "message"),
    [(nvidia(driver=(11, 4)), "driver for CUDA 11.4"), (Gpu("nvidia", "card"), "nvidia-smi")],
)
def test_a_gpu_machine_gets_a_cpu_engine_only_by_asking(gpu, message, releases):
    releases.publish("b9000", {"ubuntu-x64": {}, "ubuntu-cuda-12.8-x64": {}})
    with pytest.raises(StokerError, match=f"(?s){message}.*--backend cpu"):
        install(machine(gpu))
    assert install(machine(gpu), backend="cpu").name == "installed-b9000-cpu"


def corrupt(releases):
    releases.bodies[f"/download/{ARCHIVE}"] = releases.bodies[f"/download/{ARCHIVE}"][::-1]


def drop_digest(releases):
    release = json.loads(releases.bodies["/releases/tags/b9000"])
    release["assets"][0]["digest"] = None
    releases.bodies["/releases/tags/b9000"] = json.dumps(release).encode()


def replace_with(files):
    return lambda releases: releases.release("b9000", {ARCHIVE: tarball(files)})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (corrupt, "fails its checksum"),
        (drop_digest, "cannot be verified"),
        (replace_with({"README": b""}), "holds no llama-server"),
        (replace_with({"llama-server": b"\x7fELF for another CPU"}), "does not run here"),
        (lambda releases: releases.bodies.update({"/releases/latest": b"<html>"}), "any proxy"),
        (lambda releases: releases.bodies.pop("/releases/tags/b9000"), "has no release b9000"),
        (lambda releases: releases.bodies.clear(), "lists no release"),
    ],
)
def test_a_failed_install_changes_nothing(spoil, message, releases, home):
    releases.publish("b9000", {"ubuntu-x64": {}})
    spoil(releases)
    with pytest.raises(StokerError, match=message):
        install()
    assert not [*home.glob("engines/*"), *home.glob("engine-in-use.json")]


def test_a_tag_cannot_reach_other_addresses(releases):
    assert (
        "not a release's tag" in stoker("engine", "install", "../x", status=2, env=NO_GPUS).stderr
    )
    assert releases.requested == []
