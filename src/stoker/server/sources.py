"""Where a reply comes from."""

from dataclasses import dataclass
from typing import Protocol

from stoker.inference.generation import Send, generate, generate_whole
from stoker.scheduler.instance import Instance, Json
from stoker.server.assembly import as_stream, assemble


class Source(Protocol):
    async def stream(self, send: Send) -> None: ...

    async def whole(self) -> Json | list[Json]: ...


@dataclass(frozen=True)
class Relay:
    """One of the engine's routes, as it answers."""

    instance: Instance
    path: str
    body: Json

    async def stream(self, send: Send) -> None:
        await generate(self.instance, self.path, self.body, send)

    async def whole(self) -> Json | list[Json]:
        if streamed := as_stream(self.path, self.body):
            return await collected(Relay(self.instance, self.path, streamed), self.body)
        reply: Json | list[Json] = await generate_whole(self.instance, self.path, self.body)
        return reply


async def collected(source: Source, body: Json) -> Json | list[Json]:
    chunks: list[Json] = []

    async def collect(more: list[Json]) -> None:
        chunks.extend(more)

    await source.stream(collect)
    return assemble(chunks, body)
