import pytest

from stoker.engine.registry import Engines
from stoker.settings import load_settings
from tests.support.planning import Planner


@pytest.fixture(scope="session")
def plan(tmp_path_factory):
    settings = load_settings({"STOKER_HOME": str(tmp_path_factory.mktemp("probe"))})
    return Planner(Engines(settings).current())
