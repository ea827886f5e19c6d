"""The table of what is measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Literal

from stoker.bench import prompts
from stoker.bench.prompts import Prompt
from stoker.bench.timing import Timed
from stoker.errors import InputError

Unit = Literal["tokens/s", "bytes", "ms", "s"]
"""Compared by their ratio, except `ms`: those times are close, and their difference says more."""

_CLIENTS = 4


@dataclass(frozen=True)
class Sizes:
    reply_tokens: int
    prompt_words: int
    conversation_tokens: int
    turn_tokens: int
    system_tokens: int


@dataclass(frozen=True)
class Task:
    prompts: Sequence[Prompt]
    """Sent at the same time."""
    reply_tokens: int


@dataclass(frozen=True)
class Workload:
    name: str
    unit: Unit
    title: str
    rounds: int = 5


@dataclass(frozen=True, kw_only=True)
class Requests(Workload):
    """Fresh prompts, which any server can be sent."""

    task: Callable[[Random, Sizes], Task]
    score: Callable[[float, Sequence[Timed]], float]
    """From the moment the sample began, and its requests."""
    samples_per_round: int = 1


def _prose(random: Random, sizes: Sizes) -> Task:
    return Task([prompts.essay(random)], sizes.reply_tokens)


def _edit(random: Random, sizes: Sizes) -> Task:
    reply_tokens = sizes.reply_tokens * 3 // 2
    return Task([prompts.edit(random, reply_tokens)], reply_tokens)


def _rename(random: Random, sizes: Sizes) -> Task:
    reply_tokens = sizes.reply_tokens * 3 // 2
    return Task([prompts.rename(random, reply_tokens)], reply_tokens)


def _prefill(random: Random, sizes: Sizes) -> Task:
    return Task([prompts.long_list(random, sizes.prompt_words)], 1)


def _clients(random: Random, sizes: Sizes) -> Task:
    return Task([prompts.essay(random) for _ in range(_CLIENTS)], sizes.reply_tokens // 2)


def _greeting(random: Random, sizes: Sizes) -> Task:
    return Task([prompts.greeting(random)], 1)


def decode_rate(began: float, requests: Sequence[Timed]) -> float:
    """The first token comes out of the prefill, so it is not counted."""
    (request,) = requests
    seconds = request.finished - request.first_token
    return (request.reply_tokens - request.drafted_tokens - 1) / seconds if seconds else 0


def prefill_rate(began: float, requests: Sequence[Timed]) -> float:
    (request,) = requests
    return request.prompt_tokens / (request.first_token - request.sent)


def _total_rate(began: float, requests: Sequence[Timed]) -> float:
    seconds = max(request.finished for request in requests) - began
    return sum(request.reply_tokens for request in requests) / seconds


def _wait(began: float, requests: Sequence[Timed]) -> float:
    (request,) = requests
    return (request.first_token - began) * 1000


PROSE = Requests("prose", "tokens/s", "Prose", task=_prose, score=decode_rate)
_RENAME = Requests("rename", "tokens/s", "A rename on many lines", task=_rename, score=decode_rate)
STEADY = (
    PROSE,
    Requests("edit", "tokens/s", "Editing a file", task=_edit, score=decode_rate),
    _RENAME,
    Requests("prefill", "tokens/s", "Prefill", task=_prefill, score=prefill_rate),
    Requests("4-clients", "tokens/s", "Four clients at once", task=_clients, score=_total_rate),
    Requests("first-token", "ms", "First token", task=_greeting, score=_wait, samples_per_round=12),
)
COLD_START = Requests("cold-start", "ms", "Cold start", task=_greeting, score=_wait)
RESTART = Workload("restart", "s", "A conversation after a restart", rounds=3)
UNLOAD = Workload("unload", "s", "A conversation after an unload", rounds=3)
SWAP = Workload("swap", "s", "A conversation after a model swap", rounds=3)
TURNS = Workload("turns", "s", "Four conversations on two models", rounds=4)
SHARED_PROMPT = Workload("shared-prompt", "s", "A shared system prompt after a restart", rounds=3)
WARM = (RESTART, UNLOAD, SWAP, TURNS, SHARED_PROMPT)
DEEP_PREFILL = Workload("deep-prefill", "tokens/s", "Prefill of a long conversation")
FOLLOW_UP = Workload("follow-up", "s", "A follow-up in a long conversation")
DEEP_DECODE = Workload("deep-decode", "tokens/s", "Decoding in a long conversation")
DEPTH = (DEEP_PREFILL, FOLLOW_UP, DEEP_DECODE)
MEMORY = Workload("memory", "bytes", "Peak memory", rounds=2)
PP512 = Workload("pp512", "tokens/s", "llama-bench pp512")
TG128 = Workload("tg128", "tokens/s", "llama-bench tg128")
LLAMA_BENCH = (PP512, TG128)
WORKLOADS = (*WARM, *DEPTH, *STEADY, COLD_START, MEMORY, *LLAMA_BENCH)

_GROUPS: dict[str, Sequence[Workload]] = {
    "default": [each for each in (*STEADY, COLD_START) if each is not _RENAME],
    "depth": DEPTH,
    "warm": WARM,
    "llama-bench": LLAMA_BENCH,
    "all": WORKLOADS,
}


def choose_workloads(lists: Sequence[str]) -> list[Workload]:
    """The workloads and groups named in the comma-separated lists, or the default group."""
    names = {name.strip().lower() for listed in lists for name in listed.split(",")} - {""}
    known = {**{workload.name: (workload,) for workload in WORKLOADS}, **_GROUPS}
    if unknown := sorted(names.difference(known)):
        raise InputError(f"There is no workload {unknown[0]!r}. Choose from {', '.join(known)}.")
    chosen = {workload for name in names or ["default"] for workload in known[name]}
    return [workload for workload in WORKLOADS if workload in chosen]
