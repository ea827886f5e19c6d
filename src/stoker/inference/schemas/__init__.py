"""Holds a reply to its JSON schema: by the engine's grammar where it can, and by a last check.

`rewriting` and `patterns` put a schema in the terms that the engines' grammars take, `cost` refuses
one that would keep an engine busy, and `validation` checks the finished reply.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import aclosing
from typing import Literal, NamedTuple

import msgspec
from msgspec import structs

from stoker.engine.protocol import Json
from stoker.inference.errors import ApiError, typed
from stoker.inference.events import Batches, Item
from stoker.inference.request import ChatRequest, Tool
from stoker.inference.schemas.cost import check_cost
from stoker.inference.schemas.rewriting import Purpose, Rewriter, for_llguidance
from stoker.scheduler.instance import Instance
from stoker.units import MIB

_MOST_REMEMBERED = 16
_LARGEST_REMEMBERED = MIB // 2
_LENIENT = {"lenient": True, "coerce_one_of": True}
# llguidance has no bound on white space, so a model that dislikes the next value would never end.
_NO_SPACES = {"whitespace_flexible": False}
_ONE_LINE = {**_NO_SPACES, "item_separator": ", ", "key_separator": ": "}


class _NamedSchema(msgspec.Struct):
    schema: Json


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    schema: Json | None = None


class Rewritten(NamedTuple):
    """A chat's schemas as the engine's chat route takes them."""

    response_format: Json | None
    tools: Sequence[Tool]


_remembered: dict[bytes, Rewritten] = {}
"""The least recently used comes first."""


class ReplyPiece(NamedTuple):
    """What one item of a reply adds to the text of its choice."""

    choice: int
    text: str
    is_finished: bool
    """Whether the choice ends here by itself: not at a limit, and not with a tool call."""


def asked_schema(body: Json) -> Json | None:
    """Reads OpenAI's `response_format` or llama-server's `json_schema`."""
    wanted = typed(body.get("response_format"), ResponseFormat | None, "response_format")
    schema: Json | None = typed(body.get("json_schema"), Json | None, "json_schema")
    if wanted and wanted.type != "text":
        own = wanted.json_schema.schema if wanted.json_schema else wanted.schema
        return own or schema or {"type": "object"}
    return schema


async def validate(schema: Json | None, grammar: str | None, tools: Sequence[Tool] = ()) -> None:
    """Refuses what is too costly, and an invalid schema. What is odd in a tool's is passed over."""
    check_cost([schema, *(tool.parameters for tool in tools)], grammar)
    if schema:
        await asyncio.to_thread(_require_valid, schema)


async def for_chat(asked: ChatRequest, resolved: ChatRequest, owner: str) -> Rewritten:
    """Validates the schemas that a chat asked with, and rewrites those of its resolved tool choice.

    An agent sends the same tools in every turn, so the latest results are remembered. They are kept
    apart by owner, or the time saved would tell one caller what another has sent.
    """
    if not (asked.tools or asked.grammar) and asked.schema is None:
        return Rewritten(None, ())
    parts = owner, asked.schema, asked.grammar, asked.tools, resolved.schema, resolved.tools
    key = msgspec.json.encode(parts)
    if (rewritten := _remembered.pop(key, None)) is None:
        await validate(asked.schema, asked.grammar, asked.tools)
        rewritten = await for_chat_route(resolved.schema, resolved.tools)
    if len(key) <= _LARGEST_REMEMBERED:
        _remembered[key] = rewritten
        if len(_remembered) > _MOST_REMEMBERED:
            del _remembered[next(iter(_remembered))]
    return rewritten


async def for_chat_route(schema: Json | None, tools: Sequence[Tool]) -> Rewritten:
    if schema is None and not tools:
        return Rewritten(None, ())
    return await asyncio.to_thread(_for_chat_route, schema, tools)


async def native_fields(schema: Json, instance: Instance) -> Json:
    """Returns the fields that hold a reply to the schema, where no Jinja template is used.

    llguidance sees a SentencePiece token without its leading space. It gives up at a text that
    the schema fixes, unless the model is left to choose that text's tokens too.
    """
    held = await asyncio.to_thread(lambda: for_llguidance(_rewritten(schema, Purpose.NATIVE)))
    if instance.launch.plan.engine.is_wheel and await _adds_space(instance):
        text = msgspec.json.encode(held | {"x-guidance": _LENIENT | _NO_SPACES}).decode()
        return {"grammar": f'%llguidance {{"no_forcing": true}}\nstart: %json {text}'}
    return {"json_schema": held | {"x-guidance": _LENIENT | _ONE_LINE}}


def checked(
    batches: Batches[Item], schema: Json | None, progress: Callable[[Item], ReplyPiece]
) -> Batches[Item]:
    """Fails a finished reply that departs from its schema, since no grammar holds every keyword."""
    if not schema or schema == {"type": "object"}:
        return batches
    return _checked(batches, schema, progress)


async def _checked(
    batches: Batches[Item], schema: Json, progress: Callable[[Item], ReplyPiece]
) -> Batches[Item]:
    """The failure comes in place of the item that would end the reply."""
    texts = defaultdict[int, list[str]](list)
    async with aclosing(batches):
        async for items in batches:
            for place, (choice, more, is_finished) in enumerate(map(progress, items)):
                texts[choice].append(more)
                text = "".join(texts.pop(choice)) if is_finished else ""
                if text and (fault := await asyncio.to_thread(_departure, text, schema)):
                    yield items[:place]
                    raise ApiError(
                        400,
                        f"The model's reply does not fit the JSON schema: {fault}. The engine "
                        "cannot enforce this while it writes. Say it in the prompt too, or relax "
                        "the schema.",
                        code="json_validate_failed",
                        failed_generation=text,
                    )
            yield items


def _departure(text: str, schema: Json) -> str | None:
    from stoker.inference.schemas.validation import departure  # Its library is slow to import.

    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None  # A stop word cut it, or it continues the caller's own beginning.
    return departure(value, schema)


def _require_valid(schema: Json) -> None:
    rewriter = Rewriter(Purpose.CHAT)
    rewriter.rewritten(schema)
    if rewriter.faults:
        raise ApiError(400, f"The JSON schema is invalid: {rewriter.faults[0]}. Correct it.")


def _for_chat_route(schema: Json | None, tools: Sequence[Tool]) -> Rewritten:
    rewriter = Rewriter(Purpose.TOOL)
    tools = [
        tool
        if tool.parameters is None
        else structs.replace(tool, parameters=rewriter.rewritten(tool.parameters))
        for tool in tools
    ]
    check_cost(tool.parameters for tool in tools)
    if schema is None:
        return Rewritten(None, tools)
    held = _rewritten(schema, Purpose.CHAT) if schema else {}
    return Rewritten({"type": "json_schema", "json_schema": {"schema": held}}, tools)


def _rewritten(schema: Json, purpose: Purpose) -> Json:
    held = Rewriter(purpose).rewritten(schema)
    check_cost([held])  # Its alternatives now repeat what stood beside them.
    return held or {"type": "object"}


async def _adds_space(instance: Instance) -> bool:
    reply = await instance.call("/tokenize", {"content": "a", "with_pieces": True})
    return bool(reply["tokens"][0]["piece"] != "a")
