import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from stoker.engine import probe
from stoker.engine.registry import Engines
from stoker.errors import EngineError
from stoker.settings import load_settings
from tests.support.commands import stoker
from tests.support.engines import RTX_4090, fake_server, listed, write_program


@pytest.fixture
def engines():
    return Engines(load_settings())


@pytest.fixture
def probes(tmp_path, monkeypatch):
    """Counts how often a stand-in has been probed."""
    monkeypatch.setenv("RUNS", str(tmp_path / "runs"))
    return lambda: (tmp_path / "runs").read_text().count("--help")


def test_the_embedded_engine_is_in_use_at_first(engines):
    engine = engines.current()
    assert (engine.name, engine.kind, engine.backends[0]) == ("embedded", "embedded", "CPU")
    assert {"AVX2", "NEON"} & set(engine.simd)
    assert "(env: LLAMA_ARG_CTX_SIZE)" in engine.help


@pytest.mark.full
def test_add_use_list_and_remove(tmp_path):
    server = fake_server(tmp_path / "my llama/build/bin", devices=[RTX_4090])
    assert "Added mine" in stoker("engine", "add", "my llama", "Mine", cwd=tmp_path).stdout
    stoker("engine", "use", "MINE")
    header, embedded, mine = map(str.split, stoker("engine", "list").stdout.splitlines())
    assert embedded[:3] == ["embedded", "-", "embedded"]
    assert dict(zip(header, mine, strict=True)) == {
        "NAME": "mine",
        "USE": "*",
        "KIND": "added",
        "BUILD": "b7000-abcdef0",
        "KERNELS": "stock",
        "BACKENDS": "CPU,CUDA",
        "DEVICES": "CUDA0",
        "SIMD": "AVX,AVX2",
    }
    assert "is in use" in stoker("engine", "rm", "mine", status=1).stderr
    stoker("engine", "use", "embedded")
    stoker("engine", "rm", "mine")
    assert list(listed()) == ["embedded"]
    assert server.exists()


def test_stoker_engine_wins_by_name_or_path(tmp_path, engines, monkeypatch):
    engines.use(str(fake_server(tmp_path / "chosen")))
    engines.add(str(fake_server(tmp_path / "named", build=8000)), "named")
    assert engines.current().name == "added-b7000"
    for value, build in (("named", 8000), (str(fake_server(tmp_path / "x", build=9000)), 9000)):
        monkeypatch.setenv("STOKER_ENGINE", value)
        assert Engines(load_settings()).current().build == build


def test_names_are_never_overwritten(tmp_path, engines):
    first, second = (str(fake_server(tmp_path / name)) for name in "ab")
    names = [engines.add(path).name for path in (first, second, first, second)]
    assert names == ["added-b7000", "added-b7000-2"] * 2
    assert "already named" in stoker("engine", "add", second, "added-b7000", status=2).stderr
    assert engines.get("added-b7000").command == (first,)


def test_processes_that_add_at_once_lose_nothing(tmp_path):
    servers = [str(fake_server(tmp_path / str(number))) for number in range(4)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda server: stoker("engine", "add", server), servers))
    assert sorted(e["command"][0] for e in listed().values() if e["kind"] == "added") == servers


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["add", "absent"], 2, "is not a file"),
        (["add", "~nobody-at-all/x"], 2, "is not a file"),
        (["add", "."], 2, "holds no llama-server"),
        (["add", "x", "../up"], 2, "cannot name an engine"),
        (["add", "x", "Embedded"], 2, "cannot name an engine"),
        (["use", "absent"], 1, "Name one of embedded"),
        (["use", ""], 2, "holds no llama-server"),
        (["rm", ".."], 1, "No engine is named"),
        (["rm", "embedded"], 2, "part of stoker"),
    ],
)
def test_bad_input(arguments, status, message, tmp_path):
    assert message in stoker("engine", *arguments, status=status, cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#!/bin/sh\necho usage: other", "its --help does not list --model"),
        ("#!/bin/sh\necho no such option; exit 3", "status 3: no such option"),
        ("#!/bin/sh\nkill -s ILL $$", "instructions that this CPU lacks"),
        ("#!/bin/sh\necho error while loading shared libraries: libx.so; exit 127", "libx.so"),
        ("#!/bin/sh\nexec yes", "does not end"),
        ("plain text", "cannot be run"),
    ],
)
def test_what_is_not_a_working_llama_server_is_refused(text, message, tmp_path, engines):
    with pytest.raises(EngineError, match=message):
        engines.add(str(write_program(tmp_path / "program", text)))


def test_a_program_that_hangs_is_stopped(tmp_path, engines, monkeypatch):
    monkeypatch.setattr(probe, "TIMEOUT_SECONDS", 1)
    program = write_program(tmp_path / "hangs", '#!/bin/sh\necho $$ >> "$0.pids"; exec sleep 60')
    with pytest.raises(EngineError, match="does not end"):
        engines.add(str(program))
    pids = (tmp_path / "hangs.pids").read_text().split()
    assert pids
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)


def test_a_broken_engine_is_listed_and_never_replaced_silently(tmp_path, home, engines):
    server = fake_server(tmp_path / "a")
    engines.add(str(server), "damaged")
    engines.use(engines.add(str(server), "gone").name)
    server.unlink()
    (home / "engines/damaged/engine.json").write_text("{")
    report = listed()
    assert "is gone" in report["gone"]["error"]
    assert "is damaged" in report["damaged"]["error"]
    assert stoker("engine", "list").stdout.count("broken") == 2
    with pytest.raises(EngineError, match="stoker engine use embedded"):
        engines.current()
    stoker("engine", "rm", "damaged")


def test_a_record_from_a_newer_stoker_is_refused(tmp_path, home, engines):
    engines.add(str(fake_server(tmp_path)), "mine")
    (home / "engines/mine/engine.json").write_text(json.dumps({"format": 2}))
    assert "Upgrade stoker" in stoker("engine", "use", "mine", status=1).stderr


def test_the_probe_does_not_see_the_users_engine_variables(tmp_path, engines, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "nonsense")
    assert engines.get(str(fake_server(tmp_path))).build == 7000


def test_a_briefly_run_engine_gets_no_key(tmp_path, engines, monkeypatch):
    monkeypatch.setenv("STOKER_API_KEY", "secret-key")
    server = fake_server(tmp_path / "a")
    wrapper = write_program(tmp_path / "wrapper", f'#!/bin/sh\nenv >> "$0.env"; exec {server} "$@"')
    probe.run_briefly(engines.get(str(wrapper)), [["--version"]], 10, {"ASKED": "1"})
    seen = (tmp_path / "wrapper.env").read_text()
    assert "ASKED=1" in seen
    assert "secret-key" not in seen


def test_identity_follows_contents_and_the_cache_follows_files(tmp_path, engines, probes):
    server = str(fake_server(tmp_path / "a"))
    first = engines.get(server)
    assert (engines.get(server), probes()) == (first, 1)
    assert (
        engines.get(str(shutil.copytree(tmp_path / "a", tmp_path / "b"))).identity == first.identity
    )

    (tmp_path / "a/libggml-hip.so").write_text("one")
    second = engines.get(server)
    assert second.backends == ("CPU", "ROCm")
    (tmp_path / "a/libggml-hip.so").write_text("another")
    assert len({first.identity, second.identity, engines.get(server).identity}) == 3


def test_devices_are_listed_again_when_they_may_have_changed(tmp_path, engines, monkeypatch):
    server = str(fake_server(tmp_path / "a", devices=[RTX_4090]))
    (tmp_path / "a/libggml-cuda.so").touch()
    monkeypatch.setattr(probe, "_DRIVER_FILES", [str(tmp_path / "driver")])

    def finds_the_card(*, now_there):
        monkeypatch.setenv("HIDE", "" if now_there else "1")
        return bool(engines.get(server).devices)

    assert not finds_the_card(now_there=False)
    assert not finds_the_card(now_there=True)
    (tmp_path / "driver").touch()
    assert finds_the_card(now_there=True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert not finds_the_card(now_there=False)
    later = time.time() + 120
    monkeypatch.setattr(time, "time", lambda: later)
    assert finds_the_card(now_there=True)


def test_a_damaged_or_unwritable_cache_only_costs_a_probe(tmp_path, home, engines):
    server = str(fake_server(tmp_path / "a"))
    engine = engines.get(server)
    next((home / "cache/engine-probes").iterdir()).write_bytes(b"\0\xff")
    assert engines.get(server) == engine
    shutil.rmtree(home / "cache")
    (home / "cache").touch()
    assert engines.get(server) == engine
