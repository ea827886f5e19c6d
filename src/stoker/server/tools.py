"""Tool requests that the engine would answer in prose are enforced or refused."""

from enum import Enum, auto
from typing import Literal

import msgspec

from stoker.scheduler.instance import Abilities, Json
from stoker.server.assembly import DEFAULT_ALTERNATIVES
from stoker.server.chat_body import schema_format, set_thinking
from stoker.server.errors import ApiError, refuse
from stoker.server.fields import typed
from stoker.server.forced_call import call_schema


class _Name(msgspec.Struct):
    name: str


class _Function(msgspec.Struct, tag="function"):
    function: _Name


class _Allowed(msgspec.Struct):
    tools: list[_Function]
    mode: Literal["auto", "required"] = "auto"


class _AllowedTools(msgspec.Struct, tag="allowed_tools"):
    allowed_tools: _Allowed


_Choice = Literal["none", "auto", "required"] | _Function | _AllowedTools
_FORMATS = ("response_format", "json_schema", "grammar")
TOOLS_ADVICE = "Use a model that calls tools, or another TEMPLATE or --chat-template-file."


class Reply(Enum):
    AS_IT_COMES = auto()
    FORCED_CALL = auto()
    """For `ForcedCallWriter`."""
    CALL_OR_FORMAT = auto()
    """For `CallOrFormat`."""


def resolve_tool_choice(body: Json) -> tuple[Json, Reply]:
    """The body in the engine's terms, and how its reply is made."""
    tools, mode = _allowed_tools(body)
    rest = {name: value for name, value in body.items() if name not in ("tools", "tool_choice")}
    if not tools:
        if mode == "required":
            raise refuse("tool_choice", "requires a call, but there are no `tools`. Add one.")
        return rest, Reply.AS_IT_COMES
    reply = Reply.AS_IT_COMES
    if mode == "required":
        if body["messages"] and body["messages"][-1].get("role") == "assistant":
            raise refuse(
                "tool_choice", "cannot force a call in a reply that is begun. Leave it out."
            )
        # Stop words are for text, and would cut the arguments short.
        rest = without_format(rest) | {"stop": []}
        if len(tools) == 1 and body["tool_choice"] != "required":
            # A call by name leaves no choice to think about, unless the caller asks for thinking.
            set_thinking(rest, False)
        schema = schema_format(call_schema([tool["function"] for tool in tools]))
        rest["response_format"] = schema
        tools, mode, reply = body["tools"], "none", Reply.FORCED_CALL
    elif not _has_format(body):
        rest = without_format(rest)  # Beside tools the engine refuses even an empty grammar.
    elif mode == "auto":
        mode, reply = "none", Reply.CALL_OR_FORMAT
        if not body.get("stream"):
            rest |= {"stream": True, "stream_options": {"include_usage": True}}
    if rest.get("stream") and rest.pop("logprobs", False):
        # With tools in a stream the engine refuses OpenAI's field, but not its own.
        rest["n_probs"] = rest.pop("top_logprobs", None) or DEFAULT_ALTERNATIVES
    return rest | {"tools": tools, "tool_choice": mode}, reply


def without_format(body: Json) -> Json:
    return {name: value for name, value in body.items() if name not in _FORMATS}


def _has_format(body: Json) -> bool:
    return any(body.get(name) not in (None, "", {"type": "text"}) for name in _FORMATS)


def refuse_hosted_choice(name: str) -> ApiError:
    return refuse(
        "tool_choice", f"requires {name!r}, a built-in tool. Only your own can be called."
    )


def _allowed_tools(body: Json) -> tuple[list[Json], str]:
    tools = body.get("tools", [])
    names = [tool.function.name for tool in typed(tools, list[_Function], "tools")]
    choice = typed(body.get("tool_choice", "auto"), _Choice, "tool_choice")
    if isinstance(choice, _Function):
        allowed, mode = [choice.function.name], "required"
    elif isinstance(choice, _AllowedTools):
        allowed = [tool.function.name for tool in choice.allowed_tools.tools]
        mode = choice.allowed_tools.mode
    else:
        allowed, mode = names, choice
    known, chosen = set(names), set(allowed)
    if unknown := [name for name in allowed if name not in known]:
        raise refuse("tool_choice", f"names {unknown[0]!r}, which is not in `tools`. Add it there.")
    return [tool for tool in tools if tool["function"]["name"] in chosen], mode


def require_tools(body: Json, abilities: Abilities) -> None:
    if body.get("tools") and body.get("tool_choice") != "none" and not abilities.describes_tools:
        raise refuse("tools", f"has no place in this model's chat template. {TOOLS_ADVICE}")


def omits_calls(messages: list[Json], abilities: Abilities) -> bool:
    has_place = abilities.describes_tools or abilities.renders_tool_calls
    return not has_place and any(message.get("tool_calls") for message in messages)
