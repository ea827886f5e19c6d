"""`stoker key`, and what running servers make of its file."""

import contextlib
import json
import stat
from concurrent.futures import ThreadPoolExecutor

import anthropic
import ollama
import openai
import pytest

from stoker.errors import InputError, StokerError
from stoker.kvcache.callers import label_of
from stoker.server.access import Quotas
from stoker.server.errors import QuotaError
from stoker.server.keys import KeyOwner, Keyring
from tests.support.access import CHATS, bearer, chat_for, key_file, new_key, refusal
from tests.support.commands import stoker
from tests.support.requests import user
from tests.support.server import serving, wait_until

TAGS = "/api/tags"
CHAT = CHATS[0]


def test_a_running_server_obeys_keys_as_they_come_and_go(home):
    with serving("--log-jsonl") as server:
        assert server.call(TAGS).status == 200
        key = stoker("key", "create", "ana", "--rate", 30).stdout.strip()
        assert server.call(TAGS).status == 401
        assert server.call("/stoker/key", headers=bearer(key)).json["rate"] == 30
        assert "STOKER_API_KEY" in stoker("ps", env={"STOKER_HOST": server.url}, status=1).stderr

        listed = stoker("key", "list", "--json").stdout
        [entry] = json.loads(listed)["keys"]
        assert (entry["name"], entry["manages"], entry["concurrency"]) == ("ana", False, None)
        path = key_file(home).path
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert '"key": "ana"' in server.log
        assert key not in listed + path.read_text() + server.log

        assert "the last key" in stoker("key", "revoke", "ana").stderr
        assert [server.call(TAGS, headers=h).status for h in (bearer(key), {})] == [401, 401]
        path.unlink()
        assert server.call(TAGS).status == 401


def test_the_table_and_wrong_usage(home):
    new_key(home, "Ana", manages=True, concurrency=2)
    name, _, may, rate, concurrency, *_ = stoker("key", "list").stdout.splitlines()[1].split()
    assert (name, may, rate, concurrency) == ("Ana", "manage", "-", "2")
    assert "stoker key list" in stoker("key", "revoke", "bob", status=1).stderr
    for name in ("ana", "", "a b", "../a", "a\n", "\x1b[2J", "a" * 65):
        with pytest.raises(InputError):
            new_key(home, name)


def test_keys_that_are_made_at_once_are_all_kept(home):
    with ThreadPoolExecutor(8) as threads:
        made = list(threads.map(lambda n: new_key(home, f"k{n}"), range(8)))
    ring = Keyring((), key_file(home))
    assert len({ring.holder([key]).owner for key in made}) == 8


@pytest.mark.full
def test_a_damaged_file_lets_nobody_in_and_is_not_overwritten(home):
    key, path = new_key(home, "ana"), key_file(home).path
    whole = path.read_bytes()
    with serving("--api-key", "given") as server:
        path.write_bytes(whole[:-20])
        for headers in ({}, bearer(key)):
            assert "cannot read its keys" in refusal(server.call(TAGS, None, headers), TAGS, 503)
        assert server.call(TAGS, headers=bearer("given")).status == 200
        assert server.log.count(f"Cannot read the keys in {path}") == 1
        for command in (("key", "create", "bob"), ("serve",)):
            assert str(path) in stoker(*command, status=1, timeout=60).stderr
        assert path.read_bytes() == whole[:-20]
        path.write_bytes(whole)
        assert server.call(TAGS, headers=bearer(key)).status == 200


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "binary": lambda path: path.write_bytes(bytes(range(256))),
    "no keys": lambda path: path.write_text('{"format": 1}'),
    "nested": lambda path: path.write_text('{"format": 1, "a": ' + "[" * 100_000),
    "newer": lambda path: path.write_text('{"format": 2, "keys": []}'),
    "a folder": lambda path: path.mkdir(),
    "a link to nothing": lambda path: path.symlink_to("absent"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_no_damage_opens_a_server(home, damage):
    file = key_file(home)
    ring = Keyring((), file)
    file.path.parent.mkdir(parents=True, exist_ok=True)
    DAMAGE[damage](file.path)
    with pytest.raises(StokerError, match="cannot read its keys"):
        ring.holder([""])
    with pytest.raises(StokerError, match=r"keys\.json"):
        Keyring((), file)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_that_an_editor_saved(home, encoding):
    key, file = new_key(home, "zoë"), key_file(home)
    file.path.write_text(file.path.read_text() + "\n\n", encoding=encoding, newline="\r\n")
    assert Keyring((), file).holder([key]).name == "zoë"


def test_giving_a_stored_key_to_the_server_lifts_none_of_its_limits(home):
    key = new_key(home, "ana", rate=1)
    assert Keyring([key], key_file(home)).holder([key]).rate == 1
    key_file(home).revoke("ana")
    assert Keyring([key], key_file(home)).holder([key]) is None


def test_an_open_server_beyond_loopback_warns():
    # 127.1 is loopback to the kernel, but not to stoker.
    with serving("--host", "127.1") as server:
        assert server.call(TAGS).status == 200
        assert "WARNING This server needs no key, so anyone who can reach 127.1" in server.log


def test_a_key_that_only_infers_cannot_unload_or_pin(team, keys):
    inferring, managing = bearer(keys["user"]), bearer(keys["admin"])
    reply = team.call("/api/chat", chat_for("/api/chat", keep_alive=0), inferring)
    assert (reply.status, reply.headers["X-Stoker-Ignored"]) == (200, "keep_alive")
    unload = {"model": "chat", "keep_alive": 0}
    for path in ("/api/generate", "/api/chat"):
        assert "--manage" in refusal(team.call(path, unload, inferring), path, 403)
    assert len(team.call("/api/ps", headers=inferring).json["models"]) == 1
    slots = team.call("/slots?model=chat", headers=managing).json
    assert {"id", "is_processing"} <= slots[0].keys()
    assert not any("params" in slot for slot in slots)


def test_a_key_that_only_infers_learns_nothing_of_the_conversations_of_others(team, keys):
    headers = bearer(keys["admin"]) | {"X-Stoker-Conversation": "diary", "X-Request-Id": "tuesday"}
    assert team.call(CHAT, chat_for(CHAT, messages=user("marmalade")), headers).status == 200
    owner = team.call("/stoker/key", headers=headers).json["owner"]
    private = ("marmalade", "diary", label_of("diary"), "tuesday", "admin", owner)
    for path in ("/metrics", "/metrics?model=chat", "/stoker/activity", "/stoker/ps", "/api/ps"):
        reply = team.call(path, headers=bearer(keys["user"]))
        assert "chat" in reply.text, path
        assert not [word for word in private if word in reply.text], path


@pytest.mark.full
def test_revoking_a_key_deletes_its_conversations(team, team_home, keys):
    env = {"STOKER_HOME": team_home}

    def saved():
        return len(json.loads(stoker("cache", "list", "--json", env=env).stdout)["snapshots"])

    before = saved()
    long = chat_for(CHAT, messages=user("Count the sheep. " * 300))
    assert team.call(CHAT, long, bearer(new_key(team_home, "leaver"))).status == 200
    assert team.call("/stoker/stop", {"model": "chat"}, bearer(keys["admin"])).status == 200
    assert wait_until(saved) == before + 1
    stoker("key", "revoke", "leaver", env=env)
    assert saved() == before


def test_real_clients_meet_the_rate_limit(team, team_home):
    key = new_key(team_home, "hasty", rate=3)
    gpt = openai.OpenAI(base_url=f"{team.url}/v1", api_key=key, max_retries=0)
    claude = anthropic.Anthropic(base_url=team.url, api_key=key, max_retries=0)
    llama = ollama.Client(team.url, headers=bearer(key))
    asks = {
        openai.RateLimitError: lambda: gpt.chat.completions.create(**chat_for(CHAT)),
        anthropic.RateLimitError: lambda: claude.messages.create(**chat_for(CHAT)),
        ollama.ResponseError: lambda: llama.chat(**chat_for("/api/chat")),
    }
    assert [ask().model for ask in asks.values()] == ["chat"] * 3
    for error, ask in asks.items():
        with pytest.raises(error, match="rate limit is 3 a minute"):
            ask()
    for path in CHATS:
        reply = team.call(path, chat_for(path), bearer(key))
        assert f"in {reply.headers['Retry-After']} s" in refusal(reply, path, 429)
    assert llama.list().models


def test_a_stream_counts_against_concurrency_until_its_client_leaves(team, team_home, keys):
    headers = bearer(new_key(team_home, "single", concurrency=1))
    endless = chat_for(CHAT, stream=True, ignore_eos=True, max_tokens=4000)
    tokenize = ("/tokenize", {"model": "chat", "content": "Hi"})
    with team.open(CHAT, endless, headers) as stream:
        stream.readline()
        reply = team.call(*tokenize, headers)
        assert "concurrency limit is 1" in refusal(reply, "/tokenize", 429)
        assert reply.headers["Retry-After"] == "1"
        assert team.call(*tokenize, bearer(keys["user"])).status == 200
    wait_until(lambda: team.call(*tokenize, headers).status == 200)


def test_the_rate_is_over_any_minute_and_refusals_do_not_count():
    quotas, waits = Quotas(), []
    for now in (0, 50, 55, 59.5, 60, 61, 110):
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(quotas.counted(KeyOwner("ana", rate=2), now))
                waits.append(0)
            except QuotaError as error:
                waits.append(error.seconds)
    assert waits == [0, 0, 5, 1, 0, 49, 0]
