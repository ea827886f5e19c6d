"""Gives a Jinja template the tools that are deferred, and the references that reveal them.

Such a template leaves a tool with `defer_loading` out of the system prompt, and writes its
definition where a tool's result has a `tool_reference`. Some engines pass on neither, so both reach
the template as its arguments. Any other template shows all tools, and a reference is only a name.
"""

import itertools
from collections.abc import Sequence

from msgspec import structs

from stoker.engine.protocol import Json
from stoker.inference.request import Message, Part, TextPart, Tool, content_of
from stoker.scheduler.instance import Instance

_MARK = "mark0x"


def template_arguments(instance: Instance, tools: Sequence[Tool]) -> Json:
    """Returns what takes the place of the engine's own list of the tools, if one is deferred."""
    if not (instance.abilities.defers_tools and any(tool.is_deferred for tool in tools)):
        return {}
    return {"tools": list(map(_definition, tools))}


async def without_references(
    instance: Instance, messages: Sequence[Message], tools: Sequence[Tool]
) -> list[Message]:
    """Replaces each run of references by the text that the template has for it.

    A tool is defined only once, so that many references cannot multiply the prompt.
    """
    unseen = {tool.name: tool for tool in tools} if instance.abilities.defers_tools else {}

    async def written(message: Message) -> Message:
        parts: list[Part] = []
        for is_run, run in itertools.groupby(message.parts, lambda p: bool(p.referenced_tool)):
            if not is_run:
                parts += run
                continue
            names = [part.referenced_tool for part in run]
            text = await _revealed(instance, [unseen.pop(n) for n in names if n in unseen])
            parts.append(TextPart(text or "\n".join(names)))
        return structs.replace(message, content=content_of(parts))

    return [await written(m) if any(p.referenced_tool for p in m.parts) else m for m in messages]


async def _revealed(instance: Instance, tools: Sequence[Tool]) -> str:
    """Renders a result with references and one with a mark, and returns what replaced the mark."""

    async def render(result: str | list[Json]) -> str:
        call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": {}}}
        messages: list[Json] = [
            {"role": "user", "content": "Find."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": result, "tool_call_id": "1"},
        ]
        arguments = {"messages": messages, "tools": list(map(_definition, tools))}
        body = {"messages": messages[:1], "chat_template_kwargs": arguments}
        return str((await instance.call("/apply-template", body))["prompt"])

    if not tools:
        return ""
    before, _, after = (await render(_MARK)).rpartition(_MARK)
    prompt = await render([{"type": "tool_reference", "name": tool.name} for tool in tools])
    is_in_place = prompt.startswith(before) and prompt.endswith(after)
    return prompt.removeprefix(before).removesuffix(after) if is_in_place else ""


def _definition(tool: Tool) -> Json:
    """Returns the tool as an engine that knows `defer_loading` gives it to the template."""
    function = Tool(tool.name, tool.description or "", tool.parameters or {}).to_json()
    if tool.is_deferred:
        function["function"]["defer_loading"] = True
    return function
