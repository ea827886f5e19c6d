"""The table of all routes, which is also the whole of what a caller can reach of an engine."""

from stoker.describe import Listed, Loaded, Shown
from stoker.doctor.findings import Diagnosis
from stoker.engine.protocol import Json
from stoker.launch.plan import ReportedOption
from stoker.notes import Note
from stoker.recommend import Recommendations
from stoker.server import anthropic, context, metrics, native, openapi, responses, state, vectors
from stoker.server.anthropic.request import FIELDS as MESSAGES_FIELDS
from stoker.server.fields import Fields
from stoker.server.keys import KeyOwner
from stoker.server.ollama import embedding, generation, listing, manage, requests
from stoker.server.openai import audio, chat, completions
from stoker.server.recommend import list_recommended
from stoker.server.responses.request import FIELDS as RESPONSES_FIELDS
from stoker.server.route_table import Operation, Permission, Route
from stoker.server.web import page
from stoker.server.web.overview import Overview
from stoker.telemetry.reports import Activity, ModelStatus

_PUBLIC, _INFER, _MANAGE = Permission.PUBLIC, Permission.INFER, Permission.MANAGE
_EVENTS, _LINES = "text/event-stream", "application/x-ndjson"
_CHAT = {"model": "chat", "messages": [{"role": "user", "content": "Hello"}]}
_PROMPT = {"model": "chat", "prompt": "Once upon a time"}
_INPUT = {"model": "chat", "input": "Hello"}
_TEXT = {"model": "embed", "input": "Hello"}
_WHOLE = {"stream": False, "options": {"num_predict": 4}}
_CHOICES = {"id": str, "model": str, "choices": list[Json], "usage": Json, "timings": Json}
_COMPLETED = {"content": str, "stop": bool, "timings": Json}
_COUNT = {"input_tokens": int}
_STATUS = {"status": str}
_DONE = {"model": str, "created_at": str, "done": bool}
_HOME = Operation("The page, or for a program Ollama's greeting", gives="text/*")
_NO_CLOUD = Operation("Refused: stoker has no cloud", status=403)


def _transfer(summary: str) -> Operation:
    example = {"model": "team/model", "stream": False}
    return Operation(summary, manage.TransferRequest, example, _STATUS, _LINES)


_OPENAI = [
    Route(
        "GET",
        ["/v1/models", "/models"],
        state.list_models,
        _INFER,
        Operation("List the models", gives={"data": list[Json]}),
    ),
    Route(
        "GET",
        ["/v1/models/{name:.+}"],
        state.show_model,
        _INFER,
        Operation("Describe a model", gives={"id": str, "created": int}),
    ),
    Route(
        "POST",
        ["/v1/chat/completions", "/chat/completions"],
        chat.complete,
        _INFER,
        Operation("Answer a chat", chat.FIELDS, _CHAT | {"max_tokens": 4}, _CHOICES, _EVENTS),
    ),
    Route(
        "POST",
        ["/v1/chat/completions/input_tokens", "/chat/completions/input_tokens"],
        chat.count_input,
        _INFER,
        Operation("Count a chat's tokens", chat.FIELDS, _CHAT, _COUNT),
    ),
    Route(
        "POST",
        ["/v1/completions"],
        completions.complete,
        _INFER,
        Operation(
            "Continue a text", completions.FIELDS, _PROMPT | {"max_tokens": 4}, _CHOICES, _EVENTS
        ),
    ),
    Route(
        "POST",
        ["/v1/responses", "/responses"],
        responses.create,
        _INFER,
        Operation(
            "Create a response",
            RESPONSES_FIELDS,
            _INPUT | {"max_output_tokens": 4},
            {"id": str, "status": str, "output": list[Json], "usage": Json},
            _EVENTS,
        ),
    ),
    Route(
        "POST",
        ["/v1/responses/input_tokens", "/responses/input_tokens"],
        responses.count_input,
        _INFER,
        Operation("Count a response's input tokens", RESPONSES_FIELDS, _INPUT, _COUNT),
    ),
    Route(
        "GET",
        ["/v1/responses/{id}", "/responses/{id}"],
        responses.retrieve,
        _INFER,
        Operation("Get a stored response", gives={"id": str, "status": str, "output": list[Json]}),
    ),
    Route(
        "DELETE",
        ["/v1/responses/{id}", "/responses/{id}"],
        responses.delete,
        _INFER,
        Operation("Delete a stored response", gives={"id": str, "deleted": bool}),
    ),
    Route(
        "POST",
        ["/v1/embeddings"],
        vectors.embed,
        _INFER,
        Operation("Embed texts", vectors.OPENAI_FIELDS, _TEXT, {"data": list[Json], "usage": Json}),
    ),
    Route(
        "POST",
        ["/v1/audio/transcriptions", "/audio/transcriptions"],
        audio.transcribe,
        _INFER,
        Operation("Transcribe the form's `file`", "multipart/form-data", gives="*/*"),
    ),
    Route(
        "POST",
        ["/v1/audio/speech", "/audio/speech"],
        audio.speak,
        _INFER,
        Operation("Speak a text", Fields({"input": str}), gives="audio/*"),
    ),
]
_ANTHROPIC = [
    Route(
        "POST",
        ["/v1/messages"],
        anthropic.create,
        _INFER,
        Operation(
            "Create a message",
            MESSAGES_FIELDS,
            _CHAT | {"max_tokens": 4},
            {"id": str, "content": list[Json], "stop_reason": str, "usage": Json},
            _EVENTS,
        ),
    ),
    Route(
        "POST",
        ["/v1/messages/count_tokens"],
        anthropic.count_input,
        _INFER,
        Operation("Count a message's tokens", MESSAGES_FIELDS, _CHAT, _COUNT),
    ),
]
_LLAMA_SERVER = [
    Route(
        "GET",
        ["/v1/health", "/health"],
        state.health,
        _PUBLIC,
        Operation("Whether the server is ready", gives=_STATUS),
    ),
    Route(
        "POST",
        ["/completion", "/completions"],
        native.generation("/completion", native.COMPLETION),
        _INFER,
        Operation(
            "Continue a text", native.COMPLETION, _PROMPT | {"n_predict": 4}, _COMPLETED, _EVENTS
        ),
    ),
    Route(
        "POST",
        ["/infill"],
        native.generation("/infill", native.INFILL),
        _INFER,
        Operation("Fill in the middle", native.INFILL, None, _COMPLETED, _EVENTS),
    ),
    Route(
        "POST",
        ["/embedding", "/embeddings"],
        vectors.embed_natively,
        _INFER,
        Operation("Embed texts", vectors.NATIVE_FIELDS, _TEXT, list[Json]),
    ),
    Route(
        "POST",
        ["/v1/rerank", "/rerank", "/v1/reranking", "/reranking", "/api/rerank"],
        vectors.rerank,
        _INFER,
        Operation(
            "Rank documents. With `texts` in their place, the reply is the list of results alone",
            vectors.RERANK_FIELDS,
            {"model": "rerank", "query": "Pets", "documents": ["Cats purr.", "Iron rusts."]},
            {"results": list[Json]},
        ),
    ),
    Route(
        "POST",
        ["/tokenize", "/api/tokenize"],
        native.vocabulary("/tokenize", native.TOKENIZE),
        _INFER,
        Operation(
            "Text to tokens", native.TOKENIZE, {"model": "chat", "content": "Hi"}, {"tokens": list}
        ),
    ),
    Route(
        "POST",
        ["/detokenize", "/api/detokenize"],
        native.vocabulary("/detokenize", native.DETOKENIZE),
        _INFER,
        Operation(
            "Tokens to text", native.DETOKENIZE, {"model": "chat", "tokens": [99]}, {"content": str}
        ),
    ),
    Route(
        "POST",
        ["/apply-template"],
        chat.apply_template,
        _INFER,
        Operation("A chat's prompt", chat.FIELDS, _CHAT, {"prompt": str}),
    ),
    Route(
        "GET",
        ["/props"],
        state.props,
        _INFER,
        Operation(
            "A model's settings", gives={"default_generation_settings": Json}, asks_model=True
        ),
    ),
    # It shows how long every caller's prompt is, so it takes a manager's key.
    Route(
        "GET",
        ["/slots"],
        state.engine_state("/slots"),
        _MANAGE,
        Operation("A model's slots", gives=list[Json], asks_model=True),
    ),
    Route(
        "GET",
        ["/lora-adapters"],
        state.engine_state("/lora-adapters"),
        _INFER,
        Operation("A model's adapters", gives=list[Json], asks_model=True),
    ),
    Route(
        "POST",
        ["/lora-adapters"],
        native.set_adapter_scales,
        _MANAGE,
        Operation("Set the adapters' scales", list[Json], [], {"success": bool}, asks_model=True),
    ),
    Route(
        "POST",
        ["/models/load"],
        state.load,
        _INFER,
        Operation("Begin to load a model", Fields({}), {"model": "chat"}, {"success": bool}),
    ),
    Route(
        "GET",
        ["/models/sse"],
        state.model_events,
        _INFER,
        Operation("Follow the models' loads and unloads", gives=_EVENTS),
        answers_while_starting=True,
    ),
    Route(
        "GET",
        ["/metrics"],
        metrics.scrape,
        _INFER,
        Operation("Metrics for Prometheus", gives="text/plain"),
        answers_while_starting=True,
    ),
]
_OLLAMA = [
    Route(
        "POST",
        ["/api/chat"],
        generation.chat,
        _INFER,
        Operation(
            "Answer a chat", requests.ChatBody, _CHAT | _WHOLE, _DONE | {"message": Json}, _LINES
        ),
    ),
    Route(
        "POST",
        ["/api/generate"],
        generation.generate,
        _INFER,
        Operation(
            "Answer a prompt",
            requests.GenerateBody,
            _PROMPT | _WHOLE,
            _DONE | {"response": str},
            _LINES,
        ),
    ),
    Route(
        "POST",
        ["/api/embed"],
        embedding.embed,
        _INFER,
        Operation("Embed texts", requests.EmbedBody, _TEXT, {"embeddings": list[list[float]]}),
    ),
    Route(
        "POST",
        ["/api/embeddings"],
        embedding.embed_one,
        _INFER,
        Operation(
            "Embed one text",
            requests.EmbeddingsBody,
            {"model": "embed", "prompt": "Hello"},
            {"embedding": list[float]},
        ),
    ),
    Route(
        "GET",
        ["/api/version"],
        listing.version,
        _INFER,
        Operation("The version of Ollama's API", gives={"version": str}),
    ),
    Route(
        "GET",
        ["/api/status"],
        listing.cloud_status,
        _INFER,
        Operation("Says that the cloud is off", gives={"cloud": Json}),
    ),
    Route(
        "GET",
        ["/api/tags"],
        listing.tags,
        _INFER,
        Operation("List the models", gives={"models": list[Listed]}),
    ),
    Route(
        "GET",
        ["/api/ps"],
        listing.ps,
        _INFER,
        Operation("List the loaded models", gives={"models": list[Loaded]}),
    ),
    Route(
        "POST",
        ["/api/show"],
        listing.show,
        _INFER,
        Operation("Describe a model", listing.ShowRequest, {"model": "chat"}, Shown),
    ),
    Route(
        "POST",
        ["/api/blobs/{digest}"],
        manage.receive_blob,
        _MANAGE,
        Operation("Upload a file", "application/octet-stream", status=201),
        takes_any_size=True,
    ),
    Route(
        "HEAD",
        ["/api/blobs/{digest}"],
        manage.has_blob,
        _MANAGE,
        Operation("Whether a file has been uploaded"),
    ),
    Route(
        "POST",
        ["/api/create"],
        manage.create,
        _MANAGE,
        Operation(
            "Create a model",
            manage.CreateRequest,
            {"model": "team/model", "from": "chat", "system": "Be brief.", "stream": False},
            _STATUS,
            _LINES,
        ),
    ),
    Route(
        "POST",
        ["/api/copy"],
        manage.copy,
        _MANAGE,
        Operation(
            "Give a model a second name",
            manage.CopyRequest,
            {"source": "chat", "destination": "spare"},
        ),
    ),
    Route(
        "DELETE",
        ["/api/delete"],
        manage.delete,
        _MANAGE,
        Operation("Remove a model", manage.Named, {"model": "spare"}),
    ),
    Route("POST", ["/api/push"], manage.push, _MANAGE, _transfer("Send a model to a registry")),
    Route("POST", ["/api/pull"], manage.pull, _MANAGE, _transfer("Download a model")),
    Route(
        "GET", ["/api/experimental/model-recommendations"], listing.refuse_cloud, _INFER, _NO_CLOUD
    ),
    Route(
        "POST",
        ["/api/me", "/api/signout", "/api/experimental/web_search", "/api/experimental/web_fetch"],
        listing.refuse_cloud,
        _INFER,
        _NO_CLOUD,
    ),
    Route("DELETE", ["/api/user/keys/{key}"], listing.refuse_cloud, _MANAGE, _NO_CLOUD),
]
_STOKER = [
    Route(
        "GET",
        ["/openapi.json"],
        openapi.describe,
        _INFER,
        Operation("This description", gives={"openapi": str, "paths": Json}),
    ),
    Route(
        "DELETE",
        ["/stoker/conversations/{id}"],
        state.forget_conversation,
        _INFER,
        Operation(
            "Forget the caller's conversation that X-Stoker-Conversation named",
            gives={"deleted": int},
        ),
    ),
    Route(
        "GET",
        ["/stoker/key"],
        state.describe_key,
        _INFER,
        Operation("What the caller's key may do", gives=KeyOwner),
        answers_while_starting=True,
    ),
    Route(
        "GET",
        ["/stoker/activity"],
        state.activity,
        _INFER,
        Operation("Recent speed, queue and cache hits", gives=Activity),
        answers_while_starting=True,
    ),
    Route(
        "GET",
        ["/stoker/ps"],
        state.list_loaded,
        _INFER,
        Operation("List the loaded models", gives={"models": list[ModelStatus]}),
        answers_while_starting=True,
    ),
    Route(
        "GET",
        ["/stoker/notes"],
        state.notes,
        _INFER,
        Operation("Warnings about a model", gives={"notes": list[Note]}, asks_model=True),
    ),
    Route(
        "GET",
        ["/stoker/context"],
        context.usable_context,
        _INFER,
        Operation("The most tokens for one request", gives={"context": int}, asks_model=True),
    ),
    Route(
        "GET",
        ["/stoker/recommend"],
        list_recommended,
        _MANAGE,
        Operation("Which good current models fit this machine", gives=Recommendations),
    ),
    Route(
        "POST",
        ["/stoker/stop", "/models/unload"],
        state.unload,
        _MANAGE,
        Operation("Unload a model", Fields({}), {"model": "chat"}, {"model": str, "state": str}),
    ),
]
_PAGE = [
    Route("GET", ["/"], page.home, _PUBLIC, _HOME, answers_while_starting=True),
    Route(
        "GET",
        ["/stoker/page/{name:.+}"],
        page.static_file,
        _PUBLIC,
        Operation("A file of the page", gives="*/*"),
        answers_while_starting=True,
    ),
    Route(
        "GET",
        ["/stoker/overview"],
        page.show_overview,
        _INFER,
        Operation("For the page: the models, each with its engine or its damage", gives=Overview),
        answers_while_starting=True,
    ),
    Route(
        "POST",
        ["/stoker/markdown"],
        page.render_markdown,
        _INFER,
        Operation(
            "For the page: Markdown as a tree of elements",
            "text/plain",
            "**Hello**",
            {"blocks": list, "settled_blocks": int, "settled_lines": int},
        ),
        answers_while_starting=True,
        only_reads=True,
    ),
    Route(
        "GET",
        ["/stoker/plan"],
        page.plan,
        _MANAGE,
        Operation(
            "How a model would be started, and why",
            gives={
                "args": list[str],
                "options": list[ReportedOption],
                "notes": list[Note],
                "memory": Json,
            },
            asks_model=True,
        ),
    ),
    Route(
        "POST",
        ["/stoker/doctor/log"],
        page.diagnose_log,
        _MANAGE,
        Operation(
            "Diagnose a log", "text/plain", "load_tensors: offloaded 0/33 layers to GPU", Diagnosis
        ),
        answers_while_starting=True,
    ),
    Route(
        "POST",
        ["/stoker/doctor/machine"],
        page.check_machine,
        _MANAGE,
        Operation("Check the machine", gives=Diagnosis),
        answers_while_starting=True,
    ),
]
_GREETING = Route("GET", ["/"], state.greet, _PUBLIC, _HOME)
_BARE_PREFIX = Route("GET", [""], page.add_slash, _PUBLIC, _HOME, answers_while_starting=True)


def routes_by_dialect(*, serves_page: bool, has_prefix: bool) -> dict[str, list[Route]]:
    home = [*_PAGE, *([_BARE_PREFIX] if has_prefix else [])] if serves_page else [_GREETING]
    return {
        "OpenAI": _OPENAI,
        "Anthropic": _ANTHROPIC,
        "llama-server": _LLAMA_SERVER,
        "Ollama": _OLLAMA,
        "stoker": [*home, *_STOKER],
    }
