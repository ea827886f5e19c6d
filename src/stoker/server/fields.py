"""A documented field is honoured, refused by name, or reported as ignored; never just dropped."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, cast
from urllib.parse import quote

import msgspec
from aiohttp import web

from stoker.scheduler.instance import Json
from stoker.server.errors import refuse
from stoker.server.services import IGNORED, Call

if TYPE_CHECKING:
    from typing_extensions import TypeForm

Value = TypeVar("Value")

Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
TokenLimit = Annotated[int, msgspec.Meta(ge=-1, le=2**31 - 1)]
"""-1 is the engine's word for no limit."""

_STOKERS_OWN = ("id_slot",)
_MOST_IGNORED = 32
_LONGEST_IGNORED = 64


@dataclass(frozen=True)
class Unsupported:
    advice: str
    harmless: tuple[object, ...] = ()
    """Values that ask for what happens anyway."""


@dataclass(frozen=True)
class Fields:
    """A route's fields. Those not listed go to the engine, so its newer ones work."""

    types: Mapping[str, Any]
    """Checked here because the engine puts its default in place of a value of the wrong type."""
    required: tuple[str, ...] = ()
    unsupported: Mapping[str, Unsupported] = field(default_factory=dict)
    hints: tuple[str, ...] = ()
    """Labels, advice and hosted extras: a reply without them is still right."""

    def accept(self, call: Call) -> Json:
        """The body without what has been dealt with."""
        body = dict(call.body)
        for name in self.required:
            if name not in body:
                raise refuse(name, "is required.")
        for name in self.types.keys() & body.keys():
            if isinstance(body[name], float) and body[name].is_integer() and body[name] < 2**53:
                body[name] = int(body[name])  # Some JSON writers spell 40 as 40.0.
            typed(body[name], self.types[name], name)
        for name, rule in self.unsupported.items():
            if name in body and body.pop(name) not in rule.harmless:
                raise refuse(name, f"is not supported. {rule.advice}")
        for name in (*self.hints, *_STOKERS_OWN):
            if body.pop(name, False) is not False:
                report_ignored(call, name)
        return without_empty_stops(body) if "stop" in self.types else body


def without_empty_stops(body: Json) -> Json:
    """The engine finds an empty stop string before the first token, and writes nothing."""
    stop = body.get("stop", [])
    words = [stop] if isinstance(stop, str) else stop
    if "" not in words:
        return body
    rest = {name: value for name, value in body.items() if name != "stop"}
    return rest | {"stop": [word for word in words if word]} if any(words) else rest


def typed(value: object, kind: "TypeForm[Value]", name: str) -> Value:
    try:
        return cast("Value", msgspec.convert(value, kind))
    except msgspec.ValidationError as error:
        raise refuse(name, f"is invalid: {str(error).replace('`$', f'`{name}')}.") from None


def report_ignored(call: Call, name: str) -> None:
    """`name` may be the caller's own text: the header gets it percent-encoded and bounded."""
    names = call.request.setdefault(IGNORED, [])
    shown = quote(name[:_LONGEST_IGNORED], safe="", errors="replace")[:_LONGEST_IGNORED]
    if shown not in names and len(names) < _MOST_IGNORED:
        names.append(shown)


async def add_ignored_header(request: web.Request, response: web.StreamResponse) -> None:
    if names := request.get(IGNORED):
        response.headers["X-Stoker-Ignored"] = ", ".join(names)


SAMPLING: dict[str, Any] = {
    "stream": bool,
    "stream_options": dict,
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "seed": int,
    "stop": str | list[str],
    "frequency_penalty": float,
    "presence_penalty": float,
    "repeat_penalty": float,
    "logit_bias": dict[str, float | bool] | list[tuple[int | str, float | bool]],
    "max_tokens": TokenLimit,
    "n_predict": TokenLimit,
    "n": Positive,
    "n_cmpl": Positive,
    "n_keep": TokenLimit,
    "thinking_budget_tokens": TokenLimit,
    "grammar": str,
    "json_schema": dict,
}
ACCOUNT_HINTS = (
    "user",
    "metadata",
    "safety_identifier",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "store",
)
NOT_OFFERED = Unsupported("It needs a hosted service; leave it out.", ([], {}))
