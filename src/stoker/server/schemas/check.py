"""Fails a finished reply that departs from its schema, since no grammar holds every keyword."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass

import msgspec

from stoker.inference.generation import Send
from stoker.scheduler.instance import Json
from stoker.server.errors import ApiError
from stoker.server.schemas.requests import asked_schema
from stoker.server.sources import Source


def checked(source: Source, body: Json) -> Source:
    """`body` is a chat's or a native request, as the caller sent it."""
    schema = None if body.get("grammar") else asked_schema(body)
    return _Checked(source, schema) if schema and schema != {"type": "object"} else source


@dataclass(frozen=True)
class _Checked:
    source: Source
    schema: Json

    async def whole(self) -> Json | list[Json]:
        reply = await self.source.whole()
        for each in reply if isinstance(reply, list) else [reply]:
            for choice in _choices(each):
                if _is_finished(choice):
                    await self._check(_text(choice))
        return reply

    async def stream(self, send: Send) -> None:
        """The failure comes in place of the chunk that would end the reply."""
        texts = defaultdict[int, list[str]](list)

        async def forward(chunks: list[Json]) -> None:
            for place, chunk in enumerate(chunks):
                for choice in _choices(chunk):
                    (text := texts[choice.get("index", 0)]).append(_text(choice))
                    try:
                        if _is_finished(choice):
                            await self._check("".join(text))
                    except ApiError:
                        await send(chunks[:place])
                        raise
            await send(chunks)

        await self.source.stream(forward)

    async def _check(self, text: str) -> None:
        if fault := await asyncio.to_thread(_departure, text, self.schema):
            raise ApiError(
                400,
                f"The model's reply does not fit the JSON schema: {fault}. The engine cannot "
                "enforce this while it writes. Say it in the prompt too, or relax the schema.",
                code="json_validate_failed",
                failed_generation=text,
            )


def _departure(text: str, schema: Json) -> str | None:
    from stoker.server.schemas.validation import departure  # Its library is slow to import.

    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None  # A stop word cut it, or it continues the caller's own beginning.
    return departure(value, schema)


def _choices(chunk: Json) -> list[Json]:
    return list(chunk.get("choices", [chunk]))


def _is_finished(choice: Json) -> bool:
    """Neither cut by a limit nor a call of a tool."""
    return choice.get("finish_reason") == "stop" or choice.get("stop_type") == "eos"


def _text(choice: Json) -> str:
    said = choice.get("message") or choice.get("delta") or choice
    return str(said.get("content") or said.get("text") or "")
