"""Keys, and the shapes in which each dialect refuses."""

from stoker.server.keys import KeyFile
from stoker.settings import load_settings
from tests.support.requests import user

CHATS = ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat")


def key_file(home):
    return KeyFile(load_settings({"STOKER_HOME": str(home)}).paths)


def new_key(home, name, *, manages=False, rate=None, concurrency=None):
    return key_file(home).create(name, manages, rate, concurrency)


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def chat_for(path, model="chat", **fields):
    """The least that the route takes, for a reply of one token."""
    own = {
        "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
        "/api/chat": {"messages": user("Hi"), "stream": False, "options": {"num_predict": 1}},
    }
    return {"model": model} | own.get(path, {"messages": user("Hi"), "max_tokens": 1}) | fields


def refusal(reply, path, status=400):
    """Its message, which must have come in the dialect's own shape."""
    assert reply.status == status, reply.text[:500]
    if path.startswith("/api/"):
        assert reply.json.keys() == {"error"}
        assert isinstance(reply.json["error"], str)
        return reply.json["error"]
    assert (reply.json.get("type") == "error") == path.startswith("/v1/messages")
    assert reply.json["error"]["type"].endswith(("_error", "request_too_large"))
    return reply.error
