"""Describes the routes that a server has, from their rows, as an OpenAPI 3.1 document."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from aiohttp import web

from stoker import __version__
from stoker.engine.protocol import Json
from stoker.server.fields import Fields
from stoker.server.route_table import PATHS, PREFIX, Permission, Route
from stoker.server.services import json_response

_PARAMETER = re.compile(r"\{(\w+)(?::[^}]*)?\}")
_STRING = {"type": "string"}
_ANYTHING = {"description": "Of more than one type."}
_JSON = "application/json"
_ABOUT = (
    "The fields that stoker checks, and those that a reply always has. Others are as in the API "
    "that the route stands in for. Unless the server has a key, no route needs one, and those "
    "that manage answer only its own machine."
)
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
}


class Failure(msgspec.Struct):
    code: int
    message: str
    type: str


class _Schemas:
    """Makes JSON schemas, and collects the named ones that they refer to."""

    def __init__(self) -> None:
        self.named: Json = {}

    def content(self, content: object) -> Json:
        if content is None:
            return {}
        if isinstance(content, str):
            return {content: {}}
        if isinstance(content, Fields):
            required = dict.fromkeys(content.required, Any)
            schema = self._object({"model": str, **required, **content.types}, content.required)
        elif isinstance(content, Mapping):
            schema = self._object(content, content)
        else:
            schema = self._of(content)
        return {_JSON: {"schema": schema}}

    def _object(self, fields: Mapping[str, Any], required: Iterable[str]) -> Json:
        properties = {name: self._of(kind) for name, kind in fields.items()}
        return {"type": "object", "properties": properties, "required": list(required)}

    def _of(self, kind: object) -> Json:
        (schema,), named = msgspec.json.schema_components(
            [kind], schema_hook=lambda _: _ANYTHING, ref_template="#/components/schemas/{name}"
        )
        self.named |= named
        return schema


async def describe(request: web.Request) -> web.Response:
    schemas, paths = _Schemas(), dict[str, Json]()
    for dialect, method, pattern, route in request.app[PATHS]:
        path = _PARAMETER.sub(r"{\1}", pattern) or "/"
        operation = {"tags": [dialect], **_operation(route, path, schemas)}
        paths.setdefault(path, {})[method.lower()] = operation
    document = {
        "openapi": "3.1.0",
        "info": {"title": "stoker", "version": __version__, "description": _ABOUT},
        "servers": [{"url": request.app[PREFIX] or "/"}],
        "paths": paths,
        "components": {"schemas": schemas.named, "securitySchemes": _KEYS},
    }
    return json_response(document)


def _operation(route: Route, path: str, schemas: _Schemas) -> Json:
    failure = schemas.content({"error": str if path.startswith("/api/") else Failure})
    reply = schemas.content(route.gives) | schemas.content(route.streams or None)
    keys = [{name: [route.permission]} for name in _KEYS]
    described = {
        "summary": route.summary,
        "parameters": _parameters(route, path),
        "security": [] if route.permission is Permission.PUBLIC else keys,
        "responses": {
            str(route.status): {
                "description": route.summary,
                "content": failure if route.status >= 400 else reply,
            },
            "default": {"description": "The cause, and the next step", "content": failure},
        },
    }
    if body := schemas.content(route.takes):
        example = {} if route.example is None else {"example": route.example}
        content = {media: each | example for media, each in body.items()}
        described["requestBody"] = {"required": True, "content": content}
    return described


def _parameters(route: Route, path: str) -> list[Json]:
    query = [{"name": "model", "in": "query", "schema": _STRING}] if route.asks_model else []
    return query + [
        {"name": name, "in": "path", "required": True, "schema": _STRING}
        for name in _PARAMETER.findall(path)
    ]
