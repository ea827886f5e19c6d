"""Requests to Ollama's API, and the form of a reply: all of it that two servers should share."""

import http.client
import json
from dataclasses import dataclass, field
from urllib.parse import urlsplit

_TYPE_NAMES = {str: "string", int: "number", float: "number", bool: "boolean", type(None): "null"}
_COMPARED_VALUES = {"error", "done_reason", "model", "message.role"}
# Their keys are a model's data, not the API's fields.
_OPEN_OBJECTS = {"model_info", "projector_info"}


@dataclass(frozen=True)
class Case:
    path: str
    body: object = None
    """Bytes are sent as they are."""
    method: str = "POST"
    headers: dict = field(default_factory=dict)
    values: tuple[str, ...] = ()
    """Further fields whose values are compared."""


def exchange(url, case):
    """The reply's form, as a mapping from each aspect to its value."""
    body = case.body
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=300)
    try:
        connection.request(case.method, case.path, data, case.headers)
        response = connection.getresponse()
        content = response.read()
    finally:
        connection.close()
    media_type = response.headers.get("Content-Type", "").partition(";")[0]
    form = {"HTTP status": response.status}
    if allowed := response.headers.get("Access-Control-Allow-Origin"):
        form["allowed origin"] = allowed
    if not content:
        return form
    form["content type"] = media_type
    compared = _COMPARED_VALUES.union(case.values)
    if media_type == "application/x-ndjson":
        *earlier, last = map(json.loads, content.splitlines())
        form |= _fields(earlier, compared, "earlier lines: ") | _fields([last], compared)
    elif media_type == "application/json":
        form |= _fields([json.loads(content)], compared)
    else:
        form["text"] = content.decode()
    return form


def _fields(documents, compared, prefix=""):
    found = {}
    for document in documents:
        for path, value in _leaves(document, ""):
            kind = _TYPE_NAMES.get(type(value), type(value).__name__)
            found.setdefault(prefix + path, set()).add(
                json.dumps(value) if path in compared else kind
            )
    return {path: " | ".join(sorted(kinds)) for path, kinds in sorted(found.items())}


def _leaves(value, path):
    if isinstance(value, dict) and value and path not in _OPEN_OBJECTS:
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}".removeprefix("."))
    elif isinstance(value, list) and value:
        for item in value:
            yield from _leaves(item, f"{path}[]")
    else:
        yield path, value
