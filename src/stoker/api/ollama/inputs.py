"""Fits the texts of an embedding request to the model's context."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace

from stoker.api.errors import ApiError
from stoker.api.services import Call, report_truncated
from stoker.runtime.instance import Instance

Input = str | list[int]

# ASCII has no more tokens than characters, besides a leading space and the special tokens.
_ADDED_TOKENS = 4


@contextlib.asynccontextmanager
async def fitted(
    call: Call, texts: list[str], *, cuts: bool
) -> AsyncIterator[tuple[Instance, list[Input]]]:
    """A leased instance, and inputs that it takes. An automatic context grows before a cut."""
    async with call.lease(slots=1 if texts else 0) as instance:
        limit, largest = _limits(call, instance)
        inputs = [await _tokens_if_long(instance, text, limit) for text in texts]
        longest = max((len(item) for item in inputs if isinstance(item, list)), default=0)
        if longest <= limit or largest <= limit:
            yield instance, await _within(call, instance, inputs, limit, cuts)
            return
    call = replace(call, terms=replace(call.terms, least_context=longest + 1))
    async with call.lease() as instance:
        yield instance, await _within(call, instance, inputs, _limits(call, instance)[0], cuts)


def _limits(call: Call, instance: Instance) -> tuple[int, int]:
    """The most tokens of an input: now, and once the context has grown."""
    window = call.services.runtime.window(call.model, call.terms, instance)
    facts = instance.launch.planned.facts
    # With a cache, the engine keeps the last position free.
    kept_free = 1 if facts.hparams.get("attention.causal", True) else 0
    limit = min(window.tokens, instance.abilities.context - kept_free)
    limit = min(limit, facts.context_length or limit)
    return limit, window.largest if window.largest > window.tokens else limit


async def _tokens_if_long(instance: Instance, text: str, limit: int) -> Input:
    if text.isascii() and len(text) + _ADDED_TOKENS <= limit:
        return text
    return await _tokenize(instance, text, add_special=True)


async def _within(
    call: Call, instance: Instance, inputs: list[Input], limit: int, cuts: bool
) -> list[Input]:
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


async def _closing_tokens(instance: Instance) -> list[int]:
    """What the tokenizer puts after a text. Some models pool the vector from that very token."""
    plain = await _tokenize(instance, "a", add_special=False)
    whole = await _tokenize(instance, "a", add_special=True)
    return whole[whole.index(plain[-1]) + 1 :]


async def _tokenize(instance: Instance, text: str, *, add_special: bool) -> list[int]:
    reply = await instance.call("/tokenize", {"content": text, "add_special": add_special})
    return list(reply["tokens"])
