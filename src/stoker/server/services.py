"""What handlers work with."""

import asyncio
import json
import logging
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace

import msgspec
from aiohttp import web

from stoker.errors import InputError
from stoker.inference.media import MediaSources
from stoker.kvcache.callers import LOCAL
from stoker.launch.config import ModelConfig
from stoker.models.model import Model
from stoker.notes import Note
from stoker.scheduler.catalog import Catalog
from stoker.scheduler.instance import Instance, Json
from stoker.scheduler.launch import LoadOptions, Window
from stoker.scheduler.runtime import Runtime
from stoker.server import limits
from stoker.server.bodies import check_shape, read_payload
from stoker.server.keys import KeyOwner
from stoker.settings import Settings
from stoker.telemetry.requests import current_request

log = logging.getLogger("stoker")


@dataclass(frozen=True)
class Services:
    catalog: Catalog
    runtime: Runtime
    settings: Settings
    started: asyncio.Event
    """Set once the model named on the command line, if any, has first loaded."""
    notes: tuple[Note, ...] = ()
    """About the engine, whatever the model."""
    media: MediaSources = field(default_factory=MediaSources)


SERVICES = web.AppKey("services", Services)
HOLDER = web.RequestKey("holder", KeyOwner)
"""Of the request's key. A request to a public route has none."""
IGNORED = web.RequestKey("ignored", list[str])


@dataclass(frozen=True)
class Call:
    """A request with its body read and its model found."""

    request: web.Request
    body: Json
    model: Model
    terms: LoadOptions = field(default_factory=LoadOptions)
    truncate: bool | None = None
    """The request's own field."""
    drops_turns: bool = False
    """Whether its dialect lets a chat's oldest turns go unasked."""

    def __post_init__(self) -> None:
        current_request().tally = self.services.runtime.recorder.of(self.model)

    @classmethod
    async def read(cls, request: web.Request) -> "Call":
        body = await read_json(request)
        if not isinstance(body, dict):
            raise InputError("The request body must be a JSON object.")
        if len(body) > limits.FIELDS:
            raise InputError(f"The request is over the limit of {limits.FIELDS} fields. Send less.")
        # To clients null means absent; the engine fails on some nulls.
        return cls.of(request, {name: value for name, value in body.items() if value is not None})

    @classmethod
    def of(cls, request: web.Request, body: Json) -> "Call":
        name = body.get("model") or request.query.get("model")
        if not isinstance(name, str | None):
            raise InputError("`model` must be a string.")
        return cls(request, body, request.app[SERVICES].catalog.find(name))

    @property
    def services(self) -> Services:
        return self.request.app[SERVICES]

    @property
    def config(self) -> ModelConfig:
        return self.services.runtime.config_of(self.model, self.terms)

    def lease(self, slots: int = 1) -> AbstractAsyncContextManager[Instance]:
        terms, holder = self.terms, self.request[HOLDER]
        unused = self.services.runtime.overruled(self.model, terms)
        # It would unload or pin a model for everybody.
        if terms.keep_alive is not None and not (holder.manages or holder.owner == LOCAL):
            terms = replace(terms, keep_alive=None)
            unused.append("keep_alive")
        ignored = self.request.setdefault(IGNORED, [])
        ignored += [name for name in unused if name not in ignored]
        return self.services.runtime.lease(self.model, slots, terms)

    def window(self, instance: Instance) -> Window:
        return self.services.runtime.window(self.model, self.terms, instance)

    def needing(self, tokens: int) -> "Call":
        """Its leases grow an automatic context to hold so many, as far as that can."""
        return replace(self, terms=replace(self.terms, min_context=tokens))

    def cuts(self, asked: bool | None = None) -> bool:
        """Whether input that is too long may lose anything, if only whole turns."""
        is_unasked = asked is None and self.truncate is None
        return self.cuts_text(asked) or (is_unasked and self.drops_turns)

    def cuts_text(self, asked: bool | None = None) -> bool:
        """Whether a message or an input may lose a part. `asked` is a dialect's own field."""
        asked = self.truncate if asked is None else asked
        return self.config.truncate if asked is None else asked


def find_model(request: web.Request, name: object = None) -> Model:
    """Finds the model of that name or of the query's `model`, and counts the request for it."""
    name = name or request.query.get("model")
    if not isinstance(name, str | None):
        raise InputError("`model` must be a string.")
    services = request.app[SERVICES]
    model = services.catalog.find(name)
    current_request().tally = services.runtime.recorder.of(model)
    return model


def report_truncated(call: Call, tokens: int) -> None:
    """Before the request's reply begins."""
    current_request().truncated_tokens += tokens
    log.warning(
        "%s: dropped %d tokens of the input to %s to fit the context. Raise num_ctx to keep more.",
        call.model.name,
        tokens,
        call.request.path,
    )


async def add_truncated_header(request: web.Request, response: web.StreamResponse) -> None:
    if tokens := current_request().truncated_tokens:
        response.headers["X-Stoker-Truncated"] = str(tokens)


async def read_json(request: web.Request) -> object:
    """Whatever the content type: `curl -d` sends that of a form."""
    data = await read_payload(request)
    if not data.strip():
        raise InputError("The request has no body. Send a JSON object.")
    check_shape(data)
    try:
        return msgspec.json.decode(_as_utf8(data))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"The request body is not valid JSON: {error}.") from None


def _as_utf8(data: bytes) -> bytes:
    """`curl -d @file` sends the file as an editor saved it."""
    encoding = json.detect_encoding(data)
    return data if encoding == "utf-8" else data.decode(encoding).encode()


def json_response(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json", charset="utf-8")
