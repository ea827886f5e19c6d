"""`stoker bench` on the real small model. No speed is asserted."""

import json
import socket

import psutil
import pytest

from tests.support.chatting import ending, piece, scripted_server
from tests.support.commands import stoker

TINY = ("--rounds", "2", "--reply-tokens", "8", "--prompt-words", "16")


@pytest.fixture
def weights(models):
    return models["chat"].weights[0]


@pytest.mark.full
def test_every_workload_against_the_bare_engine(weights, home, tmp_path):
    flags = ("--output", tmp_path / "out", "--", "--ctx-size", "1024")
    output = stoker("bench", weights, "--against", "llama-server", *TINY, "--json", *flags).stdout
    report = json.loads(output)
    saved = tmp_path / "out/bench.json"
    assert json.loads(stoker("bench", "--from", saved, "--json").stdout)["date"] == report["date"]
    assert "| Editing a file (2 samples) |" in saved.with_suffix(".md").read_text()
    results = {result["workload"]: result["series"] for result in report["results"]}
    assert list(results) == ["prose", "edit", "prefill", "4-clients", "first-token", "cold-start"]
    for name, (ours, theirs) in results.items():
        assert (ours["server"], theirs["server"]) == ("stoker", "llama-server")
        assert len(ours["samples"]) == len(theirs["samples"]) == (24 if "token" in name else 2)
        estimate = theirs["difference" if name in ("first-token", "cold-start") else "ratio"]
        assert estimate["low"] < estimate["value"] < estimate["high"]
    requests = results["4-clients"][0]["samples"][0]["requests"]
    assert [request["reply_tokens"] for request in requests] == [4] * 4
    assert all(request["cached_tokens"] < 8 for request in requests)
    assert report["notes"] == []
    assert [server["command"][-2:] for server in report["servers"]] == [["--ctx-size", "1024"]] * 2
    assert report["servers"][1]["engine"]["kind"] == "embedded"
    assert report["bandwidth"]["bytes_per_token"] == pytest.approx(weights.stat().st_size, rel=0.02)
    assert report["footprint"]["resident_bytes"] > 2**20
    everything = psutil.process_iter(["environ"])
    assert not [p for p in everything if (p.info["environ"] or {}).get("STOKER_HOME") == str(home)]


def test_running_peers_get_equal_fresh_prompts_in_rotating_order(weights):
    def cached_reply(request):
        counts = {"prompt_tokens": 30, "prompt_tokens_details": {"cached_tokens": 29}}
        return [piece("Hi"), ending(completion_tokens=1, **counts)]

    with scripted_server(cached_reply, signature="other") as peer:
        against = [f"--against={peer.url}/v1,model={name},label={name}" for name in "ab"]
        against[0] += ",key-env=PEER_KEY"
        env = {"PEER_KEY": "theirs", "STOKER_API_KEY": "ours"}
        result = stoker("bench", weights, *against, "--workload", "prefill", *TINY, env=env)
    turns = list(zip(peer.requests[2::2], peer.requests[3::2], strict=True))
    assert [first["model"] + second["model"] for first, second in turns] == ["ab", "ab", "ba"]
    assert all(first["messages"] == second["messages"] for first, second in turns)
    assert len({first["messages"][0]["content"] for first, _ in turns}) == 3
    assert all(request["temperature"] == 0 for request in peer.requests)
    assert set(peer.keys) == {None, "Bearer theirs"}
    rows = [line.split()[:2] for line in result.stdout.splitlines() if line.startswith("prefill")]
    assert rows == [["prefill", "stoker"], ["prefill", "a"], ["prefill", "b"]]
    assert "a reused or cut part of a prompt in prefill" in result.stderr


@pytest.mark.full
def test_ollamas_route_is_used_on_both_sides(weights):
    lines = [
        b'{"message": {"content": "Hi"}}\n',
        b'{"done": true, "prompt_eval_count": 40, "eval_count": 1}\n',
    ]
    with scripted_server(lines, signature="other") as peer:
        flags = ("--api", "ollama", "--against", f"{peer.url}/api/chat", "--workload", "prefill")
        report = json.loads(stoker("bench", weights, *flags, *TINY, "--json").stdout)
    assert [server["api"] for server in report["servers"]] == ["ollama", "ollama"]
    assert report["servers"][1]["url"] == peer.url
    ours, theirs = (
        series["samples"][0]["requests"][0] for series in report["results"][0]["series"]
    )
    assert (ours["reply_tokens"], ours["read_whole_prompt"]) == (1, True)
    assert theirs["prompt_tokens"] == 40
    assert {(r["options"]["top_k"], r["options"]["num_predict"]) for r in peer.requests} == {(1, 1)}


@pytest.mark.parametrize(
    ("status", "reply", "message"),
    [
        (401, [b'{"error": "no"}'], "key-env=VARIABLE"),
        (404, [b'{"error": "not found"}'], "model=NAME to its URL. It has: scripted"),
        (200, [piece("Hi"), ending()], "no token counts"),
    ],
)
def test_a_failing_peer_is_named_before_any_work(weights, status, reply, message):
    with scripted_server(reply, status=status) as peer:
        result = stoker("bench", weights, "--against", peer.url, status=1)
    assert message in result.stderr
    assert "cold-start" not in result.stderr


def test_an_unreachable_peer_is_named(weights):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        result = stoker("bench", weights, "--against", url, status=1)
    assert f"Nothing answers HTTP at {url}" in result.stderr


def test_a_server_that_cannot_start_is_quoted(weights):
    assert "--no-such-flag" in stoker("bench", weights, "--", "--no-such-flag", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--against", "localhost:8080"), "Give a URL such as"),
        (("--against", "http://127.0.0.1:0,colour=red"), "no option 'colour'"),
        (("--workload", "prose,poetry"), "no workload 'poetry'"),
        (("llama-server",), "Name a peer with --against"),
    ],
)
def test_wrong_usage(weights, arguments, message):
    assert message in stoker("bench", weights, *arguments, status=2).stderr


def test_only_a_chat_model_is_measured(models):
    result = stoker("bench", models["embed"].weights[0], status=2)
    assert "does not generate text" in result.stderr
