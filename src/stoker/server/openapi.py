"""Describes the routes that a server has, from their rows, as an OpenAPI 3.1 document."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from aiohttp import web

from stoker import __version__
from stoker.engine.protocol import Json
from stoker.server.fields import Fields
from stoker.server.route_table import PREFIX, ROWS, Operation, Permission, Route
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
    return json_response(_document(request.app[ROWS].values(), request.app[PREFIX]))


def _document(rows: Iterable[Route], prefix: str) -> Json:
    schemas, paths = _Schemas(), dict[str, Json]()
    for row in dict.fromkeys(rows):
        for path in (_PARAMETER.sub(r"{\1}", path) or "/" for path in row.paths):
            described = _describe(row.operation, path, row.permission, schemas)
            paths.setdefault(path, {})[row.method.lower()] = {"tags": [row.dialect], **described}
    return {
        "openapi": "3.1.0",
        "info": {"title": "stoker", "version": __version__, "description": _ABOUT},
        "servers": [{"url": prefix or "/"}],
        "paths": paths,
        "components": {"schemas": schemas.named, "securitySchemes": _KEYS},
    }


def _describe(operation: Operation, path: str, permission: Permission, schemas: _Schemas) -> Json:
    failure = schemas.content({"error": str if path.startswith("/api/") else Failure})
    reply = schemas.content(operation.gives) | schemas.content(operation.streams or None)
    described = {
        "summary": operation.summary,
        "parameters": _parameters(operation, path),
        "security": [] if permission is Permission.PUBLIC else [{k: [permission]} for k in _KEYS],
        "responses": {
            str(operation.status): {
                "description": operation.summary,
                "content": failure if operation.status >= 400 else reply,
            },
            "default": {"description": "The cause, and the next step", "content": failure},
        },
    }
    if body := schemas.content(operation.takes):
        example = {} if operation.example is None else {"example": operation.example}
        content = {media: each | example for media, each in body.items()}
        described["requestBody"] = {"required": True, "content": content}
    return described


def _parameters(operation: Operation, path: str) -> list[Json]:
    query = [{"name": "model", "in": "query", "schema": _STRING}] if operation.asks_model else []
    return query + [
        {"name": name, "in": "path", "required": True, "schema": _STRING}
        for name in _PARAMETER.findall(path)
    ]
