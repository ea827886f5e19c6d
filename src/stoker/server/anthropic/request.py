from functools import partial
from typing import Literal

import msgspec

from stoker.scheduler.instance import Json
from stoker.server.anthropic.messages import Text, read_turns, to_messages
from stoker.server.chat import Chat, with_extra_params
from stoker.server.chat_body import function_tool, schema_format, set_thinking
from stoker.server.errors import refuse
from stoker.server.fields import SAMPLING, Count, Fields, report_ignored, typed
from stoker.server.services import Call
from stoker.server.tools import refuse_hosted_choice

FIELDS = Fields(
    required=("messages",),
    types={**SAMPLING, "stop_sequences": list[str], "chat_template_kwargs": dict},
    hints=(
        "container",
        "mcp_servers",
        "metadata",
        "service_tier",
        "speed",
        "inference_geo",
        "cache_control",
        "context_management",
        "diagnostics",
        "user_profile_id",
        "workspace_id",
    ),
)
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class _Tool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "none", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(msgspec.Struct):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Count | None = None
    display: str | None = None


class _Format(msgspec.Struct, tag="json_schema"):
    schema: Json


class _OutputConfig(msgspec.Struct):
    effort: str | None = None
    format: _Format | None = None


def to_chat(call: Call) -> Chat:
    body = FIELDS.accept(call)
    body["messages"] = to_messages(
        typed(body.pop("system", ""), str | list[Text], "system"),
        read_turns(body["messages"], partial(report_ignored, call)),
    )
    _translate_tools(call, body)
    _translate_output(call, body)
    thinking_field = _translate_thinking(call, body)
    if stops := body.pop("stop_sequences", None):
        # Only the verbose reply says which of them was met.
        body |= {"stop": stops, "verbose": True, "response_fields": ["stopping_word"]}
    if body.get("stream"):
        body |= {"stream_options": {"include_usage": True}, "timings_per_token": True}
    return Chat(with_extra_params(body), thinking_field=thinking_field)


def _translate_tools(call: Call, body: Json) -> None:
    tools = typed(body.get("tools", []), list[_Tool], "tools")
    body["tools"], built_in = [], set()
    for tool in tools:
        if tool.type not in (None, "custom"):
            built_in.add(tool.name)
            report_ignored(call, f"tools.{tool.type}")
        elif tool.name:
            body["tools"].append(function_tool(tool.name, tool.description, tool.input_schema))
        else:
            raise refuse("tools", "has one without a `name`. Give it one.")
    if "tool_choice" in body:
        choice = typed(body["tool_choice"], _ToolChoice, "tool_choice")
        if choice.type == "tool" and choice.name in built_in:
            raise refuse_hosted_choice(choice.name)
        named = {"type": "function", "function": {"name": choice.name}}
        body["tool_choice"] = _CHOICES.get(choice.type, named)
        if choice.disable_parallel_tool_use:
            body["parallel_tool_calls"] = False


def _translate_output(call: Call, body: Json) -> None:
    config = typed(body.pop("output_config", {}), _OutputConfig, "output_config")
    earlier = typed(body.pop("output_format", None), _Format | None, "output_format")
    if output_format := config.format or earlier:
        body["response_format"] = schema_format(output_format.schema)
    if config.effort:
        report_ignored(call, "output_config.effort")


def _translate_thinking(call: Call, body: Json) -> str | None:
    if "thinking" not in body:
        return None
    thinking = typed(body.pop("thinking"), _Thinking, "thinking")
    set_thinking(body, thinking.type != "disabled")
    if thinking.budget_tokens is not None:
        body["thinking_budget_tokens"] = thinking.budget_tokens
    if thinking.display:
        report_ignored(call, "thinking.display")
    return None if thinking.type == "disabled" else "thinking"
