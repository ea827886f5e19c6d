import subprocess

import pytest

from tests.support.access import new_key
from tests.support.server import serving


@pytest.fixture(scope="session")
def team_home(models_home, tmp_path_factory):
    home = tmp_path_factory.mktemp("team")
    subprocess.run(["cp", "-al", models_home / "models", home], check=True)
    return home


@pytest.fixture(scope="session")
def keys(team_home):
    return {
        "admin": new_key(team_home, "admin", manages=True),
        "user": new_key(team_home, "user"),
    }


@pytest.fixture(scope="session")
def team(team_home, keys):
    """Every stored model, for the holders of keys."""
    with serving("-c", 4096, "--models-max", 3, env={"STOKER_HOME": team_home}) as server:
        yield server


@pytest.fixture(scope="session")
def unloaded(models_home):
    """For requests that must be refused before any model is loaded."""
    with serving(env={"STOKER_HOME": models_home, "STOKER_CLIENT_TIMEOUT": "1s"}) as server:
        yield server
        assert "(log: " not in server.log
