"""The inputs of an embedding or a ranking: their lease, their tokens, and their turns."""

import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import TypeVar

from stoker.scheduler.instance import Instance
from stoker.server.errors import ApiError
from stoker.server.prompting.leasing import exchange
from stoker.server.services import Call

Item = TypeVar("Item")

# ASCII has no more tokens than characters, besides a leading space and the special tokens.
_ADDED_TOKENS = 4
_RANKING_TEMPLATE_TOKENS = 128
_NO_TOKEN = -1
# The engine serves its queue in order, so another request waits for one piece at most.
_PIECE_INPUTS = 32
_PIECE_TOKENS = 2048
_USUAL_TOKEN_CHARACTERS = 4


class Lease:
    """Holds a model for a batch, which goes back into the queue before each of its pieces."""

    def __init__(self, call: Call, held: contextlib.AsyncExitStack, instance: Instance) -> None:
        self.call = call
        self.instance = instance
        self._held = held

    @property
    def limit(self) -> int:
        """The most tokens of one input."""
        facts = self.instance.launch.plan.facts
        # With a cache, the engine keeps the last position free.
        kept_free = 1 if facts.hparams.get("attention.causal", True) else 0
        loaded = self.instance.abilities.context - kept_free
        return min(self.call.window(self.instance).tokens, loaded, facts.context_length or loaded)

    async def take_turn(self) -> Instance:
        """With a slot. The model may have been loaded anew, but with no smaller a context."""
        call = self.call.needing(self.instance.launch.plan.request_context)
        self.instance = await exchange(self._held, call.lease())
        return self.instance


@contextlib.asynccontextmanager
async def lease_for(
    call: Call, inputs: Sequence[object], query: object = None
) -> AsyncIterator[Lease]:
    """Its context holds the longest input, if an automatic one can. It has no slot yet."""
    async with contextlib.AsyncExitStack() as held:
        instance = await held.enter_async_context(call.lease(0))
        window = call.window(instance)
        if window.largest > window.tokens:
            beside = await length(instance, query) + _RANKING_TEMPLATE_TOKENS if query else 1
            long = (item for item in inputs if not surely_fits(item, window.tokens - beside))
            wanted = beside + max([await length(instance, item) for item in long], default=0)
            if wanted > window.tokens:
                instance = await exchange(held, call.needing(wanted).lease(0))
        yield Lease(call, held, instance)


def pieces(inputs: Sequence[Item]) -> Iterator[list[Item]]:
    """In order. Each is short work for the engine, unless a single input is not."""
    piece: list[Item] = []
    tokens = 0
    for item in inputs:
        if piece and (len(piece) == _PIECE_INPUTS or tokens + _guess(item) > _PIECE_TOKENS):
            yield piece
            piece, tokens = [], 0
        piece.append(item)
        tokens += _guess(item)
    if piece:
        yield piece


def _guess(item: object) -> int:
    if isinstance(item, str):
        return len(item.encode()) // _USUAL_TOKEN_CHARACTERS
    return len(item) if isinstance(item, list) else _PIECE_TOKENS  # Media go one at a time.


def surely_fits(item: object, limit: int) -> bool:
    return isinstance(item, str) and item.isascii() and len(item) + _ADDED_TOKENS <= limit


async def length(instance: Instance, item: object) -> int:
    """In tokens, without any media."""
    if isinstance(item, dict):
        item = item.get("text") or item.get("content") or item.get("prompt_string") or ""
    if isinstance(item, list):
        return sum([1 if isinstance(part, int) else await length(instance, part) for part in item])
    return await instance.count_tokens(str(item))


async def tokenize_each(
    instance: Instance, texts: Sequence[str], *, obeys: bool = True
) -> list[list[int]]:
    """Many in one call: the engine passes a number among the texts through."""
    each: list[list[int]] = []
    for piece in pieces(texts):
        content: list[str | int] = []
        for text in piece:
            content += [_NO_TOKEN, text]
        for token in await instance.tokenize(content, obeys=obeys):
            if token == _NO_TOKEN:
                each.append([])
            else:
                each[-1].append(token)
    return each


def too_long_input(call: Call, name: str, tokens: int, limit: int, advice: str) -> ApiError:
    """Ollama's clients look for its own words, and some compare the whole message."""
    if call.request.path.startswith("/api/embed"):
        return ApiError(400, "the input length exceeds the context length")
    return ApiError(
        400,
        f"`{name}` has {tokens} tokens, and {call.model.name} has room for {limit}. {advice}",
        type="exceed_context_size_error",
        param=name,
        n_prompt_tokens=tokens,
        n_ctx=limit,
    )


def refused_input(call: Call, name: str, tokens: int, limit: int) -> ApiError:
    advice = 'Shorten it, or leave out "truncate": false to have it read in windows.'
    return too_long_input(call, name, tokens, limit, advice)
