"""The OpenAPI description of the routes that a server has.

What each route takes and gives. A test sends every example, and checks the reply against it.

The routes' rows and their operations, as an OpenAPI 3.1 document.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp import web

from stoker import __version__
from stoker.describe import Listed, Loaded, Shown
from stoker.doctor.findings import Diagnosis
from stoker.launch.plan import ReportedOption
from stoker.notes import Note
from stoker.scheduler.instance import Json
from stoker.server import native, vectors
from stoker.server.anthropic import request as anthropic
from stoker.server.fields import Fields
from stoker.server.keys import KeyOwner
from stoker.server.ollama import manage, requests
from stoker.server.openai import chat, completions
from stoker.server.responses import request as responses
from stoker.server.route_table import PREFIX, ROWS, Permission, Route
from stoker.server.services import json_response
from stoker.telemetry.reports import Activity, ModelStatus

Content = Fields | Mapping[str, Any] | type | str | None
"""A table of fields; the keys that an object always has; a type; a media type; or nothing."""


@dataclass(frozen=True)
class Operation:
    summary: str
    takes: Content = None
    example: object = None
    gives: Content = None
    streams: str = ""
    """The media type of a streamed reply."""
    asks_model: bool = False
    """In the query."""
    status: int = 200


EVENTS, LINES = "text/event-stream", "application/x-ndjson"
_CHAT = {"model": "chat", "messages": [{"role": "user", "content": "Hello"}]}
_PROMPT = {"model": "chat", "prompt": "Once upon a time"}
_INPUT = {"model": "chat", "input": "Hello"}
_TEXT = {"model": "embed", "input": "Hello"}
_WHOLE = {"stream": False, "options": {"num_predict": 4}}
_MODEL = Fields({})
_CHOICES = {"id": str, "model": str, "choices": list[Json], "usage": Json, "timings": Json}
_COMPLETED = {"content": str, "stop": bool, "timings": Json}
_COUNT = {"input_tokens": int}
_STATUS = {"status": str}
_DONE = {"model": str, "created_at": str, "done": bool}
_NO_CLOUD = Operation("Refused: stoker has no cloud", status=403)


def _transfer(summary: str) -> Operation:
    example = {"model": "team/model", "stream": False}
    return Operation(summary, manage.TransferRequest, example, _STATUS, LINES)


_OPENAI = {
    "GET /v1/models": Operation("List the models", gives={"data": list[Json]}),
    "GET /v1/models/{name}": Operation("Describe a model", gives={"id": str, "created": int}),
    "POST /v1/chat/completions": Operation(
        "Answer a chat", chat.FIELDS, _CHAT | {"max_tokens": 4}, _CHOICES, EVENTS
    ),
    "POST /v1/chat/completions/input_tokens": Operation(
        "Count a chat's tokens", chat.FIELDS, _CHAT, _COUNT
    ),
    "POST /v1/completions": Operation(
        "Continue a text", completions.FIELDS, _PROMPT | {"max_tokens": 4}, _CHOICES, EVENTS
    ),
    "POST /v1/responses": Operation(
        "Create a response",
        responses.FIELDS,
        _INPUT | {"max_output_tokens": 4},
        {"id": str, "status": str, "output": list[Json], "usage": Json},
        EVENTS,
    ),
    "POST /v1/responses/input_tokens": Operation(
        "Count a response's input tokens", responses.FIELDS, _INPUT, _COUNT
    ),
    "POST /v1/embeddings": Operation(
        "Embed texts", vectors.OPENAI_FIELDS, _TEXT, {"data": list[Json], "usage": Json}
    ),
    "POST /v1/audio/transcriptions": Operation(
        "Transcribe the form's `file`", "multipart/form-data", gives="*/*"
    ),
    "POST /v1/audio/speech": Operation("Speak a text", Fields({"input": str}), gives="audio/*"),
}
_ANTHROPIC = {
    "POST /v1/messages": Operation(
        "Create a message",
        anthropic.FIELDS,
        _CHAT | {"max_tokens": 4},
        {"id": str, "content": list[Json], "stop_reason": str, "usage": Json},
        EVENTS,
    ),
    "POST /v1/messages/count_tokens": Operation(
        "Count a message's tokens", anthropic.FIELDS, _CHAT, _COUNT
    ),
}
_LLAMA_SERVER = {
    "GET /v1/health": Operation("Whether the server is ready", gives=_STATUS),
    "POST /completion": Operation(
        "Continue a text", native.COMPLETION, _PROMPT | {"n_predict": 4}, _COMPLETED, EVENTS
    ),
    "POST /infill": Operation("Fill in the middle", native.INFILL, None, _COMPLETED, EVENTS),
    "POST /embedding": Operation("Embed texts", vectors.NATIVE_FIELDS, _TEXT, list[Json]),
    "POST /v1/rerank": Operation(
        "Rank documents. With `texts` in their place, the reply is the list of results alone",
        vectors.RERANK_FIELDS,
        {"model": "rerank", "query": "Pets", "documents": ["Cats purr.", "Iron rusts."]},
        {"results": list[Json]},
    ),
    "POST /tokenize": Operation(
        "Text to tokens", native.TOKENIZE, {"model": "chat", "content": "Hi"}, {"tokens": list}
    ),
    "POST /detokenize": Operation(
        "Tokens to text", native.DETOKENIZE, {"model": "chat", "tokens": [99]}, {"content": str}
    ),
    "POST /apply-template": Operation("A chat's prompt", chat.FIELDS, _CHAT, {"prompt": str}),
    "GET /props": Operation(
        "A model's settings", gives={"default_generation_settings": Json}, asks_model=True
    ),
    "GET /slots": Operation("A model's slots", gives=list[Json], asks_model=True),
    "GET /lora-adapters": Operation("A model's adapters", gives=list[Json], asks_model=True),
    "POST /lora-adapters": Operation(
        "Set the adapters' scales", list[Json], [], {"success": bool}, asks_model=True
    ),
    "GET /metrics": Operation("Metrics for Prometheus", gives="text/plain"),
}
_OLLAMA = {
    "POST /api/chat": Operation(
        "Answer a chat", requests.ChatRequest, _CHAT | _WHOLE, _DONE | {"message": Json}, LINES
    ),
    "POST /api/generate": Operation(
        "Answer a prompt",
        requests.GenerateRequest,
        _PROMPT | _WHOLE,
        _DONE | {"response": str},
        LINES,
    ),
    "POST /api/embed": Operation(
        "Embed texts", requests.EmbedRequest, _TEXT, {"embeddings": list[list[float]]}
    ),
    "POST /api/embeddings": Operation(
        "Embed one text",
        requests.EmbeddingsRequest,
        {"model": "embed", "prompt": "Hello"},
        {"embedding": list[float]},
    ),
    "GET /api/version": Operation("The version of Ollama's API", gives={"version": str}),
    "GET /api/status": Operation("Says that the cloud is off", gives={"cloud": Json}),
    "GET /api/tags": Operation("List the models", gives={"models": list[Listed]}),
    "GET /api/ps": Operation("List the loaded models", gives={"models": list[Loaded]}),
    "POST /api/show": Operation("Describe a model", manage.ShowRequest, {"model": "chat"}, Shown),
    "POST /api/blobs/{digest}": Operation("Upload a file", "application/octet-stream", status=201),
    "HEAD /api/blobs/{digest}": Operation("Whether a file has been uploaded"),
    "POST /api/create": Operation(
        "Create a model",
        manage.CreateRequest,
        {"model": "team/model", "from": "chat", "system": "Be brief.", "stream": False},
        _STATUS,
        LINES,
    ),
    "POST /api/copy": Operation(
        "Give a model a second name",
        manage.CopyRequest,
        {"source": "chat", "destination": "spare"},
    ),
    "DELETE /api/delete": Operation("Remove a model", manage.Named, {"model": "spare"}),
    "POST /api/push": _transfer("Send a model to a registry"),
    "POST /api/pull": _transfer("Download a model"),
    "GET /api/experimental/model-recommendations": _NO_CLOUD,
    "POST /api/me": _NO_CLOUD,
    "DELETE /api/user/keys/{key}": _NO_CLOUD,
}
_STOKER = {
    "GET /": Operation("The page, or for a program Ollama's greeting", gives="text/*"),
    "GET /stoker/page/{name}": Operation("A file of the page", gives="*/*"),
    "GET /openapi.json": Operation("This description", gives={"openapi": str, "paths": Json}),
    "DELETE /stoker/conversations/{id}": Operation(
        "Forget the caller's conversation that X-Stoker-Conversation named", gives={"deleted": int}
    ),
    "GET /stoker/key": Operation("What the caller's key may do", gives=KeyOwner),
    "GET /stoker/activity": Operation("Recent speed, queue and cache hits", gives=Activity),
    "GET /stoker/ps": Operation("List the loaded models", gives={"models": list[ModelStatus]}),
    "GET /stoker/notes": Operation(
        "Warnings about a model", gives={"notes": list[Note]}, asks_model=True
    ),
    "GET /stoker/plan": Operation(
        "How a model would be started, and why",
        gives={
            "args": list[str],
            "options": list[ReportedOption],
            "notes": list[Note],
            "memory": Json,
        },
        asks_model=True,
    ),
    "POST /stoker/doctor/log": Operation(
        "Diagnose a log", "text/plain", "load_tensors: offloaded 0/33 layers to GPU", Diagnosis
    ),
    "POST /stoker/doctor/machine": Operation("Check the machine", gives=Diagnosis),
    "POST /stoker/stop": Operation(
        "Unload a model", _MODEL, {"model": "chat"}, {"model": str, "state": str}
    ),
}
DIALECTS = {
    "OpenAI": _OPENAI,
    "Anthropic": _ANTHROPIC,
    "llama-server": _LLAMA_SERVER,
    "Ollama": _OLLAMA,
    "stoker": _STOKER,
}
"""Operations by the method and the usual spelling of their route."""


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
_OPERATIONS = {
    name: (dialect, operation)
    for dialect, operations in DIALECTS.items()
    for name, operation in operations.items()
}


class Failure(msgspec.Struct):
    code: int
    message: str
    type: str


class _Schemas:
    def __init__(self) -> None:
        self.named: Json = {}

    def content(self, content: Content) -> Json:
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


def describe_routes(rows: Iterable[Route], prefix: str) -> Json:
    schemas, paths = _Schemas(), dict[str, Json]()
    for row in dict.fromkeys(rows):
        spellings = [_PARAMETER.sub(r"{\1}", path) or "/" for path in row.paths]
        dialect, operation = _OPERATIONS[f"{row.method} {spellings[0]}"]
        for path in spellings:
            described = {"tags": [dialect], **_describe(operation, path, row.permission, schemas)}
            paths.setdefault(path, {})[row.method.lower()] = described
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


async def describe(request: web.Request) -> web.Response:
    return json_response(describe_routes(request.app[ROWS].values(), request.app[PREFIX]))
