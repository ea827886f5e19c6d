"""Parses a request of the Responses API into a `ChatRequest`."""

from dataclasses import replace
from typing import Literal

import msgspec

from stoker.engine.protocol import Json
from stoker.inference.call import Call
from stoker.inference.errors import typed
from stoker.inference.messages import unseen
from stoker.inference.request import (
    Attachment,
    ChatRequest,
    Count,
    Message,
    Part,
    Positive,
    TextPart,
    Thinking,
    ToolCall,
    content_of,
)
from stoker.server.fields import (
    ACCOUNT_HINTS,
    NOT_OFFERED,
    SAMPLING,
    Fields,
    Unsupported,
    chat_request,
    with_extra_params,
)
from stoker.server.openai.tools import custom_arguments
from stoker.server.responses.tools import SEARCH, Toolbox

FIELDS = Fields(
    required=("input",),
    types={
        **SAMPLING,
        "input": str | list[Json],
        "instructions": str,
        "previous_response_id": str,
        "store": bool,
        "truncation": Literal["auto", "disabled"],
        "max_output_tokens": Positive,
        "parallel_tool_calls": bool,
        "include": list[str],
        "top_logprobs": Count,
        "tools": list[Json],
        "chat_template_kwargs": dict,
    },
    unsupported={
        "conversation": Unsupported("Use `previous_response_id`.", ("",)),
        "background": Unsupported("Use `stream` for a long reply.", (False,)),
        "prompt": Unsupported("There are no stored prompts; use `instructions`."),
        "moderation": NOT_OFFERED,
        "image": NOT_OFFERED,
    },
    # max_tool_calls limits built-in tools, of which there are none.
    hints=(
        *(name for name in ACCOUNT_HINTS if name != "store"),
        "max_tool_calls",
        "storage_routing",
        "background_options",
        "context_management",
        "access_programs",
        "client_metadata",
    ),
)
LOGPROBS = "message.output_text.logprobs"
_OWN_CALLS = ("function_call", "custom_tool_call", "tool_search_call")


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json = {}


class _Text(msgspec.Struct):
    format: _Format | None = None
    verbosity: str | None = None


class _ReasoningConfig(msgspec.Struct):
    effort: str | None = None
    summary: str | None = None


class _InputText(msgspec.Struct, tag="input_text"):
    text: str


class _OutputText(_InputText, tag="output_text"):
    pass


class _Refusal(msgspec.Struct, tag="refusal"):
    text: str = msgspec.field(name="refusal")


class _Image(msgspec.Struct, tag="input_image"):
    image_url: str


class _File(msgspec.Struct, tag="input_file"):
    pass


_Content = str | list[_InputText | _OutputText | _Refusal | _Image]
_Output = str | list[_InputText | _OutputText | _Image | _File]


class _Message(msgspec.Struct, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content


class _Call(msgspec.Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str | None = None
    namespace: str | None = None


class _CustomCall(msgspec.Struct, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _CallOutput(msgspec.Struct, tag="function_call_output"):
    call_id: str
    output: _Output


class _CustomOutput(_CallOutput, tag="custom_tool_call_output"):
    pass


class _Search(msgspec.Struct, tag="tool_search_call"):
    call_id: str | None = None
    """A hosted search has none."""
    arguments: Json | None = None


class _Found(msgspec.Struct, tag="tool_search_output"):
    tools: list[Json]
    call_id: str | None = None


class _MoreTools(msgspec.Struct, tag="additional_tools"):
    tools: list[Json]


class _Hosted(msgspec.Struct, tag="hosted"):
    """Stands for what a built-in tool did. The message after it says what came of it."""


class _Thought(msgspec.Struct):
    text: str


class _Reasoning(msgspec.Struct, tag="reasoning"):
    content: list[_Thought] | None = None
    summary: list[_Thought] | None = None


_Calling = _Call | _CustomCall | _CallOutput | _CustomOutput | _Search | _Found
_Item = _Message | _Reasoning | _Calling | _MoreTools | _Hosted


def parse(call: Call, body: Json) -> tuple[ChatRequest, Toolbox]:
    """Takes a body that the store has expanded. Also returns its tools, for the way back."""
    body, tools = FIELDS.accept(call, body), Toolbox(call.ignore)
    body.pop("previous_response_id", None)
    body.pop("store", None)
    tools.add(body.get("tools", []), "tools")
    messages = parse_input(body.pop("instructions", ""), body.pop("input"), tools)
    if "max_output_tokens" in body:
        body["max_tokens"] = body.pop("max_output_tokens")
    if "truncation" in body:
        body["truncate"] = body.pop("truncation") == "auto"
    included = set(body.pop("include", []))
    if included - {LOGPROBS}:  # The rest concerns built-in tools and encrypted reasoning.
        call.ignore("include")
    if (alternatives := body.pop("top_logprobs", 0)) or LOGPROBS in included:
        body |= {"logprobs": True, "top_logprobs": alternatives}
    choice = tools.choice(body.get("tool_choice", "auto"))
    _move_format(call, body)
    reasoning = typed(body.pop("reasoning", {}), _ReasoningConfig, "reasoning")
    if reasoning.summary:
        call.ignore("reasoning.summary")
    chat = replace(
        chat_request(with_extra_params(body), messages),
        messages_field="input",
        tools=tools.functions,
        tool_choice=choice,
        thinking=Thinking.of(reasoning.effort, "reasoning.effort") if reasoning.effort else None,
        wants_usage=True,
    )
    return chat, tools


def parse_input(instructions: str, items: list[Json], tools: Toolbox) -> list[Message]:
    """Adds to `tools` those that the items bring."""
    runs = [[Message("system", instructions)]] if instructions else []
    for item in typed([_tagged(item, tools) for item in items], list[_Item], "input"):
        if (message := _message(item, tools)) is None:
            continue
        # One turn of the assistant arrives as several items, and templates take one system message.
        if runs and _can_join(runs[-1][-1], message):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_joined(run) if run[1:] else run[0] for run in runs]


def _move_format(call: Call, body: Json) -> None:
    text = typed(body.pop("text", {}), _Text, "text")
    if text.verbosity not in (None, "medium"):
        call.ignore("text.verbosity")
    if text.format and text.format.type != "text":
        body["response_format"] = {"type": "json_schema", "schema": text.format.schema}


def _tagged(item: Json, tools: Toolbox) -> Json:
    kind = str(item.get("type") or "message")
    stem = kind.removesuffix("_output")
    if stem not in _OWN_CALLS and (stem.endswith("_call") or stem.startswith(("mcp_", "program"))):
        tools.ignore(f"input.{kind}")
        return {"type": "hosted"}
    return item | {"type": kind}


def _message(item: _Item, tools: Toolbox) -> Message | None:
    match item:
        case _Message(role, content):
            return Message("system" if role == "developer" else role, _content(content))
        case _Reasoning(content, summary):
            return Message("assistant", "", "".join(part.text for part in content or summary or []))
        case _Call(call_id, name, arguments, namespace):
            return _call(call_id, tools.flat_name(name, namespace), arguments or "")
        case _CustomCall(call_id, name, text, namespace):
            return _call(call_id, tools.flat_name(name, namespace), custom_arguments(text))
        case _Search(str(call_id), query):
            return _call(call_id, tools.flat_name(SEARCH), query or {})
        case _CallOutput(call_id, output):
            return Message("tool", _content(output), tool_call_id=call_id)
        case _Found(found, call_id):
            names = ", ".join(tools.add(found, "input")) or "none"
            return (
                Message("tool", f"Tools found: {names}", tool_call_id=call_id) if call_id else None
            )
        case _MoreTools(more):
            tools.add(more, "input")
    return None


def _call(call_id: str, name: str, arguments: str | Json) -> Message:
    return Message("assistant", "", tool_calls=[ToolCall(call_id, name, arguments)])


def _can_join(earlier: Message, later: Message) -> bool:
    are_text = isinstance(earlier.content, str) and isinstance(later.content, str)
    return are_text and earlier.role == later.role in ("assistant", "system")


def _joined(run: list[Message]) -> Message:
    return Message(
        run[0].role,
        "\n\n".join(str(each.content) for each in run if each.content),
        "".join(each.thinking for each in run),
        [call for each in run for call in each.tool_calls],
    )


def _content(given: _Content | _Output) -> str | list[Part]:
    return given if isinstance(given, str) else content_of(list(map(_part, given)))


def _part(part: _InputText | _Refusal | _Image | _File) -> Part:
    if isinstance(part, _File):
        return unseen("a file")
    return Attachment.image(part.image_url) if isinstance(part, _Image) else TextPart(part.text)
