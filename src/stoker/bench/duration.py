"""Roughly how long the warm workloads will take, from one short prompt."""

import math
from random import Random

from stoker.bench.benchmark import Benchmark
from stoker.bench.prompts import long_list
from stoker.bench.servers import blaming, serving
from stoker.bench.timing import timed_request
from stoker.bench.warm import CONVERSATIONS, rivals_in
from stoker.bench.workloads import RESTART, SHARED_PROMPT, SWAP, TURNS, UNLOAD, WARM

_PROBE_WORDS = 96
# A long prompt is read more slowly than the probe.
_SLOWDOWN = 1.25
# A short turn with its reply takes about as long as reading this many tokens.
_TURN_TOKENS = 120
_LOADS_PER_SAMPLE = {RESTART: 1, UNLOAD: 2, SWAP: 3, TURNS: CONVERSATIONS + 1, SHARED_PROMPT: 1}


async def estimate_seconds(bench: Benchmark) -> float:
    peer = bench.launches[0]
    async with serving(peer, bench.load_timeout) as server, blaming(server):
        prompt = long_list(Random(), _PROBE_WORDS)
        probe = await timed_request(server.client, peer.api, peer.model, prompt, 1)
    tokens, loads = _work(bench)
    token_seconds = (probe.first_token - probe.sent) / probe.prompt_tokens
    return tokens * token_seconds * _SLOWDOWN + loads * (probe.sent - server.started)


def _work(bench: Benchmark) -> tuple[int, int]:
    """Tokens to read, and loads of a model."""
    sizes = bench.sizes
    lengths = {TURNS: CONVERSATIONS * sizes.turn_tokens, SHARED_PROMPT: sizes.system_tokens}
    tokens = loads = 0
    opened = set()
    for workload in (each for each in bench.workloads if each in WARM):
        length = lengths.get(workload, sizes.conversation_tokens)
        rounds, turns = bench.rounds_of(workload), _LOADS_PER_SAMPLE[workload]
        for peer in rivals_in(workload, bench):
            loads += rounds * turns
            tokens += rounds * (turns * _TURN_TOKENS if peer.is_stoker else length)
            if peer.is_stoker:
                opened.add((peer.label, workload if workload in lengths else RESTART, length))
    return tokens + sum(length for *_, length in opened), loads


def in_words(seconds: float) -> str:
    return "about a minute or less" if seconds <= 60 else f"about {math.ceil(seconds / 60)} minutes"
