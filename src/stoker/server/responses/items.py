"""The input items of a Responses request as chat messages."""

from typing import Literal

import msgspec

from stoker.scheduler.instance import Json
from stoker.server.chat_body import image_part, message, text_part, tool_call
from stoker.server.custom_tools import custom_arguments
from stoker.server.errors import refuse
from stoker.server.fields import typed
from stoker.server.history import unseen
from stoker.server.responses.tools import SEARCH, Toolbox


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
_OWN_CALLS = ("function_call", "custom_tool_call", "tool_search_call")


def to_messages(instructions: str, given: str | list[Json], tools: Toolbox) -> list[Json]:
    """Adds to `tools` those that the items bring."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    runs = [[message("system", [text_part(instructions)])]] if instructions else []
    for item in typed([_tagged(item, tools) for item in items], list[_Item], "input"):
        if (converted := _convert(item, tools)) is None:
            continue
        # One turn of the assistant arrives as several items, and templates take one system message.
        if runs and _can_join(runs[-1][-1], converted):
            runs[-1].append(converted)
        else:
            runs.append([converted])
    return [_joined(run) if run[1:] else run[0] for run in runs]


def _tagged(item: Json, tools: Toolbox) -> Json:
    kind = str(item.get("type") or "message")
    if kind == "item_reference":
        raise refuse("input", "refers to a stored item, and none is kept. Set `store` to false.")
    stem = kind.removesuffix("_output")
    if stem not in _OWN_CALLS and (stem.endswith("_call") or stem.startswith(("mcp_", "program"))):
        tools.ignore(f"input.{kind}")
        return {"type": "hosted"}
    return item | {"type": kind}


def _convert(item: _Item, tools: Toolbox) -> Json | None:
    match item:
        case _Message(role, content):
            return message("system" if role == "developer" else role, _parts(content))
        case _Reasoning(content, summary):
            thought = "".join(part.text for part in content or summary or [])
            return {**message("assistant", []), "reasoning_content": thought}
        case _Call(call_id, name, arguments, namespace):
            return _call(call_id, tools.flat_name(name, namespace), arguments or "")
        case _CustomCall(call_id, name, text, namespace):
            return _call(call_id, tools.flat_name(name, namespace), custom_arguments(text))
        case _Search(str(call_id), query):
            return _call(call_id, tools.flat_name(SEARCH), msgspec.json.encode(query).decode())
        case _CallOutput(call_id, output):
            return _result(call_id, output)
        case _Found(found, call_id):
            names = ", ".join(tools.add(found, "input")) or "none"
            return _result(call_id, f"Tools found: {names}") if call_id else None
        case _MoreTools(more):
            tools.add(more, "input")
    return None


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {**message("assistant", []), "tool_calls": [tool_call(call_id, name, arguments)]}


def _result(call_id: str, output: _Output) -> Json:
    return {**message("tool", _parts(output)), "tool_call_id": call_id}


def _can_join(earlier: Json, later: Json) -> bool:
    are_text = isinstance(earlier["content"], str) and isinstance(later["content"], str)
    return are_text and earlier["role"] == later["role"] in ("assistant", "system")


def _joined(run: list[Json]) -> Json:
    joined = run[0] | {"content": "\n\n".join(each["content"] for each in run if each["content"])}
    if calls := [call for each in run for call in each.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    if thoughts := [each["reasoning_content"] for each in run if "reasoning_content" in each]:
        joined["reasoning_content"] = "".join(thoughts)
    return joined


def _parts(content: _Content | _Output) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else list(map(_part, content))


def _part(part: _InputText | _Refusal | _Image | _File) -> Json:
    if isinstance(part, _File):
        return unseen("a file")
    return image_part(part.image_url) if isinstance(part, _Image) else text_part(part.text)
