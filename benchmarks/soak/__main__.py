"""Runs the soak test: `python -m benchmarks.soak`."""

import asyncio
import contextlib
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import click

from benchmarks.serving import Server
from benchmarks.soak.server import MODELS, serving
from benchmarks.soak.traffic import Outcome, send
from benchmarks.soak.vitals import Vitals, growth, leaks
from stoker.units import MIB

_SAMPLES = 20
_TIMEOUT = aiohttp.ClientTimeout(total=120)
_SETTLING_SECONDS = 1
_HEADINGS = "requests  seconds  stoker MiB  engines MiB  descriptors  processes"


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
