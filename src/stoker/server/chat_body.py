"""The pieces of a request to the engine's chat route, for the dialects that build one."""

from typing import Literal

import msgspec

from stoker.scheduler.instance import Json


class _NamedSchema(msgspec.Struct):
    schema: Json


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    schema: Json | None = None


def set_thinking(body: Json, enabled: bool) -> None:
    """The one switch that engines of every age obey."""
    arguments = body.get("chat_template_kwargs", {})
    body["chat_template_kwargs"] = {"enable_thinking": enabled, **arguments}


def apply_think(body: Json, think: bool | str) -> None:
    """Ollama's switch or level."""
    if isinstance(think, str):
        apply_reasoning_effort(body, think, "think")
    else:
        set_thinking(body, think)


def apply_reasoning_effort(body: Json, effort: str | None, field: str) -> str | None:
    """Returns `field` when the effort calls for a model that thinks."""
    if not effort:
        return None
    thinks = effort != "none"
    body["reasoning_effort"] = effort
    set_thinking(body, thinks)
    if thinks:
        body["chat_template_kwargs"].setdefault("reasoning_effort", effort)
    return field if thinks else None


def without_effort(body: Json) -> Json:
    def without(fields: Json) -> Json:
        return {name: value for name, value in fields.items() if name != "reasoning_effort"}

    return without(body) | {"chat_template_kwargs": without(body.get("chat_template_kwargs", {}))}


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def message(role: str, parts: list[Json]) -> Json:
    """Text alone becomes a string, which every template takes."""
    is_text = all(part["type"] == "text" for part in parts)
    return {"role": role, "content": "\n".join(p["text"] for p in parts) if is_text else parts}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def with_nested_schema(body: Json) -> Json:
    """llama-server also reads a `schema` beside the `type`; the embedded engine does not."""
    match body.get("response_format"):
        case {"type": "json_schema", "schema": dict(schema), **rest} if not rest.get("json_schema"):
            return body | {"response_format": schema_format(schema or {"type": "object"})}
    return body


def schema_format(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema}}
