import base64
import io
from pathlib import Path

import anthropic
import openai
import pytest
from PIL import Image

from tests.support.server import serving

TEMPLATE = Path(__file__).parents[1] / "data/tools-and-thinking.jinja"


@pytest.fixture(scope="session", params=["embedded", pytest.param("built", marks=pytest.mark.full)])
def engine_env(request, models_home):
    engine = request.getfixturevalue("built_engine") if request.param == "built" else "embedded"
    return {"STOKER_HOME": models_home, "STOKER_ENGINE": engine}


@pytest.fixture(scope="session")
def server(engine_env):
    """Every stored model, on demand."""
    with serving("--models-max", 4, env=engine_env) as running:
        yield running


@pytest.fixture(scope="session")
def tool_server(engine_env):
    """The chat model under a template that has tools and thinking."""
    flags = ("-m", "chat", "-c", 2048, "--chat-template-file", TEMPLATE, "--reasoning", "off")
    with serving(*flags, env=engine_env) as running:
        yield running


def _clients(kind, suffix):
    def client(running):
        return kind(base_url=running.url + suffix, api_key="none", max_retries=0)

    return client


@pytest.fixture(scope="session")
def openai_for():
    return _clients(openai.OpenAI, "/v1")


@pytest.fixture(scope="session")
def anthropic_for():
    return _clients(anthropic.Anthropic, "")


@pytest.fixture(scope="session")
def red_png():
    buffer = io.BytesIO()
    Image.new("RGB", (64, 64), "red").save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
