"""What no context could hold is refused by name, and before any model is loaded."""

import pytest

from stoker.inference import limits
from tests.support.requests import user
from tests.support.server import serving

HUGE = "word " * 4_000_000
FIELDS = {
    "/api/chat": "messages",
    "/api/generate": "prompt",
    "/api/embed": "input",
    "/v1/chat/completions": "messages",
    "/v1/completions": "prompt",
    "/v1/embeddings": "input",
    "/v1/responses": "input",
    "/v1/messages": "messages",
    "/v1/messages/count_tokens": "messages",
    "/completion": "prompt",
}


@pytest.fixture(scope="module")
def idle(instructed_home):
    with serving(env={"STOKER_HOME": instructed_home}) as server:
        yield server
        assert "Loading" not in server.log


def refusal(server, route, text="Hi", headers=None, **fields):
    """The status and the message, from where the dialect has it."""
    field = FIELDS[route]
    body = {"model": "chat", field: user(text) if field == "messages" else text, "max_tokens": 1}
    reply = server.call(route, body | fields, headers)
    assert (reply.json.get("type") == "error") == route.startswith("/v1/messages")
    return reply.status, reply.json["error"] if route.startswith("/api/") else reply.error


@pytest.mark.parametrize("route", FIELDS)
def test_a_prompt_of_20_mb(idle, route):
    status, message = refusal(idle, route, HUGE)
    assert status == 413
    assert message.startswith(
        f"`{FIELDS[route]}` makes the request's text 19.1 MiB, over the limit"
    )


@pytest.mark.parametrize("route", FIELDS)
@pytest.mark.parametrize("tokens", [-1, 2**24 + 1, 10**30])
def test_a_negative_or_absurd_context(idle, route, tokens):
    ways = [{"options": {"num_ctx": tokens}}, {"headers": {"X-Stoker-Num-Ctx": str(tokens)}}]
    for way in ways if route.startswith("/api/") else [*ways, {"num_ctx": tokens}]:
        status, message = refusal(idle, route, **way)
        assert status == 400, way
        assert "num_ctx" in message.lower().replace("-", "_")


@pytest.mark.parametrize("route", ["/api/chat", "/v1/chat/completions", "/v1/messages"])
def test_too_many_messages_or_tools(idle, route):
    status, message = refusal(idle, route, messages=user("Hi") * (limits.MESSAGES + 1))
    assert (status, message.startswith("`messages` is over the limit of 10,000")) == (400, True)
    tool = {"type": "function", "function": {"name": "f"}}
    status, message = refusal(idle, route, tools=[tool] * (limits.TOOLS + 1))
    assert (status, message.startswith("`tools` is over the limit of 2,048")) == (400, True)


@pytest.mark.parametrize(
    ("route", "message"),
    [
        ("/api/chat", {"content": "Hi", "images": [HUGE]}),
        ("/v1/chat/completions", {"content": [{"type": "image_url", "image_url": {"url": HUGE}}]}),
        (
            "/v1/messages",
            {"content": [{"type": "image", "source": {"type": "base64", "data": HUGE}}]},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_does_not_count_as_text(idle, route, message):
    status, reason = refusal(idle, route, messages=[{"role": "user", **message}])
    assert (status, "request's text" in reason) == (400, False)
