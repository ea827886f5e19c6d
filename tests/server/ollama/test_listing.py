"""What /api/ps says of a model on a GPU, which the machines that run the tests may lack."""

from types import SimpleNamespace

import pytest

from stoker.engine.info import RAM
from stoker.launch.config import ModelConfig
from stoker.server.catalog import Router
from stoker.server.config import ServeConfig
from stoker.server.ollama.listing import _loaded
from stoker.settings import load_settings
from stoker.telemetry.reports import ModelStatus


@pytest.mark.parametrize(("is_fully_offloaded", "size_vram"), [(True, 100), (False, 83)])
def test_only_a_fully_offloaded_model_is_all_in_vram(is_fully_offloaded, size_vram):
    settings = load_settings()
    services = SimpleNamespace(
        catalog=Router(ServeConfig(settings, None, ModelConfig())), settings=settings
    )
    memory = {RAM: 17, "CUDA0": 83}
    status = ModelStatus("any", "id", "loaded", memory, is_fully_offloaded=is_fully_offloaded)
    row = _loaded(services, status)
    assert (row.size, row.size_vram) == (100, size_vram)
