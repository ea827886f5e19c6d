"""What a request's keep_alive and options do to a real engine."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.requests import user
from tests.support.server import serving, wait_until


@pytest.fixture(scope="module")
def shared(models_home):
    with serving(env={"STOKER_HOME": models_home}) as server:
        yield server


@pytest.fixture
def server(shared):
    shared.call("/stoker/stop", {"model": "chat"})
    return shared


def ask(server, keep_alive=None, **options):
    body = {"model": "chat", "prompt": "Hi", "stream": False, "keep_alive": keep_alive}
    reply = server.call("/api/generate", body | {"options": {"num_predict": 1, **options}})
    assert reply.status == 200, reply.text


def loads(server):
    return server.log.count("Loaded ")


def loaded(server):
    return [m for m in server.call("/stoker/ps").json["models"] if m["state"] == "loaded"]


def test_a_context_that_serves_is_kept_and_a_larger_one_replaces_it(server):
    before = loads(server)
    for size in (2048, 512, 2048, 1024):
        ask(server, num_ctx=size)
        body = {"model": "chat", "messages": user("Hi"), "max_tokens": 1}
        assert server.call("/v1/chat/completions", body).status == 200
        assert server.call("/v1/messages", body).status == 200
    assert (loads(server) - before, [m["context"] for m in loaded(server)]) == (1, [2048])
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda size: ask(server, num_ctx=size), [4096, 2048] * 8))
    assert (loads(server) - before, [m["context"] for m in loaded(server)]) == (2, [4096])
    wait_until(lambda: len(server.engines()) == 1)


@pytest.mark.parametrize(
    ("theirs", "limit", "context"), [(4096, None, 8192), (256, 1000, 8192), (256, 200, 256)]
)
def test_anothers_context_serves_only_a_reply_that_it_holds(server, theirs, limit, context):
    ask(server, -1, num_ctx=theirs)
    body = {"model": "chat", "messages": user("Hi"), "grammar": 'root ::= "Hello"'}
    assert server.call("/v1/chat/completions", body | {"max_tokens": limit}).status == 200
    assert [(m["context"], m["expires_in"]) for m in loaded(server)] == [(context, None)]


@pytest.mark.parametrize(
    ("path", "model"), [("/api/embed", "embed"), ("/v1/embeddings", "embed"), ("/rerank", "rerank")]
)
def test_anothers_tiny_context_grows_for_an_input_that_it_cannot_hold(server, path, model):
    def send(words, **fields):
        texts = ["A cat.", "word " * words]
        given = {"query": "Cats?", "documents": texts} if model == "rerank" else {"input": texts}
        reply = server.call(path, {"model": model, **given, **fields})
        assert (reply.status, reply.headers["X-Stoker-Truncated"]) == (200, None), reply.text
        return [m["context"] for m in loaded(server)]

    try:
        assert send(1, options={"num_ctx": 256}) == send(100) == [256]
        assert send(400) == [512]
    finally:
        server.call("/stoker/stop", {"model": model})


def test_a_generator_that_also_embeds_is_listed_once(server):
    body = {"model": "chat", "input": "A cat.", "options": {"num_ctx": 256}}
    assert server.call("/api/embed", body).status == 200
    ask(server, num_ctx=512)
    assert (len(server.engines()), [m["context"] for m in loaded(server)]) == (2, [512])


def test_another_launch_option_replaces_the_engine(server):
    ask(server, num_ctx=256)
    ask(server, num_ctx=256, num_batch=32)
    wait_until(lambda: len(server.engines()) == 1)
    assert "-ub 32" in " ".join(server.engines()[0].cmdline())


def test_a_repeat_penalty_of_zero_is_taken_as_in_ollama(server):
    ask(server, num_ctx=256, repeat_penalty=0)


def test_keep_alive_stays_until_a_request_changes_it(server):
    before = loads(server)
    ask(server, "1h", num_ctx=256)
    ask(server, num_ctx=256)
    assert loaded(server)[0]["expires_in"] > 3000
    ask(server, -1, num_ctx=256)
    assert loaded(server)[0]["expires_in"] is None
    ask(server, 0, num_ctx=256)
    wait_until(lambda: not server.engines())
    assert loads(server) - before == 1


def test_a_server_of_one_model_keeps_it_and_lets_only_its_context_grow(models_home):
    env = {"STOKER_HOME": models_home, "OLLAMA_CONTEXT_LENGTH": 256}
    with serving("-m", "chat", env=env) as server:
        ask(server, 0, num_batch=32)
        assert loads(server) == 1
        for size in (1024, None, 1024):
            ask(server, num_ctx=size)
        assert (loads(server), [m["context"] for m in loaded(server)]) == (2, [1024])
        wait_until(lambda: len(server.engines()) == 1)
        server.engines()[0].kill()
        wait_until(lambda: loads(server) == 3)
