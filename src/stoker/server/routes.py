"""The table of all routes, which is also the whole of what a caller can reach of an engine.

A key is a method and its paths, the usual spelling first. A route for GET also answers HEAD.
"""

from functools import partial

from stoker.describe import Listed, Loaded, Shown
from stoker.doctor.findings import Diagnosis
from stoker.engine.protocol import Json
from stoker.launch.plan import ReportedOption
from stoker.notes import Note
from stoker.recommend import Recommendations
from stoker.server import anthropic, metrics, native, openapi, state, vectors
from stoker.server.fields import Fields
from stoker.server.keys import KeyOwner
from stoker.server.ollama import embedding, generation, listing, manage, requests
from stoker.server.openai import audio, chat, completions, responses, responses_request
from stoker.server.route_table import Permission, Route
from stoker.server.web import page
from stoker.telemetry.reports import Activity, ModelStatus

_public = partial(Route, Permission.PUBLIC)
_infer = partial(Route, Permission.INFER)
_manage = partial(Route, Permission.MANAGE)

_EVENTS, _LINES = "text/event-stream", "application/x-ndjson"
_CHAT = {"model": "chat", "messages": [{"role": "user", "content": "Hello"}]}
_PROMPT = {"model": "chat", "prompt": "Once upon a time"}
_SHORT_CHAT, _SHORT_PROMPT = _CHAT | {"max_tokens": 4}, _PROMPT | {"max_tokens": 4}
_INPUT = {"model": "chat", "input": "Hello"}
_TEXT = {"model": "embed", "input": "Hello"}
_WHOLE = {"stream": False, "options": {"num_predict": 4}}
_CHOICES = {"id": str, "model": str, "choices": list[Json], "usage": Json, "timings": Json}
_COMPLETED = {"content": str, "stop": bool, "timings": Json}
_COUNT = {"input_tokens": int}
_STATUS = {"status": str}
_DONE = {"model": str, "created_at": str, "done": bool}
_TRANSFER = {"model": "team/model", "stream": False}
_HOME = "The page, or for a program Ollama's greeting"
_NO_CLOUD = "Refused: stoker has no cloud"

_OPENAI = {
    "GET /v1/models /models": _infer(
        state.list_models, "List the models", gives={"data": list[Json]}
    ),
    "GET /v1/models/{name:.+}": _infer(
        state.show_model, "Describe a model", gives={"id": str, "created": int}
    ),
    "POST /v1/chat/completions /chat/completions": _infer(
        chat.complete, "Answer a chat", chat.FIELDS, _SHORT_CHAT, _CHOICES, _EVENTS
    ),
    "POST /v1/chat/completions/input_tokens /chat/completions/input_tokens": _infer(
        chat.count_input, "Count a chat's tokens", chat.FIELDS, _CHAT, _COUNT
    ),
    "POST /v1/completions": _infer(
        completions.complete,
        "Continue a text",
        completions.FIELDS,
        _SHORT_PROMPT,
        _CHOICES,
        _EVENTS,
    ),
    "POST /v1/responses /responses": _infer(
        responses.create,
        "Create a response",
        responses_request.FIELDS,
        _INPUT | {"max_output_tokens": 4},
        {"id": str, "status": str, "output": list[Json], "usage": Json},
        _EVENTS,
    ),
    "POST /v1/responses/input_tokens /responses/input_tokens": _infer(
        responses.count_input,
        "Count a response's input tokens",
        responses_request.FIELDS,
        _INPUT,
        _COUNT,
    ),
    "GET /v1/responses/{id} /responses/{id}": _infer(
        responses.retrieve,
        "Get a stored response",
        gives={"id": str, "status": str, "output": list[Json]},
    ),
    "DELETE /v1/responses/{id} /responses/{id}": _infer(
        responses.delete, "Delete a stored response", gives={"id": str, "deleted": bool}
    ),
    "POST /v1/embeddings": _infer(
        vectors.embed,
        "Embed texts",
        vectors.OPENAI_FIELDS,
        _TEXT,
        {"data": list[Json], "usage": Json},
    ),
    "POST /v1/audio/transcriptions /audio/transcriptions": _infer(
        audio.transcribe, "Transcribe the form's `file`", "multipart/form-data", gives="*/*"
    ),
    "POST /v1/audio/speech /audio/speech": _infer(
        audio.speak, "Speak a text", Fields({"input": str}), gives="audio/*"
    ),
}
_ANTHROPIC = {
    "POST /v1/messages": _infer(
        anthropic.create,
        "Create a message",
        anthropic.FIELDS,
        _SHORT_CHAT,
        {"id": str, "content": list[Json], "stop_reason": str, "usage": Json},
        _EVENTS,
    ),
    "POST /v1/messages/count_tokens": _infer(
        anthropic.count_input, "Count a message's tokens", anthropic.FIELDS, _CHAT, _COUNT
    ),
}
_LLAMA_SERVER = {
    "GET /v1/health /health": _public(state.health, "Whether the server is ready", gives=_STATUS),
    "POST /completion /completions": _infer(
        native.generation("/completion", native.COMPLETION),
        "Continue a text",
        native.COMPLETION,
        _PROMPT | {"n_predict": 4},
        _COMPLETED,
        _EVENTS,
    ),
    "POST /infill": _infer(
        native.generation("/infill", native.INFILL),
        "Fill in the middle",
        native.INFILL,
        None,
        _COMPLETED,
        _EVENTS,
    ),
    "POST /embedding /embeddings": _infer(
        vectors.embed_natively, "Embed texts", vectors.NATIVE_FIELDS, _TEXT, list[Json]
    ),
    "POST /v1/rerank /rerank /v1/reranking /reranking /api/rerank": _infer(
        vectors.rerank,
        "Rank documents. With `texts` in their place, the reply is the list of results alone",
        vectors.RERANK_FIELDS,
        {"model": "rerank", "query": "Pets", "documents": ["Cats purr.", "Iron rusts."]},
        {"results": list[Json]},
    ),
    "POST /tokenize /api/tokenize": _infer(
        native.vocabulary("/tokenize", native.TOKENIZE),
        "Text to tokens",
        native.TOKENIZE,
        {"model": "chat", "content": "Hi"},
        {"tokens": list},
    ),
    "POST /detokenize /api/detokenize": _infer(
        native.vocabulary("/detokenize", native.DETOKENIZE),
        "Tokens to text",
        native.DETOKENIZE,
        {"model": "chat", "tokens": [99]},
        {"content": str},
    ),
    "POST /apply-template": _infer(
        chat.apply_template, "A chat's prompt", chat.FIELDS, _CHAT, {"prompt": str}
    ),
    "GET /props": _infer(
        state.props,
        "A model's settings",
        gives={"default_generation_settings": Json},
        asks_model=True,
    ),
    # It shows how long every caller's prompt is, so it takes a manager's key.
    "GET /slots": _manage(
        state.engine_state("/slots"), "A model's slots", gives=list[Json], asks_model=True
    ),
    "GET /lora-adapters": _infer(
        state.engine_state("/lora-adapters"),
        "A model's adapters",
        gives=list[Json],
        asks_model=True,
    ),
    "POST /lora-adapters": _manage(
        native.set_adapter_scales,
        "Set the adapters' scales",
        list[Json],
        [],
        {"success": bool},
        asks_model=True,
    ),
    "POST /models/load": _infer(
        state.load, "Begin to load a model", Fields({}), {"model": "chat"}, {"success": bool}
    ),
    "GET /models/sse": _infer(
        state.model_events,
        "Follow the models' loads and unloads",
        gives=_EVENTS,
        answers_while_starting=True,
    ),
    "GET /metrics": _infer(
        metrics.scrape, "Metrics for Prometheus", gives="text/plain", answers_while_starting=True
    ),
}
_OLLAMA = {
    "POST /api/chat": _infer(
        generation.chat,
        "Answer a chat",
        requests.ChatBody,
        _CHAT | _WHOLE,
        _DONE | {"message": Json},
        _LINES,
    ),
    "POST /api/generate": _infer(
        generation.generate,
        "Answer a prompt",
        requests.GenerateBody,
        _PROMPT | _WHOLE,
        _DONE | {"response": str},
        _LINES,
    ),
    "POST /api/embed": _infer(
        embedding.embed, "Embed texts", requests.EmbedBody, _TEXT, {"embeddings": list[list[float]]}
    ),
    "POST /api/embeddings": _infer(
        embedding.embed_one,
        "Embed one text",
        requests.EmbeddingsBody,
        {"model": "embed", "prompt": "Hello"},
        {"embedding": list[float]},
    ),
    "GET /api/version": _infer(
        listing.version, "The version of Ollama's API", gives={"version": str}
    ),
    "GET /api/status": _infer(
        listing.cloud_status, "Says that the cloud is off", gives={"cloud": Json}
    ),
    "GET /api/tags": _infer(listing.tags, "List the models", gives={"models": list[Listed]}),
    "GET /api/ps": _infer(listing.ps, "List the loaded models", gives={"models": list[Loaded]}),
    "POST /api/show": _infer(
        listing.show, "Describe a model", listing.ShowRequest, {"model": "chat"}, Shown
    ),
    "POST /api/blobs/{digest}": _manage(
        manage.receive_blob,
        "Upload a file",
        "application/octet-stream",
        status=201,
        takes_any_size=True,
    ),
    "HEAD /api/blobs/{digest}": _manage(manage.has_blob, "Whether a file has been uploaded"),
    "POST /api/create": _manage(
        manage.create,
        "Create a model",
        manage.CreateRequest,
        {"model": "team/model", "from": "chat", "system": "Be brief.", "stream": False},
        _STATUS,
        _LINES,
    ),
    "POST /api/copy": _manage(
        manage.copy,
        "Give a model a second name",
        manage.CopyRequest,
        {"source": "chat", "destination": "spare"},
    ),
    "DELETE /api/delete": _manage(
        manage.delete, "Remove a model", manage.Named, {"model": "spare"}
    ),
    "POST /api/push": _manage(
        manage.push,
        "Send a model to a registry",
        manage.TransferRequest,
        _TRANSFER,
        _STATUS,
        _LINES,
    ),
    "POST /api/pull": _manage(
        manage.pull, "Download a model", manage.TransferRequest, _TRANSFER, _STATUS, _LINES
    ),
    "GET /api/experimental/model-recommendations": _infer(
        listing.refuse_cloud, _NO_CLOUD, status=403
    ),
    "POST /api/me /api/signout /api/experimental/web_search /api/experimental/web_fetch": _infer(
        listing.refuse_cloud, _NO_CLOUD, status=403
    ),
    "DELETE /api/user/keys/{key}": _manage(listing.refuse_cloud, _NO_CLOUD, status=403),
}
_STOKER = {
    "GET /openapi.json": _infer(
        openapi.describe, "This description", gives={"openapi": str, "paths": Json}
    ),
    "DELETE /stoker/conversations/{id}": _infer(
        state.forget_conversation,
        "Forget the caller's conversation that X-Stoker-Conversation named",
        gives={"deleted": int},
    ),
    "GET /stoker/key": _infer(
        state.describe_key,
        "What the caller's key may do",
        gives=KeyOwner,
        answers_while_starting=True,
    ),
    "GET /stoker/activity": _infer(
        state.activity,
        "Recent speed, queue and cache hits",
        gives=Activity,
        answers_while_starting=True,
    ),
    "GET /stoker/ps": _infer(
        state.list_loaded,
        "List the loaded models",
        gives={"models": list[ModelStatus]},
        answers_while_starting=True,
    ),
    "GET /stoker/notes": _infer(
        state.notes, "Warnings about a model", gives={"notes": list[Note]}, asks_model=True
    ),
    "GET /stoker/context": _infer(
        state.usable_context,
        "The most tokens for one request",
        gives={"context": int},
        asks_model=True,
    ),
    "GET /stoker/recommend": _manage(
        page.list_recommended, "Which good current models fit this machine", gives=Recommendations
    ),
    "POST /stoker/stop /models/unload": _manage(
        state.unload, "Unload a model", Fields({}), {"model": "chat"}, {"model": str, "state": str}
    ),
}
_PAGE = {
    "GET /": _public(page.home, _HOME, gives="text/*", answers_while_starting=True),
    "GET /stoker/page/{name:.+}": _public(
        page.static_file, "A file of the page", gives="*/*", answers_while_starting=True
    ),
    "GET /stoker/overview": _infer(
        page.show_overview,
        "For the page: the models, each with its engine or its damage",
        gives=page.Overview,
        answers_while_starting=True,
    ),
    "POST /stoker/markdown": _infer(
        page.render_markdown,
        "For the page: Markdown as a tree of elements",
        "text/plain",
        "**Hello**",
        {"blocks": list, "settled_blocks": int, "settled_lines": int},
        answers_while_starting=True,
        only_reads=True,
    ),
    "GET /stoker/plan": _manage(
        page.plan,
        "How a model would be started, and why",
        gives={
            "args": list[str],
            "options": list[ReportedOption],
            "notes": list[Note],
            "memory": Json,
        },
        asks_model=True,
    ),
    "POST /stoker/doctor/log": _manage(
        page.diagnose_log,
        "Diagnose a log",
        "text/plain",
        "load_tensors: offloaded 0/33 layers to GPU",
        Diagnosis,
        answers_while_starting=True,
    ),
    "POST /stoker/doctor/machine": _manage(
        page.check_machine, "Check the machine", gives=Diagnosis, answers_while_starting=True
    ),
}
_GREETING = {"GET /": _public(state.greet, _HOME, gives="text/*")}
# Its path is empty, and so is --api-prefix itself.
_BARE_PREFIX = {"GET ": _public(page.add_slash, _HOME, gives="text/*", answers_while_starting=True)}


def routes_by_dialect(*, serves_page: bool, has_prefix: bool) -> dict[str, dict[str, Route]]:
    home = _PAGE | (_BARE_PREFIX if has_prefix else {}) if serves_page else _GREETING
    return {
        "OpenAI": _OPENAI,
        "Anthropic": _ANTHROPIC,
        "llama-server": _LLAMA_SERVER,
        "Ollama": _OLLAMA,
        "stoker": home | _STOKER,
    }
