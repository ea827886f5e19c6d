"""Many mixed requests from many clients, to find what fails rarely or grows slowly.

python -m benchmarks.soak

Each request depends only on its number, and says what was wrong with its answer.
"""

import asyncio
import contextlib
import random
import re
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import click
import psutil

from benchmarks.dialects import DIALECTS, WHOLE, Json
from benchmarks.serving import EMBEDDER, GUESTS, MODELS, STEADY, Server, serving
from stoker.units import MIB

_SAMPLES = 20
_TIMEOUT = aiohttp.ClientTimeout(total=120)
_SETTLING_SECONDS = 1
_HEADINGS = "requests  seconds  stoker MiB  engines MiB  descriptors  processes"
MOST_GROWTH_BYTES = 4 * MIB
_REQUESTS_PER_GUEST = 250
_GUESTS_SHARE = 0.2
_WORDS = ("old", "river", "runs", "past", "green", "hills", "où", "羊", "🐐")
_POLLED = ("/health", "/metrics", "/api/ps", "/api/tags", "/v1/models", "/stoker/activity")
_LEFT = "left"


@dataclass(frozen=True)
class Outcome:
    kind: str
    status: str
    problem: str | None = None


@dataclass(frozen=True)
class _Caller:
    session: aiohttp.ClientSession
    chance: random.Random
    model: str

    def text(self, most_words: int = 8) -> str:
        return " ".join(self.chance.choices(_WORDS, k=self.chance.randint(1, most_words)))

    async def post(self, path: str, body: Json | str) -> tuple[int, str]:
        data, json = (body, None) if isinstance(body, str) else (None, body)
        async with self.session.post(path, data=data, json=json) as response:
            return response.status, await response.text()


_Verdict = tuple[int | str, str | None]


async def _generate(caller: _Caller, stream: bool, prompt: str = "") -> _Verdict:
    dialect = caller.chance.choice(list(DIALECTS.values()))
    tokens = caller.chance.randint(1, 8)
    body = dialect.body(caller.model, prompt + caller.text(), tokens, stream=stream)
    status, text = await caller.post(dialect.path, body)
    ending = dialect.ending(text)
    return status, None if (status, ending) == (200, WHOLE) else f"{dialect.path}: {ending}"


async def _return_to_a_document(caller: _Caller) -> _Verdict:
    """Sends one of a few prompts that are long enough to be saved to disk and restored."""
    document = "".join(random.Random(caller.chance.randrange(16)).choices("abcdefgh", k=600))
    return await _generate(caller, True, document)


async def _embed(caller: _Caller) -> _Verdict:
    path, key = caller.chance.choice([("/v1/embeddings", "data"), ("/api/embed", "embeddings")])
    inputs = [caller.text() for _ in range(caller.chance.randint(1, 3))]
    async with caller.session.post(path, json={"model": EMBEDDER, "input": inputs}) as response:
        reply = await response.json()
    return response.status, None if len(reply.get(key, ())) == len(inputs) else f"{path}: {reply}"


async def _leave(caller: _Caller) -> _Verdict:
    """Disconnects after a moment, mostly while queued, or at the start of a long reply."""
    dialect = caller.chance.choice(list(DIALECTS.values()))
    patience = caller.chance.choice([caller.chance.uniform(0, 0.2), None])
    stream = patience is None or caller.chance.random() < 0.5
    body = dialect.body(caller.model, caller.text(), 500, stream=stream)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(patience), caller.session.post(dialect.path, json=body) as reply:
            if reply.status != 200:
                return reply.status, f"{dialect.path}: {await reply.text()}"
            reply.close()
    return _LEFT, None


async def _err(caller: _Caller) -> _Verdict:
    dialect = caller.chance.choice(list(DIALECTS.values()))
    body = dialect.body(caller.model, caller.text(), 1, stream=True)
    mistakes: list[tuple[int, Json | str]] = [
        (400, '{"model": '),
        (400, body | {"stream": "yes"}),
        (404, body | {"model": f"absent-{caller.chance.random()}"}),
    ]
    expected, mistake = caller.chance.choice(mistakes)
    status, text = await caller.post(dialect.path, mistake)
    return status, None if status == expected else f"{dialect.path} for {expected}: {text}"


async def _poll(caller: _Caller) -> _Verdict:
    async with caller.session.get(path := caller.chance.choice(_POLLED)) as response:
        text = await response.text()
    return response.status, None if response.status == 200 else f"{path}: {text}"


# With each kind's share of a hundred.
_KINDS: dict[str, tuple[int, Callable[[_Caller], Awaitable[_Verdict]]]] = {
    "streamed": (35, lambda caller: _generate(caller, True)),
    "unstreamed": (25, lambda caller: _generate(caller, False)),
    "long prompt": (5, _return_to_a_document),
    "embedding": (10, _embed),
    "departure": (10, _leave),
    "bad request": (10, _err),
    "poll": (5, _poll),
}


async def send(session: aiohttp.ClientSession, number: int) -> Outcome:
    chance = random.Random(number)
    guest = GUESTS[number // _REQUESTS_PER_GUEST % len(GUESTS)]
    model = guest if chance.random() < _GUESTS_SHARE else STEADY
    (kind,) = chance.choices(list(_KINDS), [share for share, _ in _KINDS.values()])
    try:
        status, problem = await _KINDS[kind][1](_Caller(session, chance, model))
    except (aiohttp.ClientError, TimeoutError) as error:
        return Outcome(kind, "no reply", repr(error))
    return Outcome(kind, str(status), problem)


@dataclass(frozen=True)
class Vitals:
    requests: int
    seconds: float
    resident_bytes: int
    engines_bytes: int
    descriptors: int
    processes: int

    @classmethod
    def of(cls, server: psutil.Process, requests: int, seconds: float) -> "Vitals":
        children, engines_bytes = server.children(recursive=True), 0
        for child in children:
            with contextlib.suppress(psutil.Error):
                engines_bytes += child.memory_info().rss
        resident = server.memory_info().rss
        return cls(requests, seconds, resident, engines_bytes, server.num_fds(), len(children))


def growth(samples: Sequence[Vitals]) -> float:
    """Compares the last quarter with the second. The first fills caches and imports modules."""
    sizes, quarter = [sample.resident_bytes for sample in samples], len(samples) // 4
    return statistics.median(sizes[-quarter:]) - statistics.median(sizes[quarter : 2 * quarter])


def leaks(before: Vitals, samples: Sequence[Vitals], after: Vitals) -> Iterator[str]:
    """`before` and `after` are taken with no client connected and no model loaded."""
    if (grown := growth(samples)) > MOST_GROWTH_BYTES:
        yield f"Memory grew by {grown / MIB:.1f} MiB."
    if after.descriptors > before.descriptors:
        yield f"{after.descriptors - before.descriptors} descriptors stayed open."
    if after.processes > before.processes:
        yield f"{after.processes - before.processes} processes stayed."


@click.command()
@click.option("--requests", default=10_000, type=click.IntRange(_SAMPLES), show_default=True)
@click.option("--clients", default=64, type=click.IntRange(1), show_default=True)
def main(requests: int, clients: int) -> None:
    """Send mixed requests to a server of its own. Exits with 1 on a wrong answer or a leak."""
    with tempfile.TemporaryDirectory(prefix="stoker-soak-") as folder:
        with serving(Path(folder)) as server:
            failures = asyncio.run(_soak(server, requests, clients))
        log = server.log.read_text()
    click.echo(f"Models were loaded {log.count(' Loaded ')} times.")
    failures += [f"The server logged: {line}" for line in re.findall(r" ERROR (.*)", log)]
    for failure, count in Counter(failures).most_common(_SAMPLES):
        click.echo(f"FAILED {count} times: {failure}")
    click.echo("Failed." if failures else "Passed.")
    raise SystemExit(bool(failures))


async def _soak(server: Server, requests: int, clients: int) -> list[str]:
    outcomes: list[Outcome] = []
    samples: list[Vitals] = []
    numbers, began = iter(range(requests)), time.monotonic()

    def measure() -> Vitals:
        now = Vitals.of(server.process, len(outcomes), time.monotonic() - began)
        click.echo(
            f"{now.requests:8} {now.seconds:8.0f} {now.resident_bytes / MIB:11.1f} "
            f"{now.engines_bytes / MIB:12.0f} {now.descriptors:12} {now.processes:10}"
        )
        return now

    async def client() -> None:
        async with aiohttp.ClientSession(server.url, timeout=_TIMEOUT) as session:
            for number in numbers:
                outcomes.append(await send(session, number))
                if len(outcomes) % (requests // _SAMPLES) == 0:
                    samples.append(measure())

    click.echo(_HEADINGS)
    await _unload(server)
    before = measure()
    await asyncio.gather(*(client() for _ in range(clients)))
    await _unload(server)
    failures = list(leaks(before, samples, measure()))
    for (kind, status), count in sorted(Counter((o.kind, o.status) for o in outcomes).items()):
        click.echo(f"{kind:12} {status:8} {count:6}")
    click.echo(f"From the second quarter to the last, memory: {growth(samples) / MIB:+.1f} MiB.")
    return failures + [f"{o.kind}, {o.status}: {o.problem}" for o in outcomes if o.problem]


async def _unload(server: Server) -> None:
    """A lease that has leaked keeps its model, whose processes are then counted."""
    async with aiohttp.ClientSession(server.url, timeout=_TIMEOUT) as session:
        for model in MODELS:
            with contextlib.suppress(TimeoutError, aiohttp.ClientError):
                (await session.post("/stoker/stop", json={"model": model})).close()
    await asyncio.sleep(_SETTLING_SECONDS)


if __name__ == "__main__":
    main()
