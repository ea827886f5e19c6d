"""Ollama's messages, tools and `format`, in the shape of OpenAI's chat."""

import msgspec

from stoker.errors import InputError
from stoker.scheduler.instance import Json
from stoker.server.chat_body import function_tool, message, schema_format, text_part, tool_call
from stoker.server.ollama.images import FIELD, media_part
from stoker.server.ollama.requests import Message, Tool
from stoker.server.vetting import check_media_count


def translate_messages(messages: list[Message]) -> list[Json]:
    check_media_count(sum(len(given.images) for given in messages), FIELD)
    return [_translate(given) for given in messages]


def translate_tool(tool: Tool, *, fills_gaps: bool) -> Json:
    """The engine wants every part of a function; a Go template prints only those given."""
    function = tool.function
    if fills_gaps:
        return function_tool(function.name, function.description, function.parameters)
    return {"type": "function", "function": msgspec.to_builtins(function)}


def translate_format(given: object) -> Json | None:
    if given == "":
        return None
    if given == "json":
        return {"type": "json_object"}
    if isinstance(given, dict):
        return schema_format(given) if given else {"type": "json_object"}
    shown = msgspec.json.encode(given).decode()[:80]
    raise InputError(f'invalid format: {shown}; expected "json" or a valid JSON Schema object')


def _translate(given: Message) -> Json:
    parts = [media_part(image) for image in given.images]
    parts += [text_part(given.content)] if given.content else []
    calls = [
        tool_call(
            call.id, call.function.name, msgspec.json.encode(call.function.arguments).decode()
        )
        for call in given.tool_calls
    ]
    optional = {
        "reasoning_content": given.thinking,
        "tool_calls": calls,
        "name": given.tool_name,
        "tool_call_id": given.tool_call_id,
    }
    return message(given.role.lower(), parts) | {k: v for k, v in optional.items() if v}
