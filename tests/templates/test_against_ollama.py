import json
import random

import pytest

from stoker.gguf.model import model_facts
from stoker.models.model import ModelfileInstructions
from stoker.templates.choice import capabilities, choose
from tests.support.server import serving
from tests.templates import generating
from tests.templates.cases import FAMILIES, cases, rendered
from tests.templates.oracle import RECORDED, Oracle, consulting


@pytest.fixture(scope="module")
def oracle(models):
    with consulting(models["chat"].weights[0]) as oracle:
        yield oracle


def test_renders_what_was_recorded_and_fails_where_ollama_failed():
    found = {name: rendered(*case) for name, case in cases().items()}
    assert found == json.loads(RECORDED.read_text("utf-8"))


@pytest.mark.full
def test_the_recording_is_what_ollama_renders(oracle):
    found = {name: oracle.rendered(*case) for name, case in cases().items()}
    assert found == json.loads(RECORDED.read_text("utf-8"))


@pytest.mark.full
def test_the_server_renders_what_was_recorded(models):
    with serving() as server:
        stoker = Oracle(server, models["chat"].weights[0])
        found = {name: stoker.rendered(*case) for name, case in cases().items()}
    assert found == json.loads(RECORDED.read_text("utf-8"))


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_families_on_generated_chats(oracle, models, family):
    source, rng = FAMILIES[family], random.Random(family)
    header = model_facts(models["chat"].weights)
    choice = choose(ModelfileInstructions(source), header, None)
    assert [*capabilities(choice, header, False)] == oracle.capabilities(source)
    for chat in (generating.chat(rng) for _ in range(20)):
        assert rendered(source, chat) == oracle.rendered(source, chat) is not None, chat


@pytest.mark.full
def test_generated_templates(oracle):
    for seed in range(150):
        source, chats = generating.seeded(seed)
        for chat in chats:
            assert rendered(source, chat) == oracle.rendered(source, chat) is not None, seed
