"""A trial starts an engine as planned, times fixed work on it, and stops it again.

It talks to the engine directly, so it leaves no traffic record and no snapshot. Only one engine
runs at a time: two need not fit, and a pair then includes what differs from launch to launch.
"""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from random import Random
from typing import Literal, TypeVar

import aiohttp
import msgspec

from stoker.engine.log import EngineLog
from stoker.engine.process import EngineProcess
from stoker.errors import EngineError
from stoker.launch.plan import LaunchPlan

Reply = TypeVar("Reply")
Phase = Literal["prefill", "decode", "repetition", "concurrency"]
Rates = Mapping[Phase, float]
"""Tokens a second in each phase that was measured."""

_PASSAGE = (
    "The keeper climbed the stairs at dusk, trimmed the wick and wiped the salt from the glass. "
    "Below him three boats came home on the tide, low in the water with herring. He wrote the wind "
    "and the hour in his book, ate some bread, and watched the beam go round until morning."
)
_OPENING = "The keeper climbed the"
_COPIED_CHARACTERS = 60
_WORDS = _PASSAGE.replace(",", "").replace(".", "").split()
_ESSAYS = tuple(
    f"\n\nAn essay on {topic}\n\nFew people know that"
    for topic in ("bread", "bees", "railways", "the seasons", "rivers", "printing", "maps", "tea")
)
_TOKENS_AROUND_PROMPT = 64
_WORDS_PER_DOCUMENT = 64
# Kernels round differently, which moves a vector by a few hundredths of its length.
_LARGEST_DRIFT = 0.2
# Greedy prose from a small model loops, which would flatter speculation.
_PROSE = {"temperature": 1, "top_k": 40, "top_p": 1, "min_p": 0}
_GREEDY = {"temperature": 0, "repeat_penalty": 1, "presence_penalty": 0, "dry_multiplier": 0}


class TrialTimeoutError(EngineError):
    """The engine hangs, or is too slow for the time that it was given."""


@dataclass(frozen=True)
class TrialSize:
    prompt_tokens: int = 256
    reply_tokens: int = 32
    clients: int = 1
    """With more than one, concurrency is measured too."""

    def at_least(self, *others: "TrialSize") -> "TrialSize":
        """Returns this size with a prompt and a reply that are as long as any of the others'."""
        prompt = max(size.prompt_tokens for size in (self, *others))
        return TrialSize(prompt, max(size.reply_tokens for size in (self, *others)), self.clients)


@dataclass(frozen=True)
class TrialResult:
    rates: Rates
    """An embedding model or a reranker has only `prefill`."""
    can_copy: bool = False
    """Whether it continued a passage that its prompt held twice, as any trained model does."""
    numbers: tuple[float, ...] = ()
    """An embedding, or a reranker's scores."""


async def run_trial(
    launch: LaunchPlan, work: TrialSize, logs: Path, *, seconds: float, seed: int = 0
) -> TrialResult:
    """Raises EngineError if the engine fails. `seconds` includes the load.

    Trials with equal seeds get equal prompts. No engine is left, even when this is cancelled.
    """
    # Trials log to a folder of their own, so that they do not push out real launches' logs.
    process = EngineProcess(launch.command, launch.env, EngineLog(logs / "trials"))
    try:
        async with asyncio.timeout(seconds):
            await process.wait_until_ready(seconds)
            return await _measure(process.session, launch, work, seed)
    except TimeoutError:
        raise TrialTimeoutError(f"The engine did not finish within {seconds:.0f} s.") from None
    except (aiohttp.ClientError, msgspec.DecodeError, UnicodeDecodeError) as error:
        if process.has_exited:
            raise EngineError(process.describe_exit()) from error
        raise EngineError(
            f"The engine gave no usable reply ({error}). Its log is {process.log.path}"
        ) from error
    finally:
        await process.stop()


def sanity_fault(sample: TrialResult, reference: TrialResult) -> str | None:
    """Returns what is wrong with the output, judged by a trusted launch with the same work."""
    if reference.can_copy and not sample.can_copy:
        return "it cannot copy a short passage"
    ours, theirs = sample.numbers, reference.numbers
    if len(ours) != len(theirs) or math.dist(ours, theirs) > _LARGEST_DRIFT * math.hypot(*theirs):
        return "it gives other numbers for the same input"
    return None


class _Timings(msgspec.Struct):
    prompt_n: int
    prompt_ms: float
    predicted_n: int


class _Completion(msgspec.Struct):
    content: str
    timings: _Timings


class _Tokens(msgspec.Struct):
    tokens: list[int]


class _TokenCount(msgspec.Struct):
    prompt_tokens: int


class _Item(msgspec.Struct):
    index: int
    embedding: list[float] = []
    relevance_score: float = 0


class _Scores(msgspec.Struct):
    usage: _TokenCount
    data: list[_Item] = []
    results: list[_Item] = []


async def _measure(
    engine: aiohttp.ClientSession, launch: LaunchPlan, work: TrialSize, seed: int
) -> TrialResult:
    if launch.config.embeds:
        return await _measure_embedding(engine, work, reranks=launch.config.reranking)
    rates: dict[Phase, float] = {}
    prompt = f"{_PASSAGE}\n\n{_PASSAGE}\n\n{_OPENING}"
    copy, rates["repetition"] = await _complete(engine, prompt, work.reply_tokens, _GREEDY)
    room = launch.context_per_request - work.reply_tokens - _TOKENS_AROUND_PROMPT
    tokens = await _random_prompt(engine, max(min(work.prompt_tokens, room), 1), seed)
    sampling = {**_PROSE, "seed": seed}
    prose, rates["decode"] = await _complete(engine, tokens, work.reply_tokens, sampling)
    rates["prefill"] = 1000 * prose.timings.prompt_n / prose.timings.prompt_ms
    if work.clients > 1:
        rates["concurrency"] = await _concurrent_rate(engine, work, seed)
    return TrialResult(rates, can_copy=_continues_passage(copy.content))


def _continues_passage(text: str) -> bool:
    start = text.strip()[:_COPIED_CHARACTERS]
    return bool(start) and _PASSAGE.removeprefix(_OPENING).strip().startswith(start)


async def _random_prompt(engine: aiohttp.ClientSession, count: int, seed: int) -> list[int]:
    """Returns random words and then the start of an essay, keeping the model's BOS token."""
    text = " ".join(Random(seed).choices(_WORDS, k=count)) + _ESSAYS[seed % len(_ESSAYS)]
    reply = await _post(engine, "/tokenize", {"content": text, "add_special": True}, _Tokens)
    return reply.tokens[:1] + reply.tokens[1:][-count:]


async def _concurrent_rate(engine: aiohttp.ClientSession, work: TrialSize, seed: int) -> float:
    began = time.perf_counter()
    replies = await asyncio.gather(
        *(
            _complete(engine, _ESSAYS[n % len(_ESSAYS)], work.reply_tokens, {**_PROSE, "seed": n})
            for n in range(seed, seed + work.clients)
        )
    )
    return sum(reply.timings.predicted_n for reply, _ in replies) / (time.perf_counter() - began)


async def _complete(
    engine: aiohttp.ClientSession,
    prompt: str | Sequence[int],
    tokens: int,
    sampling: Mapping[str, float],
) -> tuple[_Completion, float]:
    """Returns the reply and its decode rate, which is charged all the time but the prefill."""
    body = {"prompt": prompt, "n_predict": tokens, "ignore_eos": True, "cache_prompt": False}
    began = time.perf_counter()
    reply = await _post(engine, "/completion", {**body, **sampling}, _Completion)
    timings = reply.timings
    decode_seconds = time.perf_counter() - began - timings.prompt_ms / 1000
    if min(timings.prompt_n, timings.prompt_ms, timings.predicted_n, decode_seconds) <= 0:
        raise EngineError("The engine wrote nothing, or reports impossible timings.")
    return reply, timings.predicted_n / decode_seconds


async def _measure_embedding(
    engine: aiohttp.ClientSession, work: TrialSize, *, reranks: bool
) -> TrialResult:
    random, count = Random(0), max(work.prompt_tokens // _WORDS_PER_DOCUMENT, 1)
    others = (" ".join(random.choices(_WORDS, k=_WORDS_PER_DOCUMENT)) for _ in range(count))
    documents = [_PASSAGE, *others]
    path = "/v1/rerank" if reranks else "/v1/embeddings"
    ranking = {"query": "What did the keeper eat?", "documents": documents}
    began = time.perf_counter()
    reply = await _post(engine, path, ranking if reranks else {"input": documents}, _Scores)
    rate = reply.usage.prompt_tokens / (time.perf_counter() - began)
    items = sorted(reply.data or reply.results, key=lambda item: item.index)
    if not items or rate <= 0:
        raise EngineError("The engine read nothing.")
    numbers = [item.relevance_score for item in items[:2]] if reranks else items[0].embedding
    return TrialResult({"prefill": rate}, numbers=tuple(numbers))


async def _post(engine: aiohttp.ClientSession, path: str, body: object, kind: type[Reply]) -> Reply:
    async with engine.post(path, json=body) as response:
        data = await response.read()
    if response.status != HTTPStatus.OK:
        said = " ".join(data[:300].decode(errors="replace").split())
        raise EngineError(f"The engine answered {path} with {response.status}: {said}")
    return msgspec.json.decode(data, type=kind)
