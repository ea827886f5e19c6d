"""What each route takes and gives. A test sends every example, and checks the reply against it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stoker.describe import Listed, Loaded, Shown
from stoker.doctor.findings import Diagnosis
from stoker.launch.plan import ReportedOption
from stoker.notes import Note
from stoker.scheduler.instance import Json
from stoker.server import native, vectors
from stoker.server.anthropic import request as anthropic
from stoker.server.fields import Fields
from stoker.server.keys import KeyOwner
from stoker.server.ollama import manage_requests, requests
from stoker.server.openai import chat, completions
from stoker.server.responses import request as responses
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
    return Operation(summary, manage_requests.TransferRequest, example, _STATUS, LINES)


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
    "POST /api/show": Operation(
        "Describe a model", manage_requests.ShowRequest, {"model": "chat"}, Shown
    ),
    "POST /api/blobs/{digest}": Operation("Upload a file", "application/octet-stream", status=201),
    "HEAD /api/blobs/{digest}": Operation("Whether a file has been uploaded"),
    "POST /api/create": Operation(
        "Create a model",
        manage_requests.CreateRequest,
        {"model": "team/model", "from": "chat", "system": "Be brief.", "stream": False},
        _STATUS,
        LINES,
    ),
    "POST /api/copy": Operation(
        "Give a model a second name",
        manage_requests.CopyRequest,
        {"source": "chat", "destination": "spare"},
    ),
    "DELETE /api/delete": Operation("Remove a model", manage_requests.Named, {"model": "spare"}),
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
