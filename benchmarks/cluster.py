"""What a cluster adds to a request, and what routing costs: `python -m benchmarks.cluster`.

The model is tiny, so that the engine's own time hides nothing. All runs on this machine's loopback.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import aiohttp

from benchmarks.dialects import DIALECTS, WHOLE
from benchmarks.serving import Server, environment, running
from benchmarks.tiny_model import write_tiny_model
from stoker.bench.compare import paired_difference
from stoker.cluster.fleet import STATUS_SECONDS, NodeClient
from stoker.cluster.routing import choose, read_routing_key
from stoker.cluster.wire import NodeContact

_CHAT = DIALECTS["openai chat"]
_NODES = 2
_TOKENS = 200
_WARM_UPS = 10
_IDLE_SECONDS = 10


class Sample(NamedTuple):
    """One request's times, in milliseconds."""

    first_token: float
    whole_reply: float


def _cpu_seconds(server: Server) -> float:
    """Returns the CPU time of the process itself, without engines and Ray, in steps of 10 ms."""
    return sum(server.process.cpu_times()[:2])


async def _ask(session: aiohttp.ClientSession, server: Server, tokens: int) -> Sample:
    body = _CHAT.body("tiny", "Hello", tokens, stream=True)
    began = time.perf_counter()
    async with session.post(server.url + _CHAT.path, json=body) as reply:
        text = await reply.content.readline()
        first = time.perf_counter() - began
        text += await reply.read()
    whole = time.perf_counter() - began
    if _CHAT.ending(text.decode()) != WHOLE:
        raise SystemExit(f"A request failed: {text!r}")
    return Sample(first * 1000, whole * 1000)


async def _compare(direct: Server, gateway: Server, tokens: int, pairs: int) -> float:
    """Prints the latencies, and returns the gateway's milliseconds of CPU for a request."""
    alone: list[Sample] = []
    routed: list[Sample] = []
    before = _cpu_seconds(gateway)
    async with aiohttp.ClientSession() as session:
        for number in range(_WARM_UPS + pairs):
            for server, samples in ((direct, alone), (gateway, routed))[:: (-1) ** number]:
                samples.append(await _ask(session, server, tokens))
    del alone[:_WARM_UPS], routed[:_WARM_UPS]
    for field in ("first_token", "whole_reply"):
        ours, theirs = ([getattr(each, field) for each in side] for side in (routed, alone))
        added = paired_difference(ours, theirs)
        print(
            f"{field.replace('_', ' ').capitalize()} (max_tokens {tokens}): medians of "
            f"{statistics.median(theirs):.2f} ms direct and {statistics.median(ours):.2f} ms "
            f"routed; {added.value:.2f} ms added (95%: {added.low:.2f} to {added.high:.2f})"
        )
    await asyncio.sleep(STATUS_SECONDS)  # It also writes the nodes' lines of log.
    return (_cpu_seconds(gateway) - before) / (_WARM_UPS + pairs) * 1000


def _measure_servers(folder: Path, pairs: int) -> None:
    flags = ("-m", str(write_tiny_model(folder / "tiny.gguf")), "--threads", "1")
    cluster = ("cluster", "--nodes", str(_NODES), *flags)
    with (
        running(("serve", *flags), environment(folder / "a"), folder / "direct.log") as direct,
        running(cluster, environment(folder / "b"), folder / "cluster.log") as gateway,
    ):
        while (log := gateway.log.read_text()).count(" is ready") < _NODES:
            if "Error" in log:
                raise SystemExit(log)
            time.sleep(0.1)
        short = asyncio.run(_compare(direct, gateway, 1, pairs))
        long = asyncio.run(_compare(direct, gateway, _TOKENS, max(pairs // 10, 2)))
        before = _cpu_seconds(gateway)
        time.sleep(_IDLE_SECONDS)
        idle = (_cpu_seconds(gateway) - before) / _IDLE_SECONDS / _NODES
    print(f"Gateway's CPU for a request: {short:.2f} ms")
    print(f"Gateway's CPU for each further token: {(long - short) / (_TOKENS - 1) * 1000:.0f} µs")
    print(f"Gateway's CPU for each idle node: {idle * 1000:.1f} ms a second")


def _microseconds(work: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(work, number=20, repeat=21)) / 20 * 1e6


def _time_choice(nodes: list[NodeClient]) -> float:
    return _microseconds(lambda: choose([node.load("tiny") for node in nodes], "0"))


def _time_reading(messages: int) -> float:
    body = {"model": "tiny", "messages": [{"role": "user", "content": "word " * 200}] * messages}
    data = json.dumps(body).encode()
    return _microseconds(lambda: read_routing_key(_CHAT.path, data, None, "", is_pinned=False))


async def _measure_routing() -> None:
    async with aiohttp.ClientSession() as unused:
        for count in (2, 10, 100, 1000):
            nodes = [NodeClient(NodeContact(str(n), "", bytes(32)), unused) for n in range(count)]
            print(f"Choosing among {count} nodes: {_time_choice(nodes):.0f} µs")
    for messages in (1, 100, 1000):
        print(f"Reading {messages} messages of 1 kB: {_time_reading(messages):.0f} µs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=1000, help="of requests for one token")
    pairs = max(parser.parse_args().pairs, 2)
    asyncio.run(_measure_routing())
    with tempfile.TemporaryDirectory() as folder:
        _measure_servers(Path(folder), pairs)


if __name__ == "__main__":
    main()
