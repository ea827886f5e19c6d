"""Fits the inputs of an embedding or a ranking to the context: by growing it, or by cutting."""

import contextlib
from collections.abc import AsyncIterator, Sequence

from stoker.api.errors import ApiError
from stoker.api.prompting.leasing import exchange
from stoker.api.services import Call, report_truncated
from stoker.runtime.instance import Instance

Input = str | list[int]

# ASCII has no more tokens than characters, besides a leading space and the special tokens.
_ADDED_TOKENS = 4
_RANKING_TEMPLATE_TOKENS = 128


@contextlib.asynccontextmanager
async def lease_for(
    call: Call, inputs: Sequence[object], query: object = None
) -> AsyncIterator[Instance]:
    """An instance whose context holds the longest input, if an automatic one can."""
    async with contextlib.AsyncExitStack() as held:
        instance = await held.enter_async_context(call.lease(1 if inputs else 0))
        window = call.window(instance)
        if window.largest > window.tokens:
            beside = await length(instance, query) + _RANKING_TEMPLATE_TOKENS if query else 1
            long = (item for item in inputs if not _surely_fits(item, window.tokens - beside))
            wanted = beside + max([await length(instance, item) for item in long], default=0)
            if wanted > window.tokens:
                instance = await exchange(held, call.needing(wanted).lease())
        yield instance


async def length(instance: Instance, item: object) -> int:
    """In tokens, without any media."""
    if isinstance(item, dict):
        item = item.get("text") or item.get("content") or item.get("prompt_string") or ""
    if isinstance(item, list):
        return sum([1 if isinstance(part, int) else await length(instance, part) for part in item])
    return await instance.count_tokens(str(item))


async def fit(call: Call, instance: Instance, given: Sequence[Input], *, cuts: bool) -> list[Input]:
    """A text that had to be counted stays in tokens, so that the engine does not read it twice."""
    limit = _limit(call, instance)
    inputs = [
        await _tokenize(instance, item, add_special=True)
        if isinstance(item, str) and not _surely_fits(item, limit)
        else item
        for item in given
    ]
    excess = sum(max(len(item) - limit, 0) for item in inputs if isinstance(item, list))
    if not excess:
        return inputs
    closing = await _closing_tokens(instance)
    if not cuts or limit <= len(closing):
        raise ApiError(400, "the input length exceeds the context length")
    report_truncated(call, excess)
    kept = limit - len(closing)
    return [
        item[:kept] + closing if isinstance(item, list) and len(item) > limit else item
        for item in inputs
    ]


def _limit(call: Call, instance: Instance) -> int:
    facts = instance.launch.planned.facts
    # With a cache, the engine keeps the last position free.
    kept_free = 1 if facts.hparams.get("attention.causal", True) else 0
    limit = min(call.window(instance).tokens, instance.abilities.context - kept_free)
    return min(limit, facts.context_length or limit)


def _surely_fits(item: object, limit: int) -> bool:
    return isinstance(item, str) and item.isascii() and len(item) + _ADDED_TOKENS <= limit


async def _closing_tokens(instance: Instance) -> list[int]:
    """What the tokenizer puts after a text. Some models pool the vector from that very token."""
    plain = await _tokenize(instance, "a", add_special=False)
    whole = await _tokenize(instance, "a", add_special=True)
    return whole[whole.index(plain[-1]) + 1 :]


async def _tokenize(instance: Instance, text: str, *, add_special: bool) -> list[int]:
    reply = await instance.call("/tokenize", {"content": text, "add_special": add_special})
    return list(reply["tokens"])
