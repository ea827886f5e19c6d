"""Every failure, in the error shape of the dialect that was spoken."""

import logging
import re

from aiohttp import web
from aiohttp.typedefs import Handler

from stoker.errors import (
    DoesNotFitError,
    InputError,
    NotFoundError,
    QueueFullError,
    StokerError,
    UnavailableError,
)
from stoker.scheduler.instance import EngineRefusalError, Json
from stoker.server.route_table import PREFIX
from stoker.server.services import json_response
from stoker.telemetry.requests import Failure, current_request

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
# The engine answers these faults of the caller with 500, which clients retry.
_CALLER_FAULTS = re.compile(
    r"Jinja Exception|Failed to load image|base64|Invalid ur[il]|Failed to parse (messages|tools)"
    r"|Failed to parse tool call arguments|requires --jinja|json\.exception|Cannot use both"
    r"|Cannot specify grammar|JSON schema conversion|must be a string|invalid tokens?"
    r"|_M_range_check|Unknown reasoning format",
    re.IGNORECASE,
)


class ApiError(StokerError):
    def __init__(self, status: int, message: str, **details: object) -> None:
        super().__init__(message)
        self.status = status
        self.details = details


class QuotaError(ApiError):
    def __init__(self, message: str, seconds: int) -> None:
        super().__init__(429, message)
        self.seconds = seconds
        """Until the request may be tried again."""


def refuse(field: str, reason: str) -> ApiError:
    return ApiError(400, f"`{field}` {reason}", param=field)


def over_limit(subject: str, limit: str, advice: str, field: str | None = None) -> ApiError:
    details = {"param": field} if field else {}
    return ApiError(400, f"{subject} is over the limit of {limit}. {advice}", **details)


def speaks_ollama(request: web.Request) -> bool:
    return request.path.startswith(request.app[PREFIX] + "/api/")


def describe(error: StokerError) -> Json:
    """llama-server's error object, which OpenAI's clients read too."""
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 500)
    details: Json = {}
    if isinstance(error, ApiError | EngineRefusalError):
        status, details = error.status, error.details
    if (
        isinstance(error, EngineRefusalError)
        and status == 500
        and _CALLER_FAULTS.search(str(error))
    ):
        status, details = 400, {}
    kind = _TYPES.get(status, _TYPES[500])[0]
    return {"code": status, "message": str(error), "type": kind, **details}


def describe_for_anthropic(error: StokerError) -> Json:
    described = describe(error)
    kind = _TYPES.get(described["code"], _TYPES[500])[1]
    return {"type": "error", "error": {**described, "type": kind}}


def record_failure(error: StokerError, status: int | None = None) -> None:
    """Not its message, which may quote the request."""
    described = describe(error)
    current_request().failure = Failure(status or described["code"], described["type"])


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
    except Exception:
        log.exception("The request %s failed", current_request().id)
        return _respond(request, StokerError("stoker failed; its log has the details."))


def _explain(request: web.Request, error: web.HTTPError) -> str:
    if isinstance(error, web.HTTPMethodNotAllowed):
        return f"{request.path} takes {' or '.join(sorted(error.allowed_methods))}."
    if isinstance(error, web.HTTPNotFound):
        return f"There is no route {request.method} {request.path}. Check the base URL."
    return error.reason


def _respond(request: web.Request, error: StokerError) -> web.Response:
    described = describe(error)
    body: Json = {"error": described}
    status = error.status if isinstance(error, ApiError) else described["code"]
    if speaks_ollama(request):
        body = {"error": _OLLAMA_BUSY if isinstance(error, QueueFullError) else str(error)}
        status = 500 if isinstance(error, DoesNotFitError) else status
    elif "/v1/messages" in request.path:
        body = describe_for_anthropic(error)
    record_failure(error, status)
    response = json_response(body, status)
    if response.status == 503:
        response.headers["Retry-After"] = "1"
    elif isinstance(error, QuotaError):
        response.headers["Retry-After"] = str(error.seconds)
    elif response.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif response.status == 408:
        response.force_close()
    return response
