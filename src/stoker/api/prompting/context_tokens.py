"""/api/generate's `context`: the tokens of a conversation so far."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from stoker.api.errors import refuse
from stoker.api.sources import Source
from stoker.runtime.continuation import is_last
from stoker.runtime.instance import Instance, Json
from stoker.runtime.turns import Send


async def read_context(instance: Instance, tokens: tuple[int, ...]) -> str:
    size = instance.description["meta"]["n_vocab"]
    if not all(0 <= token < size for token in tokens):
        raise refuse("context", "has tokens that this model lacks. Send the one that it returned.")
    return await instance.detokenize(tokens)


@dataclass(frozen=True)
class WithContext:
    source: Source
    instance: Instance
    render_prompt: Callable[[], Awaitable[str]]
    """Called after the reply, so that it does not delay the first token."""
    thinking_tags: tuple[str, str]

    async def stream(self, send: Send) -> None:
        deltas: list[Json] = []
        ending: list[Json] = []

        async def forward(chunks: list[Json]) -> None:
            deltas.extend(choice["delta"] for chunk in chunks for choice in chunk["choices"])
            ending.extend(filter(is_last, chunks))
            if early := [chunk for chunk in chunks if not is_last(chunk)]:
                await send(early)

        await self.source.stream(forward)
        ending[-1]["context"] = await self._tokens(deltas)
        await send(ending)

    async def whole(self) -> Json:
        reply = await self.source.whole()
        assert isinstance(reply, dict)
        return reply | {"context": await self._tokens([reply["choices"][0]["message"]])}

    async def _tokens(self, deltas: list[Json]) -> list[int]:
        prompt, (opening, closing) = await self.render_prompt(), self.thinking_tags
        if thought := "".join(delta.get("reasoning_content") or "" for delta in deltas):
            is_open = prompt.rstrip().endswith(opening)
            thought = f"{'' if is_open else opening}{thought}{closing}"
        said = "".join(delta.get("content") or "" for delta in deltas)
        return await self.instance.tokenize(prompt + thought + said)
