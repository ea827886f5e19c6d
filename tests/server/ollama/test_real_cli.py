"""The real `ollama run` against stoker."""

import base64
import json
import re

import pytest

from tests.support.ollama_cases import LONG_TEXT, picture
from tests.support.requests import CAPITAL, COLOUR

pytestmark = pytest.mark.full


@pytest.fixture(scope="module", autouse=True)
def _brief_models(server):
    for name, base, limit in (("brief", "chat", 8), ("seer", "vision", 4), ("muser", "thinker", 4)):
        parameters = {"temperature": 0, "num_predict": limit}
        body = {"model": name, "from": base, "parameters": parameters, "stream": False}
        assert server.call("/api/create", body).status == 200


def test_a_prompt(ollama, server):
    assert "Paris" in ollama(server, "run", "brief", CAPITAL).stdout


def test_a_piped_prompt(ollama, server):
    assert "Paris" in ollama(server, "run", "brief", input=CAPITAL).stdout


def test_verbose_has_counts_and_rates(ollama, server):
    shown = ollama(server, "run", "--verbose", "--keepalive", "90s", "brief", CAPITAL).stderr
    assert re.search(r"^eval count: +8 token", shown, re.MULTILINE)
    assert re.search(r"^eval rate: +\d+\.\d+ tokens/s", shown, re.MULTILINE)
    assert "load duration" in shown


def test_json_format(ollama, server):
    assert ollama(server, "run", "--format", "json", "brief", CAPITAL).stdout.lstrip()[0] == "{"


def test_thinking_is_shown_or_hidden(ollama, server):
    assert ollama(server, "run", "muser", CAPITAL).stdout.startswith("Thinking...")
    assert not ollama(server, "run", "--hidethinking", "muser", CAPITAL).stdout.strip()


def test_an_embedder(ollama, server):
    assert len(json.loads(ollama(server, "run", "embed", "A cat.").stdout)) == 384
    assert len(json.loads(ollama(server, "run", "--dimensions", 8, "embed", input="A").stdout)) == 8
    refused = ollama(server, "run", "--truncate=false", "embed", LONG_TEXT, status=1)
    assert "exceeds the context length" in refused.stderr


def test_a_picture(ollama, server, tmp_path):
    path = tmp_path / "square.png"
    path.write_bytes(base64.b64decode(picture()))
    assert "red" in ollama(server, "run", "seer", f"{COLOUR} {path}").stdout.lower()


@pytest.mark.parametrize("verb", ["signin", "signout"])
def test_accounts_are_not_offered(ollama, server, verb):
    assert "not offered" in ollama(server, verb, status=1).stderr
