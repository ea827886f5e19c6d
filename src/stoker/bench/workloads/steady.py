"""llama-bench's tests, through a server: random tokens in, and no chat template."""

import time
from collections.abc import Sequence
from random import Random

import msgspec

from stoker.bench.benchmark import Benchmark, rotations
from stoker.bench.results import Result, Sample, compare
from stoker.bench.servers import Server, blaming
from stoker.bench.timing import SAMPLING, Timed
from stoker.bench.workloads import PP512, Workload, decode_rate, prefill_rate
from stoker.client.wire import EventSplitter, Report, raise_reported
from stoker.notes import OnProgress

_PROMPT_TOKENS = 512
_DECODED_TOKENS = 128
_WARM_UP_TOKENS = 8
# Text that never repeats itself gives n-gram speculation nothing to draft.
_UNPREDICTABLE = {**SAMPLING, "temperature": 10, "top_k": 40}


class _Timings(msgspec.Struct):
    prompt_n: int
    predicted_n: int
    draft_n_accepted: int = 0


class _Event(Report):
    stop: bool = False
    timings: _Timings | None = None


async def measure_test(
    test: Workload,
    bench: Benchmark,
    servers: Sequence[Server],
    vocabulary: int,
    on_progress: OnProgress,
) -> Result:
    random = Random()
    samples: dict[str, list[Sample]] = {server.peer.label: [] for server in servers}
    for server in servers:
        await decode_sample(server, _WARM_UP_TOKENS, [random.randrange(vocabulary)])
    for order in rotations(test.name, servers, bench.rounds_of(test), on_progress):
        prompt = random.choices(range(vocabulary), k=_PROMPT_TOKENS if test == PP512 else 1)
        for server in order:
            if test == PP512:
                timed = await _complete(server, prompt, 1)
                sample = Sample(prefill_rate(0, [timed]), [timed])
            else:
                sample = await decode_sample(server, _DECODED_TOKENS, prompt)
            samples[server.peer.label].append(sample)
    return compare(test, samples)


async def decode_sample(server: Server, tokens: int, prompt: Sequence[int]) -> Sample:
    """The rate counts passes through the model, so a drafted token adds nothing to it."""
    timed = await _complete(server, prompt, tokens + 1)
    return Sample(decode_rate(0, [timed]), [timed])


async def _complete(server: Server, prompt: Sequence[int], reply_tokens: int) -> Timed:
    client = server.client
    body = {"model": server.peer.model, "prompt": prompt, "n_predict": reply_tokens}
    body |= {**_UNPREDICTABLE, "stream": True, "cache_prompt": False}
    sent, first_token, events = time.perf_counter(), None, EventSplitter()
    async with blaming(server), client.request("/completion", body) as response:
        async for received in response.content.iter_any():
            for data in events.feed(received):
                elapsed = time.perf_counter() - sent
                first_token = first_token or elapsed
                event = client.decoded(_Event, data, "/completion")
                raise_reported(event)
                if event.stop and (counts := event.timings):
                    return Timed(
                        sent=0,
                        first_token=first_token,
                        finished=elapsed,
                        prompt_tokens=counts.prompt_n,
                        cached_tokens=None,
                        reply_tokens=counts.predicted_n,
                        read_whole_prompt=counts.prompt_n >= len(prompt),
                        drafted_tokens=counts.draft_n_accepted,
                    )
        raise client.cut_short()
