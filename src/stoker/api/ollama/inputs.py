"""Fits the texts of an embedding request to the model's context."""

from stoker.api.errors import ApiError
from stoker.api.services import Call, report_truncated
from stoker.runtime.instance import Instance

Input = str | list[int]

# ASCII has no more tokens than characters, besides a leading space and the special tokens.
_ADDED_TOKENS = 4


async def fit(call: Call, instance: Instance, texts: list[str], *, cuts: bool) -> list[Input]:
    """A text that had to be counted stays in tokens, so that the engine does not read it twice."""
    limit = _limit(call, instance)
    inputs = [await _tokens_if_long(instance, text, limit) for text in texts]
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
    window = call.services.runtime.window(call.model, call.terms, instance)
    facts = instance.launch.planned.facts
    # With a cache, the engine keeps the last position free.
    kept_free = 1 if facts.hparams.get("attention.causal", True) else 0
    limit = min(window.tokens, instance.abilities.context - kept_free)
    return min(limit, facts.context_length or limit)


async def _tokens_if_long(instance: Instance, text: str, limit: int) -> Input:
    if text.isascii() and len(text) + _ADDED_TOKENS <= limit:
        return text
    return await _tokenize(instance, text, add_special=True)


async def _closing_tokens(instance: Instance) -> list[int]:
    """What the tokenizer puts after a text. Some models pool the vector from that very token."""
    plain = await _tokenize(instance, "a", add_special=False)
    whole = await _tokenize(instance, "a", add_special=True)
    return whole[whole.index(plain[-1]) + 1 :]


async def _tokenize(instance: Instance, text: str, *, add_special: bool) -> list[int]:
    reply = await instance.call("/tokenize", {"content": text, "add_special": add_special})
    return list(reply["tokens"])
