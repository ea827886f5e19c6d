"""Parses a request of the Responses API into a `ChatRequest`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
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
    Tool,
    ToolCall,
    ToolChoice,
    ToolMode,
    content_of,
)
from stoker.inference.tools import refuse_hosted_choice
from stoker.server.fields import (
    ACCOUNT_HINTS,
    NOT_OFFERED,
    SAMPLING,
    Fields,
    Unsupported,
    chat_request,
    with_extra_params,
)
from stoker.server.openai.tools import (
    AllowedTools,
    Grammar,
    custom_arguments,
    custom_function,
    custom_input,
)

SEARCH = "tool_search"
"""Where the client runs it, as Codex does, it is the only way to the tools that are held back."""
_DEFAULT_NAMESPACE = "functions"
_CALL_TYPES = {
    "function": "function_call",
    "custom": "custom_tool_call",
    SEARCH: "tool_search_call",
}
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
_LOGPROBS = "message.output_text.logprobs"
_OWN_CALLS = ("function_call", "custom_tool_call", "tool_search_call")


class _Tool(msgspec.Struct):
    type: str
    execution: str | None = None

    @property
    def is_hosted(self) -> bool:
        if self.type == SEARCH:
            return self.execution != "client"
        return self.type not in ("function", "custom", "namespace")


class _Named(msgspec.Struct):
    name: str
    namespace: str | None = None
    description: str | None = None
    parameters: Json | None = None
    format: Grammar | None = None
    tools: list[Json] = []


@dataclass(frozen=True)
class _Origin:
    name: str
    namespace: str | None = None
    type: str = "function"


class Toolbox:
    """Makes one flat list of functions of a request's tools, and maps their calls back."""

    def __init__(self, ignore: Callable[[str], None]) -> None:
        self.ignore = ignore
        """Is told the name of what is passed over."""
        self.functions: list[Tool] = []
        self._origins: dict[str, _Origin] = {}
        self._flat_names: dict[tuple[str, str | None], str] = {}

    def add(self, given: list[Json], field: str, within: _Named | None = None) -> list[str]:
        """Returns the names that the model knows them by."""
        names: list[str] = []
        for fields, kind in zip(given, typed(given, list[_Tool], field), strict=True):
            if kind.is_hosted:
                self.ignore(f"tools.{kind.type}")
                continue
            tool = typed(
                {"name": SEARCH} | fields if kind.type == SEARCH else fields, _Named, field
            )
            if kind.type == "namespace":
                names += self.add(tool.tools, field, tool)
                continue
            if within and within.description and not names:  # Once is enough for the model.
                tool.description = f"{within.description}\n\n{tool.description or ''}".strip()
            origin = _Origin(tool.name, within.name if within else None, kind.type)
            names.append(self._offer(tool, origin))
        return names

    def flat_name(self, name: str, namespace: str | None = None) -> str:
        """Some clients drop a call's namespace, and an earlier call's tool may be gone."""
        known = self._flat_names.get((name, namespace))
        return known or self._flat_names.get((name, namespace or "")) or _qualified(name, namespace)

    def choice(self, given: object) -> ToolChoice:
        choice = typed(given, ToolMode | Json, "tool_choice")
        if isinstance(choice, str):
            return ToolChoice(choice)
        if choice.get("type") != "allowed_tools":
            if not (names := self._chosen(choice)):
                raise refuse_hosted_choice(choice["type"])
            return ToolChoice("required", names)
        allowed = typed(choice, AllowedTools, "tool_choice")
        return ToolChoice(allowed.mode, [n for tool in allowed.tools for n in self._chosen(tool)])

    def call_type(self, flat_name: str) -> str:
        return _CALL_TYPES[self._origin(flat_name).type]

    def call_item(self, flat_name: str, arguments: str) -> Json:
        origin = self._origin(flat_name)
        item: Json = {"type": _CALL_TYPES[origin.type]}
        if origin.type == SEARCH:
            return item | {"execution": "client", "arguments": _object(arguments)}
        item["name"] = origin.name
        if origin.namespace:
            item["namespace"] = origin.namespace
        if origin.type == "custom":
            return item | {"input": custom_input(arguments)}
        return item | {"arguments": arguments}

    def _origin(self, flat_name: str) -> _Origin:
        return self._origins.get(flat_name) or _Origin(flat_name)

    def _offer(self, tool: _Named, origin: _Origin) -> str:
        if name := self._flat_names.get((origin.name, origin.namespace)):
            return name
        name = _qualified(origin.name, origin.namespace)
        while name in self._origins:
            name += f"_{len(self._origins)}"
        self._origins[name] = origin
        self._flat_names[origin.name, origin.namespace] = name
        self._flat_names.setdefault((origin.name, ""), name)  # In whichever namespace.
        if origin.type != "custom":
            self.functions.append(Tool.complete(name, tool.description, tool.parameters))
            return name
        self.functions.append(custom_function(name, tool.description, tool.format))
        if tool.format and tool.format.definition:
            self.ignore("tools.format")
        return name

    def _chosen(self, given: Json) -> list[str]:
        kind = typed(given, _Tool, "tool_choice").type
        if kind in ("function", "custom"):
            tool = typed(given, _Named, "tool_choice")
            return [self.flat_name(tool.name, tool.namespace)]
        if kind == "namespace":
            namespace = typed(given, _Named, "tool_choice").name
            return [name for name, origin in self._origins.items() if origin.namespace == namespace]
        return [name for name, origin in self._origins.items() if origin.type == kind]


def _qualified(name: str, namespace: str | None) -> str:
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.rstrip('_')}__{name}"


def _object(arguments: str) -> Json:
    try:
        return msgspec.json.decode(arguments, type=Json)
    except msgspec.DecodeError:  # Not begun yet, or cut short, which the item's status says.
        return {}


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
    if included - {_LOGPROBS}:  # The rest concerns built-in tools and encrypted reasoning.
        call.ignore("include")
    if (alternatives := body.pop("top_logprobs", 0)) or _LOGPROBS in included:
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
