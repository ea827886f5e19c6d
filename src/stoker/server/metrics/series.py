"""stoker's own series, in Prometheus's text format."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from stoker import __version__
from stoker.telemetry.recorder import Distribution, Tally

_COUNTERS: dict[str, tuple[str, Callable[[Tally], float]]] = {
    "prompt_tokens": ("Tokens of prompts, cached or not.", lambda t: t.work.prompt_tokens),
    "cached_tokens": ("Prompt tokens taken from a cache.", lambda t: t.work.cached_tokens),
    "generated_tokens": ("Tokens of replies.", lambda t: t.work.written_tokens),
    "prefill_seconds": ("Time that requests spent on prompts.", lambda t: t.work.read_seconds),
    "decode_seconds": ("Time that requests spent on replies.", lambda t: t.work.written_seconds),
    "draft_tokens": ("Tokens that speculation proposed.", lambda t: t.work.drafted_tokens),
    "accepted_draft_tokens": ("Proposed tokens that were right.", lambda t: t.work.accepted_tokens),
    "cache_hits": ("Prompts of which half or more was cached.", lambda t: t.cache_hits),
    "cache_misses": ("Prompts of which less than half was cached.", lambda t: t.cache_misses),
    "cache_restores": ("Conversations read back from disk.", lambda t: t.restores),
    "restored_tokens": ("Tokens read back from disk.", lambda t: t.restored_tokens),
    "truncated_prompts": ("Requests that were cut to fit the context.", lambda t: t.cut_prompts),
    "truncated_tokens": ("Tokens that were cut off.", lambda t: t.cut_tokens),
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


@dataclass(frozen=True)
class _Families:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def render(tallies: Sequence[Tally], loaded: Collection[str]) -> str:
    build = GaugeMetricFamily("stoker_build_info", "stoker's version.", labels=["version"])
    build.add_metric([__version__], 1)
    models = [tally for tally in tallies if tally.name]
    families = [build, _requests(tallies), _findings(models), *_by_model(models, loaded)]
    return generate_latest(_Families(families)).decode()


def _requests(tallies: Sequence[Tally]) -> Metric:
    labels = ["model", "route", "status"]
    family = CounterMetricFamily("stoker_requests", "Requests that have ended.", labels=labels)
    for tally in tallies:
        for (route, status), count in tally.requests.items():
            family.add_metric([tally.name, route, str(status)], count)
    return family


def _findings(tallies: Sequence[Tally]) -> Metric:
    about = "Causes of slowness or failure that were found."
    family = CounterMetricFamily("stoker_findings", about, labels=["model", "code"])
    for tally in tallies:
        for code, count in tally.findings.items():
            family.add_metric([tally.name, code], count)
    return family


def _by_model(tallies: Sequence[Tally], loaded: Collection[str]) -> Iterator[Metric]:
    gauges = _GAUGES | {"model_loaded": ("1 while it is loaded.", lambda t: t.name in loaded)}
    for kind, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, gauges)):
        for name, (about, value) in table.items():
            family = kind(f"stoker_{name}", about, labels=["model"])
            for tally in tallies:
                family.add_metric([tally.name], value(tally))
            yield family
    for name, (about, distribution) in _HISTOGRAMS.items():
        histogram = HistogramMetricFamily(f"stoker_{name}", about, labels=["model"])
        for tally in tallies:
            values = distribution(tally)
            bounds = [*map(floatToGoString, values.bounds), "+Inf"]
            buckets = list(zip(bounds, itertools.accumulate(values.counts), strict=True))
            histogram.add_metric([tally.name], buckets, values.sum)
        yield histogram
