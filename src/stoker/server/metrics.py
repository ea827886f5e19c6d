"""`GET /metrics`: stoker's own series and each engine's, in Prometheus's text format.

A scrape takes no lease, so it neither loads a model nor keeps one loaded.
"""

import asyncio
import contextlib
import itertools
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from weakref import WeakKeyDictionary

from aiohttp import web

from stoker import __version__
from stoker.errors import StokerError
from stoker.scheduler.instance import Instance
from stoker.server.services import SERVICES, find_model
from stoker.telemetry.requests import Distribution, Tally

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_STARTED_AT = int(time.time())
_PATIENCE_SECONDS = 0.5
_COMMENT = re.compile(r"^# (HELP|TYPE) (\S+) .*")
_SAMPLE = re.compile(r"^([a-zA-Z_:][\w:]*)(?:\{(.*)\})? (\S+)$", re.ASCII)
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_COUNTERS: dict[str, tuple[str, Callable[[Tally], float]]] = {
    "prompt_tokens": ("Tokens of prompts, cached or not.", lambda t: t.work.prompt_tokens),
    "cached_tokens": ("Prompt tokens taken from a cache.", lambda t: t.work.cached_tokens),
    "generated_tokens": ("Tokens of replies.", lambda t: t.work.generated_tokens),
    "prefill_seconds": ("Time that requests spent on prompts.", lambda t: t.work.prefill_seconds),
    "decode_seconds": ("Time that requests spent on replies.", lambda t: t.work.decode_seconds),
    "draft_tokens": ("Tokens that speculation proposed.", lambda t: t.work.drafted_tokens),
    "accepted_draft_tokens": ("Proposed tokens that were right.", lambda t: t.work.accepted_tokens),
    "cache_hits": ("Prompts of which half or more was cached.", lambda t: t.cache_hits),
    "cache_misses": ("Prompts of which less than half was cached.", lambda t: t.cache_misses),
    "cache_restores": ("Conversations read back from disk.", lambda t: t.restores),
    "restored_tokens": ("Tokens read back from disk.", lambda t: t.restored_tokens),
    "truncated_prompts": (
        "Requests that were cut to fit the context.",
        lambda t: t.truncated_prompts,
    ),
    "truncated_tokens": ("Tokens that were cut off.", lambda t: t.truncated_tokens),
    "loads": ("Loads that succeeded.", lambda t: sum(t.load_seconds.counts)),
    "load_failures": ("Loads that failed.", lambda t: t.failed_loads),
    "unloads": ("Unloads for any reason.", lambda t: t.unloads),
    "evictions": ("Unloads to make room for another model.", lambda t: t.evictions),
    "crashes": ("Engines that died after loading.", lambda t: t.crashes),
}
_GAUGES: dict[str, tuple[str, Callable[[Tally], float]]] = {
    "requests_running": ("Requests that hold a slot.", lambda t: t.history.running),
    "requests_queued": ("Requests that wait for a load or for room.", lambda t: t.history.waiting),
}
_HISTOGRAMS: dict[str, tuple[str, Callable[[Tally], Distribution]]] = {
    "request_duration_seconds": (
        "From a request's arrival to its end.",
        lambda t: t.request_seconds,
    ),
    "queue_duration_seconds": (
        "A request's wait for a load or for room.",
        lambda t: t.queue_seconds,
    ),
    "time_to_first_token_seconds": ("From a request's arrival.", lambda t: t.first_token_seconds),
    "decode_tokens_per_second": ("The speed of each request's reply.", lambda t: t.decode_rates),
    "load_duration_seconds": ("The time of each load that succeeded.", lambda t: t.load_seconds),
}


class EngineMetrics:
    """Fetches engines' metrics. One may answer only between batches, which can take minutes."""

    def __init__(self) -> None:
        self._latest = WeakKeyDictionary[Instance, str]()
        self._asking: dict[Instance, asyncio.Task[None]] = {}
        """An engine is asked once at a time, or scrapes would use up its HTTP threads."""

    async def fetch(self, instances: Mapping[str, Instance]) -> dict[str, str]:
        """Returns the reports by name. An engine that is late is given its last one, if any."""
        for instance in set(instances.values()) - self._asking.keys():
            self._asking[instance] = asyncio.create_task(self._ask(instance))
        if instances:
            asking = [self._asking[instance] for instance in instances.values()]
            await asyncio.wait(asking, timeout=_PATIENCE_SECONDS)
        return {name: self._latest.get(instance, "") for name, instance in instances.items()}

    async def _ask(self, instance: Instance) -> None:
        try:
            with contextlib.suppress(StokerError):
                async with instance.open("/metrics") as reply:
                    self._latest[instance] = await reply.text(errors="replace")
        finally:
            del self._asking[instance]


ENGINE_METRICS = web.AppKey("engine_metrics", EngineMetrics)


async def scrape(request: web.Request) -> web.Response:
    """In a scrape of one model, the engine's series have no label, as in llama-server."""
    services = request.app[SERVICES]
    recorder, instances = services.runtime.recorder, services.runtime.instances()
    pinned = services.catalog.pinned
    chosen = find_model(request) if "model" in request.query and not pinned else None
    if chosen:
        instances = {name: each for name, each in instances.items() if name == chosen.listed_name}
    reports = await request.app[ENGINE_METRICS].fetch(instances)
    tallies = [recorder.of(chosen)] if chosen else [recorder.unnamed, *recorder.tallies]
    own = render(tallies, instances)
    engines = "".join(reports.values()) if pinned or chosen else labelled(reports)
    headers = {"Content-Type": _CONTENT_TYPE, "Process-Start-Time-Unix": str(_STARTED_AT)}
    return web.Response(body=(own + engines).encode(), headers=headers)


def render(tallies: Sequence[Tally], loaded: Collection[str]) -> str:
    """Returns stoker's own series."""
    # Imported here, since it would delay every start.
    from prometheus_client import core, generate_latest
    from prometheus_client.utils import floatToGoString

    build = core.GaugeMetricFamily("stoker_build_info", "stoker's version.", labels=["version"])
    build.add_metric([__version__], 1)
    requests = core.CounterMetricFamily(
        "stoker_requests", "Requests that have ended.", labels=["model", "route", "status"]
    )
    for tally in tallies:
        for (route, status), count in tally.requests.items():
            requests.add_metric([tally.name, route, str(status)], count)

    models = [tally for tally in tallies if tally.name]
    about = "Causes of slowness or failure that were found."
    findings = core.CounterMetricFamily("stoker_findings", about, labels=["model", "code"])
    for tally in models:
        for code, count in tally.findings.items():
            findings.add_metric([tally.name, code], count)

    families: list[core.Metric] = [build, requests, findings]
    gauges = _GAUGES | {"model_loaded": ("1 while it is loaded.", lambda t: t.name in loaded)}
    for kind, table in ((core.CounterMetricFamily, _COUNTERS), (core.GaugeMetricFamily, gauges)):
        for name, (about, value) in table.items():
            families.append(family := kind(f"stoker_{name}", about, labels=["model"]))
            for tally in models:
                family.add_metric([tally.name], value(tally))
    for name, (about, distribution) in _HISTOGRAMS.items():
        histogram = core.HistogramMetricFamily(f"stoker_{name}", about, labels=["model"])
        families.append(histogram)
        for tally in models:
            values = distribution(tally)
            bounds = [*map(floatToGoString, values.bounds), "+Inf"]
            buckets = list(zip(bounds, itertools.accumulate(values.counts), strict=True))
            histogram.add_metric([tally.name], buckets, values.sum)
    return generate_latest(SimpleNamespace(collect=lambda: families)).decode()


def labelled(reports: Mapping[str, str], label: str = "model") -> str:
    """Merges reports, each labelled with its key. prometheus_client would rename counters."""
    families: dict[str, dict[str, str]] = {}
    for source, report in reports.items():
        family = ""
        for line in report.split("\n"):
            if comment := _COMMENT.match(line):
                family = comment[2]
                families.setdefault(family, {})[comment[1]] = line
            elif sample := _SAMPLE.match(line):
                name, others, value = sample.groups("")
                series = f'{name}{{{label}="{source.translate(_ESCAPES)}"{others and ","}{others}}}'
                families.setdefault(family, {})[series] = f"{series} {value}"
    return "".join(f"{line}\n" for lines in families.values() for line in lines.values())
