"""The table of what is measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Literal

from stoker.bench import prompts
from stoker.bench.prompts import Prompt
from stoker.bench.timing import Timed
from stoker.errors import InputError

Unit = Literal["tokens/s", "ms"]
"""Rates are compared by their ratio, times by their difference."""

_CLIENTS = 4


@dataclass(frozen=True)
class Sizes:
    reply_tokens: int
    prompt_words: int


@dataclass(frozen=True)
class Task:
    prompts: Sequence[Prompt]
    """Sent at the same time."""
    reply_tokens: int


@dataclass(frozen=True)
class Workload:
    name: str
    unit: Unit
    task: Callable[[Random, Sizes], Task]
    score: Callable[[float, Sequence[Timed]], float]
    """From the moment the sample began, and its requests."""
    samples_per_round: int = 1
    starts_server: bool = False


def _prose(random: Random, sizes: Sizes) -> Task:
    return Task([prompts.essay(random)], sizes.reply_tokens)


def _edit(random: Random, sizes: Sizes) -> Task:
    reply_tokens = sizes.reply_tokens * 3 // 2
    return Task([prompts.edit(random, reply_tokens)], reply_tokens)


def _prefill(random: Random, sizes: Sizes) -> Task:
    return Task([prompts.long_list(random, sizes.prompt_words)], 1)


def _clients(random: Random, sizes: Sizes) -> Task:
    return Task([prompts.essay(random) for _ in range(_CLIENTS)], sizes.reply_tokens // 2)


def _greeting(random: Random, sizes: Sizes) -> Task:
    return Task([prompts.greeting(random)], 1)


def _decode_rate(began: float, requests: Sequence[Timed]) -> float:
    """The first token comes out of the prefill, so it is not counted."""
    (request,) = requests
    seconds = request.finished - request.first_token
    return (request.reply_tokens - 1) / seconds if seconds else 0


def _prefill_rate(began: float, requests: Sequence[Timed]) -> float:
    (request,) = requests
    return request.prompt_tokens / (request.first_token - request.sent)


def _total_rate(began: float, requests: Sequence[Timed]) -> float:
    seconds = max(request.finished for request in requests) - began
    return sum(request.reply_tokens for request in requests) / seconds


def _wait(began: float, requests: Sequence[Timed]) -> float:
    (request,) = requests
    return (request.first_token - began) * 1000


WORKLOADS = (
    Workload("prose", "tokens/s", _prose, _decode_rate),
    Workload("edit", "tokens/s", _edit, _decode_rate),
    Workload("prefill", "tokens/s", _prefill, _prefill_rate),
    Workload("4-clients", "tokens/s", _clients, _total_rate),
    Workload("first-token", "ms", _greeting, _wait, samples_per_round=12),
    Workload("cold-start", "ms", _greeting, _wait, starts_server=True),
)


def choose_workloads(lists: Sequence[str]) -> list[Workload]:
    """Those named in the comma-separated lists, or all."""
    names = {name.strip().lower() for listed in lists for name in listed.split(",")} - {""}
    known = [workload.name for workload in WORKLOADS]
    if unknown := sorted(names.difference(known)):
        raise InputError(f"There is no workload {unknown[0]!r}. Choose from {', '.join(known)}.")
    return [workload for workload in WORKLOADS if workload.name in names or not names]
