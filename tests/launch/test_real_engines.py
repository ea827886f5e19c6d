"""Plans that an engine would reject as written, launched on engines of different ages."""

import json
import re
import subprocess

import pytest

from stoker.engine.registry import Engines
from stoker.errors import InputError
from stoker.settings import load_settings
from tests.support.commands import stoker
from tests.support.conda import conda_program
from tests.support.golden import golden, needs_golden
from tests.support.planning import DENSE_8B, Planner, computer, flags_of
from tests.support.server import serving

SECRET = "xylophone quokka"


@pytest.fixture(scope="session")
def older_engine():
    """conda-forge's build 9222, which has neither --load-mode nor a trace level."""
    return conda_program("llama-server", "llama.cpp", "9222")


@pytest.fixture(
    params=[
        "embedded",
        pytest.param("built_engine", marks=pytest.mark.full),
        pytest.param("older_engine", marks=pytest.mark.full),
    ]
)
def env(request, models_home):
    engine = "embedded" if request.param == "embedded" else request.getfixturevalue(request.param)
    return {"STOKER_HOME": models_home, "STOKER_ENGINE": engine}


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("lines", "spellings"),
    [
        ("EXTRA_ARGS=--load-mode=mlock", ("--load-mode mlock", "--mlock --no-mmap")),
        ("REASONING=deepseek\nHOST=0.0.0.0\nNGL=all", ("--reasoning-format deepseek",)),
        ("REASONING=On\nKV_TYPE=Q8_0\nEXTRA_ARGS=--ctx_size=512 -fa", ("--reasoning on",)),
    ],
)
def test_a_preset_launches_as_planned_and_no_prompt_is_logged(env, tmp_path, lines, spellings):
    preset = tmp_path / "preset.env"
    preset.write_text(f"MODEL=chat\nCTX=1024\n{lines}\n")
    planned = json.loads(stoker("plan", "--preset", preset, "--json", env=env).stdout)["args"]
    assert any(spelling in " ".join(planned) for spelling in spellings)
    with serving("--preset", preset, "--host", "127.0.0.1", env=env) as server:
        body = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 2}
        assert server.call("/v1/chat/completions", body).json["usage"]["completion_tokens"] == 2
        launched = " ".join(server.engines()[0].cmdline())
    assert any(spelling in launched for spelling in spellings)
    assert "0.0.0.0" not in launched
    logs = [path.read_text() for path in (env["STOKER_HOME"] / "logs").glob("launch-*.log")]
    assert logs
    assert not any("quokka" in log for log in logs)


@needs_golden
@pytest.mark.full
@pytest.mark.timeout(3600)
def test_each_of_lokis_presets_is_refused_by_name_or_passes_the_engines_parser(env):
    engine = Engines(load_settings({name: str(value) for name, value in env.items()})).current()
    plan, accepted = Planner(engine), 0
    for preset in golden()["presets"]:
        try:
            words = flags_of(plan(DENSE_8B, computer(64), "", preset))
        except InputError as error:
            assert re.search("which the engine lacks|has no flag --spec-synth", str(error))
            continue
        result = subprocess.run([*engine.command, *words, "--version"], capture_output=True)
        # The engine knows a device's name only where that device is present.
        assert result.returncode == 0 or "attn=CUDA1" in words, (preset, result.stderr)
        accepted += 1
    assert accepted > 100


@pytest.mark.full
def test_a_flag_newer_than_the_engine_is_refused_by_name(older_engine, models_home):
    env = {"STOKER_HOME": models_home, "STOKER_ENGINE": older_engine}
    result = stoker("plan", "chat", "--kv-unified-per-slot", 512, env=env, status=2)
    assert "has no flag --kv-unified-per-slot" in result.stderr


def test_the_command_refuses_what_cannot_fit_unless_the_guard_is_off(models_home):
    env = {"STOKER_HOME": models_home, "STOKER_MAX_MEMORY": "100M"}
    assert "STOKER_MAX_MEMORY" in stoker("run", "chat", "Hi", env=env, status=1).stderr
    with serving("-m", "chat", env=env | {"STOKER_LOAD_GUARD": "off"}) as server:
        assert server.call("/completion", {"prompt": "One", "n_predict": 1}).status == 200
        assert "The load guard is off" in server.log
