"""/api/generate's `context`: the tokens of a conversation so far."""

import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from stoker.inference.continuation import is_last
from stoker.inference.generation import Send
from stoker.scheduler.instance import Json
from stoker.server.errors import refuse
from stoker.server.prompting.quoting import Quoter
from stoker.server.sources import Source


async def read_context(quoter: Quoter, tokens: tuple[int, ...]) -> str:
    """A control token that was text in an earlier turn stays text."""
    instance, control = quoter.instance, quoter.control
    size = instance.description["meta"]["n_vocab"]
    if not all(0 <= token < size for token in tokens):
        raise refuse("context", "has tokens that this model lacks. Send the one that it returned.")
    text = await instance.detokenize(tokens)
    if len(control.spans(text)) == sum(token in control.ids for token in tokens):
        return text
    pieces = (await instance.call("/tokenize", {"content": tokens, "with_pieces": True}))["tokens"]
    texts = []
    for is_control, run in itertools.groupby(pieces, lambda piece: piece["id"] in control.ids):
        text = b"".join(_bytes_of(piece["piece"]) for piece in run).decode(errors="replace")
        texts.append(text if is_control else quoter.input(text))
    return "".join(texts)


def _bytes_of(piece: str | list[int]) -> bytes:
    return piece.encode() if isinstance(piece, str) else bytes(piece)


@dataclass(frozen=True)
class WithContext:
    source: Source
    quoter: Quoter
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
            thought = f"{'' if is_open else opening}{self.quoter.text(thought)}{closing}"
        said = "".join(delta.get("content") or "" for delta in deltas)
        spelled = await self.quoter.spell_exactly(prompt + thought + self.quoter.text(said))
        return await self.quoter.instance.tokenize(spelled)
