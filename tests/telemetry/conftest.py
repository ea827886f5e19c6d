import os
import shutil

import pytest

from tests.support.server import serving


@pytest.fixture(scope="package", params=["embedded", pytest.param("built", marks=pytest.mark.full)])
def env(request, models_home, tmp_path_factory):
    """A home of its own, so that its logs and saved conversations are these tests' alone."""
    home = tmp_path_factory.mktemp("watched")
    shutil.copytree(models_home / "models", home / "models", copy_function=os.link)
    engine = request.getfixturevalue("built_engine") if request.param == "built" else "embedded"
    return {"STOKER_HOME": home, "STOKER_ENGINE": engine, "STOKER_CONTEXT_LENGTH": 1024}


@pytest.fixture(scope="package")
def server(env):
    with serving("--models-max", 2, env=env) as running:
        yield running
