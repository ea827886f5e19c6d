"""The workloads in a long conversation, on the real small model. No speed is asserted."""

import json
from xml.etree import ElementTree

import pytest

from tests.support.chatting import ending, piece, scripted_server
from tests.support.commands import stoker

TINY = ("--rounds", "2", "--conversation-tokens", "300", "--reply-tokens", "16")


@pytest.fixture
def weights(models):
    return models["chat"].weights[0]


@pytest.mark.full
def test_one_reading_gives_a_rounds_three_figures(weights, tmp_path):
    asked = ("--against", "llama-server", "--workload", "depth", "--output", tmp_path, "--json")
    report = json.loads(stoker("bench", weights, *asked, *TINY).stdout)
    readings, follow_ups, replies = (
        [sample["requests"][0] for series in result["series"] for sample in series["samples"]]
        for result in report["results"]
    )
    assert [r["prompt_tokens"] for r in readings] == pytest.approx([300] * 4, abs=16)
    assert all(r["cached_tokens"] < 8 for r in readings)
    assert all(24 <= r["prompt_tokens"] - r["cached_tokens"] <= 36 for r in follow_ups)
    assert replies == follow_ups
    assert {(r["reply_tokens"], r["drafted_tokens"]) for r in replies} == {(16, 0)}
    assert report["notes"] == []
    ours, theirs = (server["engine"]["kernels"] for server in report["servers"])
    assert ours == json.loads(stoker("plan", weights, "--json").stdout)["kernels"]
    assert theirs == {"name": "stock", "reason": "the engine was started bare"}
    assert report["bandwidth_at_depth"]["bytes_per_token"] > report["model"]["size"]
    assert "Decoding at 3" in stoker("bench", "--from", tmp_path / "bench.json").stdout
    assert "| A follow-up in a long conversation (" in (tmp_path / "bench.md").read_text()
    texts = set(ElementTree.parse(tmp_path / "bench.svg").getroot().itertext())
    assert {result["title"] for result in report["results"]} <= texts


@pytest.mark.full
def test_follow_ups_alone_share_one_reading(weights):
    reply = [piece("Hi"), ending(prompt_tokens=300, completion_tokens=1)]
    with scripted_server(reply, signature="other") as peer:
        asked = ("--against", f"{peer.url},label=peer", "--workload", "follow-up")
        said = stoker("bench", weights, *asked, *TINY).stderr
    chats = [request["messages"] for request in peer.requests if len(request["messages"]) > 2]
    assert [chat[:-1] for chat in chats] == [chats[0][:-1]] * 3
    assert len({chat[-1]["content"] for chat in chats}) == 3
    assert "was read once" in said
    assert "peer read more than the new question" in said
    assert "stoker read more" not in said


def test_a_conversation_that_the_model_cannot_hold_is_refused(weights):
    asked = ("--workload", "depth", "--conversation-tokens", "8150")
    assert "--conversation-tokens to 8096" in stoker("bench", weights, *asked, status=2).stderr
