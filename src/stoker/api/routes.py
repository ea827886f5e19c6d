"""The routes, and so also the whole of what a caller can reach of an engine."""

from aiohttp import web
from aiohttp.typedefs import Handler

from stoker import __version__
from stoker.api import anthropic, metrics, native, responses, state, vectors
from stoker.api.access import ACCESS, PUBLIC_ROUTE, Access, add_cors_headers, guard
from stoker.api.errors import MAX_BODY_BYTES, PREFIX, render_errors
from stoker.api.fields import add_ignored_header
from stoker.api.ollama import embedding, generation, manage, service
from stoker.api.openai import audio, chat, completions
from stoker.api.request_log import RequestLog, add_id_header
from stoker.api.services import SERVICES, Services, add_truncated_header
from stoker.runtime.instance import EngineLostError


def _also_bare(path: str) -> tuple[str, str]:
    return f"/v1{path}", path


_PUBLIC: dict[tuple[str, ...], Handler] = {_also_bare("/health"): state.health}
_GET: dict[tuple[str, ...], Handler] = {
    _also_bare("/models"): state.list_models,
    ("/v1/models/{name:.+}",): state.show_model,
    ("/props",): state.props,
    ("/slots",): state.engine_state("/slots"),
    ("/metrics",): metrics.scrape,
    ("/lora-adapters",): state.engine_state("/lora-adapters"),
    ("/stoker/activity",): state.activity,
    ("/stoker/notes",): state.notes,
    ("/stoker/ps",): state.list_loaded,
    ("/api/version",): service.version,
    ("/api/status",): service.status,
    ("/api/experimental/model-recommendations",): service.refuse_cloud,
}
_POST: dict[tuple[str, ...], Handler] = {
    _also_bare("/chat/completions"): chat.complete,
    _also_bare("/chat/completions/input_tokens"): chat.count_tokens,
    ("/v1/completions",): completions.complete,
    _also_bare("/responses"): responses.create,
    _also_bare("/responses/input_tokens"): responses.count_tokens,
    ("/v1/embeddings",): vectors.embed,
    _also_bare("/audio/transcriptions"): audio.transcribe,
    _also_bare("/audio/speech"): audio.speak,
    ("/v1/messages",): anthropic.create,
    ("/v1/messages/count_tokens",): anthropic.count_tokens,
    ("/completion", "/completions"): native.generation("/completion", native.COMPLETION),
    ("/infill",): native.generation("/infill", native.INFILL),
    ("/embedding", "/embeddings"): vectors.embed_natively,
    (*_also_bare("/rerank"), *_also_bare("/reranking"), "/api/rerank"): vectors.rerank,
    ("/tokenize", "/api/tokenize"): native.vocabulary("/tokenize", native.TOKENIZE),
    ("/detokenize", "/api/detokenize"): native.vocabulary("/detokenize", native.DETOKENIZE),
    ("/apply-template",): chat.apply_template,
    ("/lora-adapters",): native.set_adapter_scales,
    ("/stoker/stop",): state.unload,
    ("/api/chat",): generation.converse,
    ("/api/generate",): generation.generate,
    ("/api/embed",): embedding.embed,
    ("/api/embeddings",): embedding.embed_one,
    ("/api/me", "/api/signout"): service.refuse_cloud,
    ("/api/experimental/web_search", "/api/experimental/web_fetch"): service.refuse_cloud,
}
_DELETE: dict[tuple[str, ...], Handler] = {("/api/user/keys/{key}",): service.refuse_cloud}


def build_api(
    services: Services, access: Access, prefix: str = "", home: Handler | None = None
) -> web.Application:
    app = web.Application(
        middlewares=[
            RequestLog(services.settings.logs_polls).middleware,
            render_errors,
            state.refuse_while_starting,
            guard,
            _retry_after_crash,
        ],
        client_max_size=MAX_BODY_BYTES,
    )
    app[SERVICES], app[ACCESS], app[PREFIX] = services, access, prefix
    app.on_response_prepare.extend([_add_server_header, add_cors_headers, add_ignored_header])
    app.on_response_prepare.extend([add_truncated_header, add_id_header])
    app[metrics.ENGINE_REPORTS] = metrics.EngineReports()
    for paths, handler in {("/",): home or state.greet, **_PUBLIC}.items():
        for path in paths:
            app.router.add_get(prefix + path, handler, name=PUBLIC_ROUTE + path.replace("/", "_"))
    for add, routes in ((web.get, _GET), (web.post, _POST), (web.delete, _DELETE)):
        for paths, handler in routes.items():
            app.add_routes([add(prefix + path, handler) for path in paths])
    app.add_routes(web.route(r.method, prefix + r.path, r.handler) for r in manage.ROUTES)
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
