"""`stoker serve` in llama-server's place, with the real engine."""

import json
import signal
import socket
import stat
from pathlib import Path

import psutil
import pytest

from tests.support import ggufs
from tests.support.commands import stoker
from tests.support.faults import engine_that_waits_for
from tests.support.requests import user
from tests.support.server import serving, wait_until

ENDLESS = {"model": "chat", "messages": user("Count."), "ignore_eos": True, "max_tokens": 3000}
SHORT = {"model": "chat", "messages": user("Hi"), "max_tokens": 1}
CHAT = "/v1/chat/completions"


@pytest.fixture
def weights(models, tmp_path):
    path = tmp_path / "small model.gguf"
    path.symlink_to(models["chat"].weights[0])
    return path


def busy_slots(server):
    return sum(slot["is_processing"] for slot in server.call("/slots").json)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_llama_server_line(weights, tmp_path):
    flags = ("--host", "127.0.0.1", "--ctx-size", 4096, "--threads", 1, "--alias", "mine")
    env = {"LLAMA_ARG_N_PARALLEL": 2, "LLAMA_ARG_CTX_SIZE": 512, "LLAMA_API_KEY": "secret"}
    env["STOKER_ENGINE"] = engine_that_waits_for(tmp_path / "gate")
    key = {"Authorization": "Bearer secret"}
    with serving("-m", weights, *flags, "--no-mmap", "-fa", env=env, wait=False) as server:
        loading = server.call("/health")
        assert (loading.status, loading.error) == (503, "Loading model")
        (tmp_path / "gate").touch()
        wait_until(lambda: server.call("/health").status == 200)
        assert server.call(CHAT, SHORT).status == 401
        assert server.call("/props", headers={"X-Api-Key": "wrong"}).status == 401
        assert server.call(CHAT, SHORT | {"model": "gpt-4o"}, key).json["model"] == "mine"
        props = server.call("/props", headers={"X-Api-Key": "secret"}).json
        assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (2, 2048)
        assert props["model_alias"] == "mine"
        assert [m["id"] for m in server.call("/v1/models", headers=key).json["data"]] == ["mine"]
        (engine,) = server.engines()
        assert "secret" not in repr((engine.cmdline(), engine.environ(), server.log))
        assert engine.net_connections("inet") == []
        folder = Path(engine.cmdline()[-1]).parent
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_variables_of_older_engines_apply_and_yield_to_flags(weights):
    env = {"LLAMA_ARG_NO_MMAP": 1, "LLAMA_ARG_HF_REPO": "some/other", "HF_HUB_OFFLINE": 1}
    args = json.loads(stoker("plan", weights, "--json", env=env).stdout)["args"]
    assert args[args.index("-m") + 1] == str(weights)
    assert args[args.index("--load-mode") + 1] == "none"


def test_mmproj(models):
    vision = models["vision"]
    with serving("-m", vision.weights[0], "--mmproj", vision.projector, "-c", 512) as server:
        assert server.call("/props").json["modalities"]["vision"]


@pytest.mark.parametrize("fields", [{"stream": True}, {}, {"logprobs": True}])
def test_a_client_that_leaves_stops_its_generation(weights, fields):
    # With drafts, logprobs would run on a second engine, whose slots are not listed.
    drafts = ("--spec-type", "none") if "logprobs" in fields else ()
    with serving("-m", weights, "-c", 4096, *drafts) as server:
        body = json.dumps(ENDLESS | fields).encode()
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as client:
            client.sendall(head.encode() + body)
            wait_until(lambda: busy_slots(server))
        wait_until(lambda: not busy_slots(server))
        assert "cancel task" in server.engine_log


def test_no_engine_outlives_a_killed_server(weights):
    with serving("-m", weights, "-c", 512) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        folder = Path(server.engines()[0].cmdline()[-1]).parent
        server.process.kill()
        wait_until(lambda: all(map(is_gone, children)), 10)
        assert not folder.exists()


def test_a_crash_ends_the_stream_with_an_error_and_the_model_comes_back(weights):
    with serving("-m", weights, "-c", 4096) as server:
        with server.open(CHAT, ENDLESS | {"stream": True}) as stream:
            stream.readline()
            server.engines()[0].kill()
            last_line = stream.read().decode().strip().splitlines()[-1]
        assert "killed by SIGKILL" in json.loads(last_line[6:])["error"]["message"]
        assert server.call(CHAT, SHORT).status == 200


def test_sigterm_ends_open_streams_with_an_error(weights):
    with serving("-m", weights, "-c", 4096) as server:
        (engine,) = server.engines()
        with server.open(CHAT, ENDLESS | {"stream": True}) as stream:
            stream.readline()
            server.process.send_signal(signal.SIGTERM)
            last_line = stream.read().decode().strip().splitlines()[-1]
        assert "shutting down" in json.loads(last_line[6:])["error"]["message"]
        assert server.process.wait(20) == 0
        assert is_gone(engine)


@pytest.mark.full
def test_a_failed_load_gives_the_engines_reason(weights, tmp_path):
    unknown = tmp_path / "unknown.gguf"
    unknown.write_bytes(weights.read_bytes().replace(b"llama", b"lluma", 1))
    assert "unknown model architecture: 'lluma'" in stoker("serve", "-m", unknown, status=1).stderr
    stoker("import", unknown, "odd")
    with serving() as server:
        reply = server.call(CHAT, SHORT | {"model": "odd"})
        assert (reply.status, "'lluma'" in reply.error) == (500, True)
        assert "stoker engine install" in reply.error


def test_a_failed_load_says_when_the_engine_is_older_than_the_file(tmp_path):
    metadata = {"general.architecture": "llama", "llama.context_length": 2048}
    (tmp_path / "new.gguf").write_bytes(ggufs.gguf(metadata, [("token_embd.weight", 99)]))
    said = " ".join(stoker("serve", "-m", tmp_path / "new.gguf", status=1).stderr.split())
    assert "older than the model's file. It does not know the tensor type 99." in said
    assert "stoker engine install" in said


def test_models_load_on_demand_make_room_and_expire(models_home):
    env = {"STOKER_HOME": models_home, "STOKER_KEEP_ALIVE": "2s"}
    with serving("--models-max", 1, "-c", 512, env=env) as server:
        assert server.engines() == []
        assert server.call(CHAT, SHORT).status == 200
        (first,) = server.engines()
        assert server.call("/v1/embeddings", {"model": "embed", "input": "Hi"}).status == 200
        assert is_gone(first)
        wait_until(lambda: server.call("/props?model=embed&autoload=false").status == 400, 30)
        wait_until(lambda: not server.engines(), 30)


def test_origins_and_hosts():
    with serving(env={"STOKER_ORIGINS": "https://*.example.org"}) as server:
        for origin in ("http://localhost:3000", "https://app.example.org", "app://obsidian.md"):
            reply = server.call("/v1/models", headers={"Origin": origin}, method="OPTIONS")
            assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (200, origin)
        for origin in ("https://example.com", "http://localhost.example.com", "null"):
            assert server.call("/v1/models", headers={"Origin": origin}).status == 403
        assert server.call("/v1/models", headers={"Host": "rebound.example.com"}).status == 403
        assert server.call("/v1/models", headers={"Host": "[::1]:11434"}).status == 200


def test_prefix_and_key_file(tmp_path):
    keys = tmp_path / "keys.txt"
    keys.write_text("# team\r\n\r\none\r\ntwo \r\n", encoding="utf-16", newline="")
    with serving("--api-key-file", keys, "--api-prefix", "/llm", health="/llm/health") as server:
        statuses = [
            server.call("/llm/models", headers={"X-Api-Key": key}).status
            for key in ("one", "two", "# team", "")
        ]
        assert statuses == [200, 200, 401, 401]


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = stoker("serve", "--port", taken.getsockname()[1], status=1)
    assert "already in use" in result.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--ctx-sise", "1"], "Did you mean --ctx-size?"),
        (["--ctx-size", "8k"], "whole number"),
        (["--ctx-size", "-1"], "whole number"),
        (["--ctx-size"], "needs a value"),
        (["--port", "70000"], "from 0 to 65535"),
        (["model.gguf"], "use -m model.gguf"),
        (["-m", ""], "-m is empty"),
        (["--temp", "abc"], "Give a number"),
        (["--alias", "a"], "-m or -hf"),
        (["--api-key", ""], "let everyone in"),
        (["--tools", "all"], "files or network"),
        (["--ssl-key-file", "k"], "needs both"),
        (["-m", "missing.gguf"], "missing.gguf"),
    ],
)
def test_wrong_usage(words, cause, models_home):
    result = stoker("serve", *words, status=2, env={"STOKER_HOME": models_home}, timeout=60)
    assert cause in result.stderr
