"""Gives every failure the shape of the dialect that was spoken, and the words its caller may see.

The engine's log and the server's paths are only for a caller who may manage.
"""

import logging
import re
from collections.abc import Iterable
from dataclasses import replace

from aiohttp import web
from aiohttp.typedefs import Handler

from stoker.engine import quirks
from stoker.engine.client import EngineRefusalError
from stoker.engine.protocol import Json
from stoker.errors import (
    DoesNotFitError,
    EngineError,
    InputError,
    NotFoundError,
    QueueFullError,
    StokerError,
    UnavailableError,
)
from stoker.inference.errors import ApiError, PromptTooLongError, TooLongError
from stoker.models.layers import DamagedModelError
from stoker.notes import Note
from stoker.server.catalog import UnservableError
from stoker.server.route_table import PREFIX
from stoker.server.services import HOLDER, RECORD, json_response
from stoker.telemetry.requests import RequestFailure

log = logging.getLogger("stoker")

_STATUSES = {InputError: 400, NotFoundError: 404, UnavailableError: 503, DoesNotFitError: 507}
_OLLAMA_BUSY = "server busy, please try again.  maximum pending requests exceeded"
# By status: llama-server's error type, then Anthropic's.
_TYPES = {
    400: ("invalid_request_error", "invalid_request_error"),
    401: ("authentication_error", "authentication_error"),
    403: ("permission_error", "permission_error"),
    404: ("not_found_error", "not_found_error"),
    405: ("invalid_request_error", "invalid_request_error"),
    408: ("timeout_error", "timeout_error"),
    413: ("invalid_request_error", "request_too_large"),
    429: ("rate_limit_error", "rate_limit_error"),
    500: ("server_error", "api_error"),
    501: ("not_supported_error", "invalid_request_error"),
    503: ("unavailable_error", "overloaded_error"),
}
_LABEL_HEADER = "X-Stoker-Error"
_PATH = re.compile(r"""(?<![^\s'"(=])(?:/(?!v1/|api/|models/load\b)[^\s/]+[/.]\w|[A-Z]:\\)""")
"""The start of an absolute path, but not of a route that a message may recommend."""
_CLAUSE_END = re.compile(r"[.:](?:\s|$)|\n")


class QuotaError(ApiError):
    def __init__(self, message: str, seconds: int) -> None:
        super().__init__(429, message)
        self.seconds = seconds
        """Until the request may be tried again."""


@web.middleware
async def render_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except StokerError as error:
        return _respond(request, error)
    except web.HTTPError as error:
        return _respond(request, ApiError(error.status, _explain(request, error)))
    except ConnectionError:
        return web.Response(status=499)
    except Exception as error:
        return _respond(request, _logged_bug(request, error))


def describe(error: StokerError) -> Json:
    """Returns llama-server's error object, which OpenAI's clients read too."""
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 500)
    details: Json = {}
    if isinstance(error, ApiError | EngineRefusalError):
        status, details = error.status, error.details
    is_engines = isinstance(error, EngineRefusalError) and status == 500
    if is_engines and quirks.CALLER_FAULT.search(str(error)):
        status, details = 400, {}
    kind = _TYPES.get(status, _TYPES[500])[0]
    return {"code": status, "message": str(error), "type": kind, **details}


def describe_for_anthropic(error: StokerError) -> Json:
    described = describe(error)
    kind = _TYPES.get(described["code"], _TYPES[500])[1]
    return {"type": "error", "error": {**described, "type": kind}}


def _in_dialect(request: web.Request, error: StokerError) -> StokerError:
    """Rewords an input that is too long, since each dialect's agents look for their own words."""
    if not isinstance(error, TooLongError):
        return error
    path, details = request.path.removeprefix(request.app[PREFIX]), error.details
    if not isinstance(error, PromptTooLongError):
        if not path.startswith("/api/embed"):
            return error
        # Some of Ollama's clients compare the whole message.
        return ApiError(400, "the input length exceeds the context length", label=error.label)
    tokens, context = error.tokens, error.context
    if path.startswith("/api/"):
        text = f"the input length exceeds the context length: {tokens} tokens for {context}."
    elif path.startswith("/v1/messages"):
        text = f"prompt is too long: {tokens} tokens > {context} maximum."
    elif path.startswith("/v1/") or path.endswith(("/chat/completions", "/responses")):
        details = details | {"code": "context_length_exceeded"}
        text = (
            f"This model's maximum context length is {context} tokens. However, your messages "
            f"resulted in {tokens} tokens, which exceeds the available context size."
        )
    else:
        return error
    return ApiError(400, f"{text} {error.advice}", label=error.label, **details)


def without_cause(text: str) -> str:
    """Keeps the first clause, which says what failed, unless even that names a file."""
    opening = _CLAUSE_END.split(text, 1)[0]
    opening = "A file of the server's cannot be used" if _PATH.search(opening) else opening
    return f"{opening}. Whoever manages the server can see the cause."


def notes_for(manages: bool, notes: Iterable[Note]) -> tuple[Note, ...]:
    """A note may quote the failed load that the model's launch has worked around."""
    return tuple(
        replace(note, text=without_cause(note.text))
        if not manages and _PATH.search(note.text)
        else note
        for note in notes
    )


def record_failure(request: web.Request, error: StokerError, status: int | None = None) -> None:
    """Leaves out the error's message, which may quote the request."""
    described = describe(error)
    request[RECORD].failure = RequestFailure(status or described["code"], described["type"])


def failure_in_stream(
    request: web.Request, response: web.StreamResponse, error: Exception
) -> StokerError:
    """Returns what a stream's last event says. Raises `error` if no such event is to be sent."""
    if not response.prepared or isinstance(error, ConnectionError):
        raise error
    known = error if isinstance(error, StokerError) else _logged_bug(request, error)
    record_failure(request, shown := _for_caller(request, known))
    return shown


def _logged_bug(request: web.Request, error: Exception) -> StokerError:
    log.error("The request %s failed", request[RECORD].id, exc_info=error)
    return StokerError("stoker failed; its log has the details.")


def _for_caller(request: web.Request, error: StokerError) -> StokerError:
    if _exposes_server(error) and not (HOLDER in request and request[HOLDER].manages):
        return ApiError(describe(error)["code"], without_cause(str(error)))
    return _in_dialect(request, error)


def _exposes_server(error: StokerError) -> bool:
    """Any error may name a file, but a path in a refusal of the request is the caller's own."""
    if isinstance(error, EngineError | DamagedModelError | UnservableError):
        return True
    is_refusal = isinstance(error, ApiError | EngineRefusalError) and error.status < 500
    return not (is_refusal or isinstance(error, NotFoundError)) and bool(_PATH.search(str(error)))


def _explain(request: web.Request, error: web.HTTPError) -> str:
    if isinstance(error, web.HTTPMethodNotAllowed):
        return f"{request.path} takes {' or '.join(sorted(error.allowed_methods))}."
    if isinstance(error, web.HTTPNotFound):
        return f"There is no route {request.method} {request.path}. Check the base URL."
    return error.reason


def _respond(request: web.Request, error: StokerError) -> web.Response:
    error = _for_caller(request, error)
    described = describe(error)
    body: Json = {"error": described}
    status = error.status if isinstance(error, ApiError) else described["code"]
    if request.path.startswith(request.app[PREFIX] + "/api/"):
        body = {"error": _OLLAMA_BUSY if isinstance(error, QueueFullError) else str(error)}
        status = 500 if status == _STATUSES[DoesNotFitError] else status
    elif "/v1/messages" in request.path:
        body = describe_for_anthropic(error)
    record_failure(request, error, status)
    response = json_response(body, status)
    if isinstance(error, ApiError) and error.label:
        response.headers[_LABEL_HEADER] = error.label
    if response.status == 503:
        response.headers["Retry-After"] = "1"
    elif isinstance(error, QuotaError):
        response.headers["Retry-After"] = str(error.seconds)
    elif response.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif response.status == 408:
        response.force_close()
    return response
