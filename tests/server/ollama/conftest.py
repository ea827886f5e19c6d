import os
import shutil

import pytest

from tests.support.ollama_cases import ORIGINS, create_derived
from tests.support.server import serving


@pytest.fixture(scope="session")
def server(models_home, tmp_path_factory):
    """The small models, and those of `DERIVED`, in a store that tests may add to."""
    home = tmp_path_factory.mktemp("ollama-api")
    shutil.copytree(models_home, home, symlinks=True, copy_function=os.link, dirs_exist_ok=True)
    variables = {"STOKER_HOME": home, "OLLAMA_ORIGINS": ORIGINS, "OLLAMA_MAX_LOADED_MODELS": 5}
    with serving(env=variables) as running:
        create_derived(running)
        yield running
