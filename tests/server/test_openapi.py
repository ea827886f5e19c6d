"""The description is held against a real server."""

import fnmatch
import shutil

import jsonschema
import pytest
from openapi_spec_validator import validate

from stoker.server.routes import routes_by_dialect
from tests.support.hub import sha256
from tests.support.registry import running_registry
from tests.support.server import serving

BLOB = b"Any file."
IN_PATHS = {
    "models/{name}": "models/chat",
    "page/{name}": "page/index.html",
    "{digest}": f"sha256:{sha256(BLOB)}",
    "{key}": "key",
    "{id}": "mine",
}
# No small model has audio, or tokens for the middle of a file.
REFUSED = ("POST /v1/audio/transcriptions", "POST /v1/audio/speech", "POST /infill")
NAMES = [
    " ".join(key.split()[:2]).replace(":.+", "")
    for routes in routes_by_dialect(serves_page=True, has_prefix=False).values()
    for key in routes
]


@pytest.fixture(scope="module")
def described(models_home, tmp_path_factory):
    home = tmp_path_factory.mktemp("described")
    shutil.copytree(models_home / "models", home / "models")
    with running_registry(tmp_path_factory.mktemp("registry")) as registry:
        env = {"STOKER_HOME": home, "STOKER_REGISTRY": registry.url}
        with serving("--api-prefix", "/llm", "-c", 512, env=env, health="/llm/health") as server:
            yield server, server.call("/llm/openapi.json").json


def holds(document, content, value):
    schema = content["application/json"]["schema"] | {"components": document["components"]}
    jsonschema.validate(value, schema)


def send(described, name, change=None):
    server, document = described
    method, path = name.split()
    operation = document["paths"][path][method.lower()]
    content = operation.get("requestBody", {}).get("content", {})
    body = next((media.get("example") for media in content.values()), None)
    if body is not None and "application/json" in content:
        holds(document, content, body := body | change if change else body)
    elif method == "POST":
        body = body.encode() if body else BLOB
    if "responses/{id}" in path:
        path = path.format(id=send(described, "POST /v1/responses")[1].json["id"])
    for pattern, value in IN_PATHS.items():
        path = path.replace(pattern, value)
    if any(parameter["in"] == "query" for parameter in operation["parameters"]):
        path += "?model=chat"
    if path == "/models/sse":  # Its body never ends.
        method = "HEAD"
    return operation["responses"], server.call(
        document["servers"][0]["url"] + path, body, {}, method
    )


def test_it_is_valid_and_has_no_operation_without_a_route(described):
    _, document = described
    validate(document)
    routes = {f"{verb.upper()} {path}" for path, item in document["paths"].items() for verb in item}
    assert routes >= {*NAMES, "GET /health", "POST /api/rerank"}


def test_every_example_gets_the_reply_that_is_described(described):
    for name in NAMES:  # In order: a model is made before it is pushed.
        responses, reply = send(described, name)
        status = "default" if name in REFUSED else str(reply.status)
        assert status in responses, (name, reply.text)
        content = responses[status]["content"]
        if "application/json" in content:
            holds(described[1], content, reply.json)
        elif content:
            assert fnmatch.fnmatch(reply.headers.get_content_type(), *content), name
        else:
            assert not reply.text, name
        if len(content) > 1:
            _, streamed = send(described, name, {"stream": True})
            assert streamed.headers.get_content_type() == list(content)[1], name
