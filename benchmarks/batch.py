"""`stoker batch` against a loop over llama-server: `python -m benchmarks.batch MODEL`.

Both servers have loaded the model before the clock starts. In each round both get the same
requests, which share a system prompt that neither has seen.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from stoker.bench import prompts
from stoker.bench.compare import paired_ratio, paired_rounds
from stoker.bench.servers import (
    SAMPLING,
    STOKER_COMMAND,
    LiveServer,
    ManagedPeer,
    choose_peers,
    scratch_folder,
    serving,
)
from stoker.engine.protocol import CHAT
from stoker.engine.registry import Engines
from stoker.errors import StokerError
from stoker.fetch.pull import find_local
from stoker.settings import load_settings

Json = dict[str, Any]


@dataclass(frozen=True)
class Run:
    seconds: float
    replies: list[Json]

    def __str__(self) -> str:
        usages = [reply["usage"] for reply in self.replies]
        prompt = sum(usage["prompt_tokens"] for usage in usages)
        cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
        written = sum(usage["completion_tokens"] for usage in usages)
        drafted = sum(reply["timings"].get("draft_n_accepted", 0) for reply in self.replies)
        return (
            f"{self.seconds:.2f} s; {sum(cached)} of {prompt} prompt tokens cached, at least "
            f"{min(cached)} of each; {written} tokens written, {drafted} of them drafted"
        )


def _batches(options: argparse.Namespace) -> Iterator[list[Json]]:
    random = Random(0)
    sampling = {**SAMPLING, "max_tokens": options.reply_tokens}
    for _ in range(options.rounds):
        shared = prompts.long_list(random, options.system_tokens)
        system = prompts.system(" ".join(message["content"] for message in shared))
        questions = (f"{n}. {prompts.essay(random)[1]['content']}" for n in range(options.requests))
        yield [{"messages": [system, prompts.user(text)]} | sampling for text in questions]


async def _loop(server: LiveServer, bodies: list[Json]) -> Run:
    began = time.perf_counter()
    replies = [await server.client.fetch(Json, CHAT, body) for body in bodies]
    return Run(time.perf_counter() - began, replies)


async def _batch(server: LiveServer, folder: Path, bodies: list[Json]) -> Run:
    """Times the whole command, with Python's start and the files."""
    assert isinstance(server.peer, ManagedPeer)
    source, target = folder / "requests.jsonl", folder / "results.jsonl"
    lines = ({"custom_id": n, "url": CHAT, "body": body} for n, body in enumerate(bodies))
    source.write_text("\n".join(map(json.dumps, lines)))
    target.unlink(missing_ok=True)
    model = (await server.client.models())[0].id
    command = (*STOKER_COMMAND, "batch", model, source, "-o", target, "--host", server.client.url)
    env = os.environ | {"STOKER_API_KEY": server.peer.key}
    began = time.perf_counter()
    ended = await asyncio.to_thread(subprocess.run, command, env=env, capture_output=True)
    seconds = time.perf_counter() - began
    if ended.returncode:
        raise StokerError(ended.stderr.decode())
    results = map(json.loads, target.read_bytes().splitlines())
    return Run(seconds, [result["response"]["body"] for result in results])


async def _measure(side: Callable[[list[Json]], Awaitable[Run]], bodies: list[Json]) -> Run:
    return await side(bodies)


async def _compare(options: argparse.Namespace) -> None:
    settings, ours, theirs = load_settings(), list[float](), list[float]()
    model, engine = find_local(options.model, settings), Engines(settings).current()
    with scratch_folder(settings) as folder:
        peers = choose_peers(settings, engine, model, [options.against], (), "openai", folder)
        async with (
            serving(peers[0], settings.load_timeout) as stoker,
            serving(peers[1], settings.load_timeout) as other,
        ):
            for server in (stoker, other):  # The first request reads the weights from disk.
                await _loop(server, [{"messages": [prompts.user("Hello")], "max_tokens": 2}])
            sides = (partial(_batch, stoker, folder), partial(_loop, other))
            async for batch, loop in paired_rounds(sides, _measure, _batches(options)):
                print(f"stoker batch: {batch}\n{other.label}: {loop}\n", flush=True)
                ours.append(batch.seconds)
                theirs.append(loop.seconds)
    ratio = paired_ratio(theirs, ours)
    print(
        f"Medians of {statistics.median(ours):.2f} s and {statistics.median(theirs):.2f} s: the "
        f"batch is {ratio.value:.2f} times as fast (95%: {ratio.low:.2f} to {ratio.high:.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("model", help="a stored model or a GGUF file")
    parser.add_argument("--against", default="llama-server", help="or llama-server:ENGINE")
    parser.add_argument("--requests", type=int, default=64, help="in a batch")
    parser.add_argument("--system-tokens", type=int, default=500, help="as words of one token")
    parser.add_argument("--reply-tokens", type=int, default=16, help="of each reply")
    parser.add_argument("--rounds", type=int, default=3, help="2 or more")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("An interval needs --rounds of 2 or more.")
    try:
        asyncio.run(_compare(options))
    except StokerError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
