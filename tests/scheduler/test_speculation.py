"""Drafts on real engines: they are accepted, and change nothing in a reply."""

import json
import shlex
import sys

import gguf
import pytest

from tests.support.commands import stoker
from tests.support.requests import user
from tests.support.server import serving, wait_until
from tests.support.tiny_models import write_tiny_model

CHAT = "/v1/chat/completions"
SOURCE = '''\
def read_scores(path):
    """Read one score from each line of the file."""
    scores = []
    with open(path) as file:
        for line in file:
            scores.append(float(line))
    return scores
'''
ASKED = user(f"```python\n{SOURCE}```\nRename read_scores to load_scores. Give the whole file.")
BEGUN = {"role": "assistant", "content": "```python\ndef load_scores(path):"}
EDIT = {"messages": [*ASKED, BEGUN], "temperature": 0, "max_tokens": 44, "cache_prompt": False}
# In a longer cache, attention rounds a batch differently from one token, and sampling shows that.
SHORT = 512


@pytest.fixture(scope="module")
def drafting(models_home):
    with serving("-m", "chat", "-c", SHORT, env={"STOKER_HOME": models_home}) as server:
        yield server


@pytest.fixture(scope="module")
def plain(models_home):
    env = {"STOKER_HOME": models_home, "STOKER_SPEC": "off"}
    with serving("-m", "chat", "-c", SHORT, env=env) as server:
        yield server


def accepted(reply):
    return reply["timings"].get("draft_n_accepted", 0)


def logprobs(reply):
    return [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]


def notes(server):
    (model,) = server.call("/stoker/ps").json["models"]
    return {note["code"]: note["text"] for note in model["notes"]}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"max_tokens": 13},
        {"stop": ["of the file"]},
        {"temperature": 0.7, "seed": 5},
        {"messages": ASKED, "grammar": f"root ::= {json.dumps(SOURCE)}"},
    ],
)
def test_drafts_are_accepted_and_change_nothing(drafting, plain, fields):
    ours, theirs = (server.call(CHAT, EDIT | fields).json for server in (drafting, plain))
    assert (accepted(ours) > 0, accepted(theirs)) == (True, 0)
    assert ours["choices"] == theirs["choices"]
    assert ours["usage"] == theirs["usage"]


def test_probabilities_are_right_and_cost_other_requests_nothing(models_home, plain):
    asking = EDIT | {"logprobs": True, "top_logprobs": 2}
    env = {"STOKER_HOME": models_home, "STOKER_KEEP_ALIVE": "2s"}
    with serving("-m", "chat", "-c", 1024, env=env) as server:
        usual = server.engines()
        assert max(logprobs(server.call(CHAT, asking | {"max_tokens": 2}).json)) < 0
        assert server.engines() == usual
        ours = logprobs(server.call(CHAT, asking).json)
        assert "speculation-paused" not in notes(server)
        assert accepted(server.call(CHAT, EDIT | {"max_tokens": 16}).json) > 0
        assert max(ours) < 0, "a drafted token would be reported as certain"
        # What other slots hold moves a prompt's cells, and so the rounding.
        assert ours == pytest.approx(logprobs(plain.call(CHAT, asking).json), abs=0.15)
        wait_until(lambda: server.engines() == usual)
        assert server.log.count("Loaded chat") == 2


def test_without_room_for_two_engines_drafts_pause_and_come_back(tmp_path):
    model = write_tiny_model("gemma3", tmp_path / "tiny.gguf")
    repeat = {"prompt": "abcdefgh" * 4, "grammar": 'root ::= "abcdefgh"', "n_predict": 8}
    env = {"STOKER_MAX_LOADED_MODELS": 1, "STOKER_KEEP_ALIVE": "2s"}
    with serving("-m", model, "-c", 512, env=env) as server:
        assert accepted(server.call("/completion", repeat).json) > 0
        for _ in range(2):
            tokens = server.call("/completion", repeat | {"n_probs": 1}).json
            assert all(token["logprob"] < 0 for token in tokens["completion_probabilities"])
            assert accepted(server.call("/completion", repeat).json) == 0
        assert "speculation-paused" in notes(server)
        wait_until(lambda: accepted(server.call("/completion", repeat).json) > 0)
        assert "speculation-paused" not in notes(server)
        assert (server.log.count("Loaded "), len(server.engines())) == (3, 1)


def test_a_query_that_could_be_drafted_is_ranked_by_its_real_likelihood(drafting, plain):
    query = "the old river runs past a green hill where sheep and goats eat all day"
    body = {"query": query, "documents": [query]}
    ours, theirs = (s.call("/v1/rerank", body).json["results"][0] for s in (drafting, plain))
    assert ours["relevance_score"] == pytest.approx(theirs["relevance_score"], abs=0.002)


@pytest.mark.full
def test_a_newer_engine_drafts_and_reports_probabilities(models_home, built_engine, plain):
    env = {"STOKER_HOME": models_home, "STOKER_ENGINE": built_engine}
    with serving("-m", "chat", "-c", 1024, env=env) as server:
        reply = server.call(CHAT, EDIT | {"logprobs": True}).json
        assert accepted(reply) > 0
        body = {"prompt": SOURCE * 2, "n_predict": 20, "n_probs": 2, "post_sampling_probs": True}
        tokens = server.call("/completion", body).json["completion_probabilities"]
        assert all(token["top_probs"] for token in tokens)
        assert accepted(server.call(CHAT, EDIT | {"logprobs": True}).json) > 0
    undrafted = plain.call(CHAT, EDIT | {"logprobs": True}).json
    assert logprobs(reply) == pytest.approx(logprobs(undrafted), abs=0.15)


@pytest.mark.full
def test_a_request_can_turn_it_off_for_itself(models_home):
    with serving(env={"STOKER_HOME": models_home, "OLLAMA_CONTEXT_LENGTH": 512}) as server:
        for options, drafts in (({}, True), ({"draft_num_predict": 0}, False), ({}, True)):
            body = EDIT | {"model": "chat", "max_tokens": 16, "options": options}
            assert bool(accepted(server.call(CHAT, body).json)) == drafts


def test_a_named_draft_model_drafts(models):
    weights = models["chat"].weights[0]
    with serving("-m", weights, "-md", weights, "-c", 512) as server:
        reply = server.call(CHAT, {"messages": user("Hi"), "temperature": 0, "max_tokens": 8}).json
    assert accepted(reply) > 0


def test_a_draft_model_of_another_vocabulary_is_dropped(models):
    chat, other = (models[name].weights[0] for name in ("chat", "embed"))
    with serving("-m", chat, "-md", other, "-c", 512) as server:
        assert "n-grams only" in notes(server)["speculation-failed"]
        assert accepted(server.call(CHAT, EDIT).json) > 0


@pytest.mark.full
def test_a_launch_that_fails_with_it_goes_on_without_and_remembers(models, tmp_path):
    engine, refusals = tmp_path / "llama-server", tmp_path / "refusals"
    engine.write_text(
        '#!/bin/sh\ncase "$*" in *--spec-type*)\n'
        f"echo >> {shlex.quote(str(refusals))}; echo 'error: no drafts here'; exit 1;; esac\n"
        f'exec {shlex.quote(sys.executable)} -m stoker.engine.embedded "$@"\n'
    )
    engine.chmod(0o755)
    weights, env = models["chat"].weights[0], {"STOKER_ENGINE": engine}
    with serving("-m", weights, "-c", 512, env=env) as server:
        assert server.call(CHAT, EDIT | {"max_tokens": 2}).status == 200
        assert "no drafts here" in notes(server)["speculation-failed"]
        assert "Speculation is off" in server.log
        assert "Speculation is off" in stoker("ps", env={"STOKER_HOST": server.url}).stderr
    assert "Speculation is off" in stoker("run", weights, "Say hi.", env=env).stderr
    assert (
        "--spec-type" not in json.loads(stoker("plan", weights, "--json", env=env).stdout)["args"]
    )
    assert refusals.read_text() == "\n"


@pytest.mark.full
def test_a_restored_conversation_is_drafted_for(models):
    rules = {"role": "system", "content": "Keep every comment and the order of the lines. " * 35}
    body, replies = EDIT | {"messages": [rules, *ASKED, BEGUN], "cache_prompt": True}, []
    for calls in (2, 1):
        with serving("-m", models["chat"].weights[0], "-c", 1024) as server:
            replies += [server.call(CHAT, body).json for _ in range(calls)]
    _, resident, restored = replies
    assert restored["timings"]["cache_n"] > 350
    assert accepted(restored) == accepted(resident) > 0
    assert restored["choices"] == resident["choices"]


def test_a_twin_takes_over_the_keep_alive_and_the_adapters_scales(tmp_path):
    stoker("import", write_tiny_model("gemma3", tmp_path / "tiny.gguf"), "tiny")
    writer = gguf.GGUFWriter(adapter := tmp_path / "adapter.gguf", "gemma3")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    body = {"model": "tiny", "prompt": "abc", "n_predict": 8}
    with serving("-c", 512, "--lora", adapter, env={"STOKER_MAX_LOADED_MODELS": 1}) as server:
        server.call("/completion", body | {"keep_alive": -1})
        server.call("/lora-adapters?model=tiny", [{"id": 0, "scale": 0.5}])
        server.call("/completion", body | {"n_probs": 1})
        assert "speculation-paused" in notes(server)
        assert server.call("/lora-adapters?model=tiny").json[0]["scale"] == 0.5
        assert server.call("/api/ps").json["models"][0]["expires_at"] > "2200"
