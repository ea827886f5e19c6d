"""A report's figures in words, the same in the terminal, the Markdown and the chart."""

import statistics
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from stoker.bench.report import Report
from stoker.bench.results import Result, Series
from stoker.bench.statistics import Estimate
from stoker.bench.workloads import DEEP_DECODE, DEEP_PREFILL, LLAMA_BENCH, Unit
from stoker.facts.units import MIB, format_bytes

_NEARLY_ALL = 0.99
_MANY_TIMES = 10


class Verdict(NamedTuple):
    """How stoker compares with a server."""

    value: str
    interval: str


def amount(value: float, unit: Unit) -> str:
    if unit == "bytes":
        return f"{value / MIB:,.0f} MiB"
    return f"{value:.2f} s" if unit == "s" else f"{value:.1f} {unit}"


def verdict(series: Series) -> Verdict:
    if series.sooner:
        style = ".2f" if series.sooner.value < _MANY_TIMES else ".1f"
        return _written(series.sooner, style, " times sooner")
    if series.ratio:
        return _written(series.ratio, ".2f", "x")
    if series.difference:
        return _written(series.difference, "+.1f", " ms")
    return Verdict("", "")


def _written(estimate: Estimate, style: str, unit: str) -> Verdict:
    return Verdict(
        f"{estimate.value:{style}}{unit}", f"{estimate.low:{style}} to {estimate.high:{style}}"
    )


def detail(result: Result) -> str:
    """What a row's title leaves out."""
    ours = result.series[0]
    samples = f"{len(ours.samples)} samples"
    tokens = statistics.fmean(request.prompt_tokens for request in ours.requests)
    if result.workload in (DEEP_PREFILL.name, DEEP_DECODE.name):
        return f"{tokens:,.0f} tokens, {samples}"
    return f"first token at {tokens:,.0f} tokens, {samples}" if result.unit == "s" else samples


def subject(report: Report) -> str:
    engine = report.servers[0].engine
    model = f"{report.model.name} ({report.model.quantization})"
    if not engine:
        return model
    # An engine that was given by its path has that for a name.
    return f"{model}, engine {PurePath(engine.name).name}, {engine.kernels.name} kernels"


def machine(report: Report) -> str:
    hardware = report.hardware
    devices = [f"{hardware.cpu.name}, {hardware.cpu.cores} cores", *(g.name for g in hardware.gpus)]
    return "; ".join(devices)


def compared(report: Report) -> list[Result]:
    """llama-bench's tests have a table of their own."""
    tests = [test.name for test in LLAMA_BENCH]
    return [result for result in report.results if result.workload not in tests]


def remarks(report: Report) -> Iterator[str]:
    """The figures that are no comparison."""
    yield from _page_cache(report)
    for bandwidth in filter(None, (report.bandwidth, report.bandwidth_at_depth)):
        where = f" at {bandwidth.depth:,} tokens" if bandwidth.depth else ""
        yield (
            f"Decoding{where} reaches {bandwidth.share:.0%} of the measured memory bandwidth: "
            f"{bandwidth.tokens_per_second:.1f} tokens/s of {bandwidth.bytes_per_token / 1e9:.2f} "
            f"GB each, where {bandwidth.cores} cores read "
            f"{bandwidth.read_bytes_per_second / 1e9:.1f} GB/s."
        )
    if footprint := report.footprint:
        yield (
            f"stoker without its engine: {format_bytes(footprint.resident_bytes)} resident, "
            f"{footprint.idle_cpu_percent:.1f}% CPU when idle. "
            f"stoker --help: {footprint.help_ms:.0f} ms."
        )


def _page_cache(report: Report) -> Iterator[str]:
    every = [series for result in report.results for series in result.series]
    if seen := [sample.page_cache for s in every for sample in s.samples if sample.page_cache]:
        yield (
            "In the page cache before each timed return to a conversation: "
            f"the weights {_least([cache.weights for cache in seen])}, "
            f"the snapshots {_least([cache.snapshots for cache in seen])}."
        )


def _least(shares: list[float | None]) -> str:
    least = min((share for share in shares if share is not None), default=None)
    if least is None:
        return "not known"
    return "wholly" if least >= _NEARLY_ALL else f"as little as {least:.0%}"


def one_line(text: str) -> str:
    """Without line breaks, or the control characters that XML forbids."""
    return " ".join("".join(each if each.isprintable() else " " for each in text).split())
