"""`stoker run` beside the real `ollama run`, and with a real registry."""

import re

import pytest

from tests.support.commands import stoker
from tests.support.ollama import real_ollama
from tests.support.server import serving

pytestmark = pytest.mark.full

MODELFILE = '''FROM {weights}
TEMPLATE """{{{{ range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""
SYSTEM Answer in one sentence.
MESSAGE user What is the capital of Spain?
MESSAGE assistant The capital of Spain is Madrid.
PARAMETER temperature 0
# Ollama 0.24 has 1.1 for its default; later ones, and stoker, have 1.
PARAMETER repeat_penalty 1
PARAMETER num_predict 7
'''


def test_a_model_of_ollamas_answers_the_same_in_both_programs(models, ollama, tmp_path):
    (tmp_path / "Modelfile").write_text(MODELFILE.format(weights=models["chat"].weights[0]))
    command = ("run", "tutor", "And of Italy?", "--verbose", "--nowordwrap", "--keepalive", "1m")
    with real_ollama(tmp_path / "store") as server:
        ollama(server, "create", "tutor", cwd=tmp_path)
        theirs = ollama(server, *command)
    ours = stoker(*command, env={"OLLAMA_MODELS": tmp_path / "store"})
    assert ours.stdout.strip() == theirs.stdout.strip() == "The capital of Italy is Rome."
    for pattern in (r"(?:total|load|prompt eval|eval) \w+: +", r"prompt eval count: +\d+"):
        assert re.findall(pattern, ours.stderr) == re.findall(pattern, theirs.stderr)


def test_a_missing_model_is_pulled_here_or_by_the_server_that_is_named(models, registry, tmp_path):
    name = registry.publish("me/embed", {"model": models["embed"].weights[0].read_bytes()})
    command = ("run", name, "Hello", "--insecure")
    with serving(env={"STOKER_HOME": tmp_path / "server"}) as server:
        served = stoker(*command, "--host", server.url)
        assert [model["name"] for model in server.call("/api/tags").json["models"]] == [name]
    assert name not in stoker("list").stdout
    private = stoker(*command)
    assert name in stoker("list").stdout
    assert served.stdout == private.stdout != ""
    assert all("pulling manifest" in result.stderr for result in (served, private))
