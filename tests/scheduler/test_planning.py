"""Gathering the facts. The GPU is a script that lists one."""

from dataclasses import replace

import pytest

from stoker.engine.registry import Engines
from stoker.errors import InputError
from stoker.launch.gather import plan_model
from stoker.launch.sources import resolve
from stoker.settings import load_settings
from stoker.units import GIB, MIB
from tests.support.engines import fake_server
from tests.support.planning import codes, config_for, flags_of


@pytest.fixture
def settings(models_home):
    return load_settings({"STOKER_HOME": str(models_home)})


def test_a_card_is_asked_afresh_and_its_loss_is_a_warning(models, tmp_path, monkeypatch):
    settings = load_settings()
    server = fake_server(tmp_path, devices=["CUDA0: GpuMemory (8192 MiB, 8000 MiB free)"])
    engine = Engines(settings).get(str(server))
    fake_server(tmp_path, devices=["CUDA0: GpuMemory (8192 MiB, 3072 MiB free)"])
    launch = plan_model(models["chat"], config_for(engine), engine, settings, held={"CUDA0": GIB})
    assert launch.devices[1].capacity == 4 * GIB - 512 * MIB
    monkeypatch.setenv("HIDE", "1")
    launch = plan_model(models["chat"], config_for(engine), engine, settings)
    assert len(launch.devices) == 1
    assert codes(launch)["cpu-fallback"].severity == "warning"


def test_a_models_own_settings_lie_under_the_preset_and_name_other_models(models, settings):
    engine = Engines(settings).current()
    own = {"CTX": "1024", "UBATCH": "64", "MMPROJ": "vision", "MODEL_DRAFT": "chat", "SPEC": "mtp"}
    model = replace(models["vision"], projector=None, settings=own)
    launch = plan_model(
        model, resolve(config_for(engine, preset={"CTX": "512"}), model), engine, settings
    )
    line = " ".join(flags_of(launch))
    assert "-c 512 " in line and "-b 2048 -ub 64" in line
    assert f"--mmproj {models['vision'].projector}" in line
    assert f"-md {models['chat'].weights[0]}" in line
    assert launch.use.draft > models["chat"].size
    assert launch.use.projector > models["vision"].projector.stat().st_size
    with pytest.raises(InputError, match="projector missing is not there"):
        plan_model(
            model,
            resolve(config_for(engine, preset={"MMPROJ": "missing"}), model),
            engine,
            settings,
        )
