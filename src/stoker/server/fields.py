"""Checks a body's fields, and reads those that the chat dialects share with llama-server.

A documented field is honoured, refused by name, or reported as ignored; never just dropped.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from stoker.engine.protocol import Json
from stoker.inference.call import Call
from stoker.inference.errors import Value, refuse, typed
from stoker.inference.request import ChatRequest, Count, Message, Sampling, Truncation
from stoker.inference.schemas import asked_schema

if TYPE_CHECKING:
    from typing_extensions import TypeForm


_STOKERS_OWN = ("id_slot",)
SAMPLING: dict[str, Any] = {
    "stream": bool,
    "stream_options": dict,
    **Sampling.__annotations__,
    "grammar": str,
    "json_schema": dict,
}
"""The types of the fields that every route for generation takes."""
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
_DEFAULT_ALTERNATIVES = 20
_READ_ELSEWHERE = ("messages", "tools", "tool_choice")


@dataclass(frozen=True)
class Unsupported:
    advice: str
    harmless: tuple[object, ...] = ()
    """Values that ask for what happens anyway."""


NOT_OFFERED = Unsupported("It needs a hosted service; leave it out.", ([], {}))


@dataclass(frozen=True)
class Fields:
    """A route's fields. Those not listed go to the engine, so its newer ones work."""

    types: Mapping[str, Any]
    """Checked here because the engine puts its default in place of a value of the wrong type."""
    required: tuple[str, ...] = ()
    unsupported: Mapping[str, Unsupported] = field(default_factory=dict)
    hints: tuple[str, ...] = ()
    """Labels, advice and hosted extras: a reply without them is still right."""

    def accept(self, call: Call, given: Json) -> Json:
        """Checks the body, and returns a copy without what has been dealt with."""
        body = dict(given)
        for name in self.required:
            if name not in body:
                raise refuse(name, "is required.")
        for name in self.types.keys() & body.keys():
            if isinstance(body[name], float) and body[name].is_integer() and body[name] < 2**53:
                body[name] = int(body[name])  # Some JSON writers spell 40 as 40.0.
            typed(body[name], self.types[name], name)
        if body.get("ignore_eos") and (body.get("grammar") or asked_schema(body) is not None):
            raise refuse("ignore_eos", "cannot go with a grammar or a schema, which has to end.")
        for name, rule in self.unsupported.items():
            if name in body and body.pop(name) not in rule.harmless:
                raise refuse(name, f"is not supported. {rule.advice}")
        for name in (*self.hints, *_STOKERS_OWN):
            if body.pop(name, False) is not False:
                call.ignore(name)
        return _without_empty_stops(body) if "stop" in self.types else body


def chat_request(body: Json, messages: list[Message]) -> ChatRequest:
    """Reads what is left of a body once its dialect has taken out its own fields."""
    fields = {name: value for name, value in body.items() if name not in _READ_ELSEWHERE}

    def take(name: str, kind: "TypeForm[Value]", default: Value) -> Value:
        return typed(fields.pop(name), kind, name) if name in fields else default

    if fields.get("grammar") and fields.get("json_schema") is not None:
        raise refuse("grammar", "cannot go with `json_schema`. Send one of them.")
    schema = asked_schema(fields)
    fields.pop("response_format", None)
    fields.pop("json_schema", None)
    wants_logprobs = take("logprobs", bool, False)
    if fields.get("top_logprobs") == 0 and not wants_logprobs:
        del fields["top_logprobs"]
    chat = ChatRequest(
        messages,
        parallel_tool_calls=take("parallel_tool_calls", bool | None, None),
        truncation=Truncation(take("truncate", bool | None, None)),
        schema=schema,
        grammar=take("grammar", str, ""),
        streams=take("stream", bool, False),
        logprobs=take("top_logprobs", Count, _DEFAULT_ALTERNATIVES) if wants_logprobs else None,
        wants_usage=bool(fields.get("stream_options", {}).get("include_usage")),
        template_arguments=take("chat_template_kwargs", Json, {}),
    )
    return chat.with_fields(fields)


def with_extra_params(body: Json) -> Json:
    """Merges `extra_params`, llama-server's way to pass its fields through another dialect."""
    extra = typed(body.pop("extra_params", {}), Json, "extra_params")
    for name, value in extra.items():
        if name not in SAMPLING and (name in body or name in _READ_ELSEWHERE):
            raise refuse("extra_params", f"sets {name!r}, which the request sets itself.")
        typed(value, SAMPLING.get(name, object), "extra_params")
    if (merged := body | extra).get("n", 1) != 1:
        raise refuse("n", "must be 1: this API has no place for several replies.")
    return _without_empty_stops(merged)


def _without_empty_stops(body: Json) -> Json:
    """The engine finds an empty stop string before the first token, and writes nothing."""
    stop = body.get("stop", [])
    words = [stop] if isinstance(stop, str) else stop
    if "" not in words:
        return body
    rest = {name: value for name, value in body.items() if name != "stop"}
    return rest | {"stop": [word for word in words if word]} if any(words) else rest
