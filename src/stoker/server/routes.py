"""The routes, and so also the whole of what a caller can reach of an engine."""

from aiohttp import web
from aiohttp.typedefs import Handler

from stoker import __version__
from stoker.scheduler.instance import EngineLostError
from stoker.server import anthropic, limits, metrics, native, openapi, responses, state, vectors
from stoker.server.access import ACCESS, QUOTAS, Access, Quotas, add_cors_headers, count_work, guard
from stoker.server.errors import render_errors
from stoker.server.fields import add_ignored_header
from stoker.server.ollama import embedding, generation, listing, manage
from stoker.server.openai import audio, chat, completions
from stoker.server.request_log import RequestLog, add_id_header
from stoker.server.route_table import PREFIX, ROWS, Permission, Route, add_routes
from stoker.server.services import SERVICES, Services, add_truncated_header
from stoker.server.timeouts import limit_body, pace_reply, watch_reader


def _also_bare(path: str) -> tuple[str, str]:
    return f"/v1{path}", path


def _infer(method: str, paths: tuple[str, ...], handler: Handler) -> Route:
    return Route(method, paths, handler, Permission.INFER)


_WEB_SEARCH = ("/api/experimental/web_search", "/api/experimental/web_fetch")
ROUTES = (
    Route("GET", _also_bare("/health"), state.health, Permission.PUBLIC),
    # OpenAI
    _infer("GET", _also_bare("/models"), state.list_models),
    _infer("GET", ("/v1/models/{name:.+}",), state.show_model),
    _infer("POST", _also_bare("/chat/completions"), chat.complete),
    _infer("POST", _also_bare("/chat/completions/input_tokens"), chat.count_tokens),
    _infer("POST", ("/v1/completions",), completions.complete),
    _infer("POST", _also_bare("/responses"), responses.create),
    _infer("POST", _also_bare("/responses/input_tokens"), responses.count_tokens),
    _infer("POST", ("/v1/embeddings",), vectors.embed),
    _infer("POST", _also_bare("/audio/transcriptions"), audio.transcribe),
    _infer("POST", _also_bare("/audio/speech"), audio.speak),
    # Anthropic
    _infer("POST", ("/v1/messages",), anthropic.create),
    _infer("POST", ("/v1/messages/count_tokens",), anthropic.count_tokens),
    # llama-server
    _infer(
        "POST", ("/completion", "/completions"), native.generation("/completion", native.COMPLETION)
    ),
    _infer("POST", ("/infill",), native.generation("/infill", native.INFILL)),
    _infer("POST", ("/embedding", "/embeddings"), vectors.embed_natively),
    _infer(
        "POST", (*_also_bare("/rerank"), *_also_bare("/reranking"), "/api/rerank"), vectors.rerank
    ),
    _infer("POST", ("/tokenize", "/api/tokenize"), native.vocabulary("/tokenize", native.TOKENIZE)),
    _infer(
        "POST",
        ("/detokenize", "/api/detokenize"),
        native.vocabulary("/detokenize", native.DETOKENIZE),
    ),
    _infer("POST", ("/apply-template",), chat.apply_template),
    _infer("GET", ("/props",), state.props),
    _infer("GET", ("/metrics",), metrics.scrape),
    _infer("GET", ("/lora-adapters",), state.engine_state("/lora-adapters")),
    Route("POST", ("/lora-adapters",), native.set_adapter_scales),
    # It shows how long every caller's prompt is.
    Route("GET", ("/slots",), state.engine_state("/slots")),
    # Ollama
    _infer("POST", ("/api/chat",), generation.converse),
    _infer("POST", ("/api/generate",), generation.generate),
    _infer("POST", ("/api/embed",), embedding.embed),
    _infer("POST", ("/api/embeddings",), embedding.embed_one),
    _infer("GET", ("/api/version",), listing.version),
    _infer("GET", ("/api/status",), listing.status),
    _infer("GET", ("/api/experimental/model-recommendations",), listing.refuse_cloud),
    _infer("POST", ("/api/me", "/api/signout", *_WEB_SEARCH), listing.refuse_cloud),
    Route("DELETE", ("/api/user/keys/{key}",), listing.refuse_cloud),
    Route("GET", ("/api/tags",), listing.tags, Permission.INFER),
    Route("GET", ("/api/ps",), listing.ps, Permission.INFER),
    Route("POST", ("/api/show",), listing.show, Permission.INFER),
    *manage.ROUTES,
    # stoker
    _infer("GET", ("/openapi.json",), openapi.describe),
    _infer("GET", ("/stoker/activity",), state.activity),
    _infer("DELETE", ("/stoker/conversations/{id}",), state.forget_conversation),
    _infer("GET", ("/stoker/key",), state.describe_key),
    _infer("GET", ("/stoker/notes",), state.notes),
    _infer("GET", ("/stoker/ps",), state.list_loaded),
    Route("POST", ("/stoker/stop",), state.unload),
)


def build_api(
    services: Services, access: Access, prefix: str = "", home: Handler | None = None
) -> web.Application:
    app = web.Application(
        middlewares=[
            RequestLog(services.settings.logs_polls).middleware,
            pace_reply,
            render_errors,
            guard,
            state.refuse_while_starting,
            count_work,
            limit_body,
            _retry_after_crash,
        ],
        client_max_size=limits.BODY_BYTES,
    )
    app[SERVICES], app[ACCESS], app[PREFIX] = services, access, prefix
    app[ROWS], app[QUOTAS] = {}, Quotas()
    app.on_response_prepare.extend([_add_server_header, add_cors_headers, add_ignored_header])
    app.on_response_prepare.extend([add_truncated_header, add_id_header, watch_reader])
    app[metrics.ENGINE_REPORTS] = metrics.EngineReports()
    add_routes(app, (Route("GET", ("/",), home or state.greet, Permission.PUBLIC), *ROUTES))
    return app


@web.middleware
async def _retry_after_crash(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Only once, since the request may be the cause. A stream that has begun does not get here."""
    try:
        return await handler(request)
    except EngineLostError:
        return await handler(request)


async def _add_server_header(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["Server"] = f"stoker/{__version__}"
