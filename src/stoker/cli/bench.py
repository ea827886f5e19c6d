"""`stoker bench` and `stoker tune`: the commands that measure speed, and their reports."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stoker.cli.arguments import complete_model, read_settings
from stoker.cli.engine import choose_engine
from stoker.cli.serve import configure
from stoker.cli.terminal import (
    json_option,
    progress_display,
    show,
    show_json,
    show_notes,
    show_status,
    show_table,
)

if TYPE_CHECKING:
    from stoker.bench.report import Api, BenchReport
    from stoker.bench.tune.search import TrafficMix
    from stoker.bench.tune.tuner import TuneReport

_LONGEST = 1_000_000


def _size_option(name: str, default: int, least: int, most: int, text: str) -> Callable[[Any], Any]:
    kind = click.IntRange(least, most)
    return click.option(name, type=kind, default=default, show_default=True, help=text)


@click.command(short_help="Measure speed, side by side with other servers.")
@click.argument("reference", metavar="MODEL", required=False, shell_complete=complete_model)
@click.argument("flags", nargs=-1, metavar="[-- FLAGS...]")
@click.option("--against", multiple=True, metavar="PEER", help="A server to compare with; repeat.")
@click.option(
    "--api",
    type=click.Choice(("openai", "ollama"), case_sensitive=False),
    default="openai",
    show_default=True,
    help="The chat route of stoker and of each URL: /v1/chat/completions or /api/chat.",
)
@click.option(
    "--workload", "workloads", multiple=True, metavar="NAME,...", help="Workloads, or their groups."
)
@click.option(
    "--rounds",
    type=click.IntRange(2, 1000),
    metavar="N",
    help="Repetitions: by default 5, and fewer for warm, agent and memory.",
)
@_size_option(
    "--reply-tokens", 64, 8, 32768, "Length of a prose reply; the other replies grow with it."
)
@_size_option(
    "--prompt-words", 384, 8, _LONGEST, "Length of the prefill prompt, at about a token a word."
)
@_size_option(
    "--conversation-tokens", 3000, 300, _LONGEST, "Chat length in depth, restart, unload, swap."
)
@_size_option("--turn-tokens", 1500, 300, _LONGEST, "Length of each conversation in turns.")
@_size_option(
    "--system-tokens", 2000, 300, _LONGEST, "Length of the system prompt in shared-prompt."
)
@_size_option("--agent-tokens", 6000, 300, _LONGEST, "Length of the first prompt in agent.")
@click.option("--second-model", metavar="MODEL", help="For swap and turns; by default a copy.")
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Also write the report there as JSON, Markdown and an SVG chart.",
)
@click.option(
    "--from",
    "saved",
    type=click.Path(path_type=Path),
    multiple=True,
    metavar="FILE",
    help="Measure nothing, and show a saved JSON report; repeat to join several.",
)
@json_option
def bench(
    reference: str | None, saved: tuple[Path, ...], output: Path | None, as_json: bool, **asked: Any
) -> None:
    """Measure stoker's speed on MODEL, side by side with other servers.

    \b
    A PEER is one of:
      llama-server[:ENGINE]   stoker's engine, or another, started bare on the same file
      stoker:ENGINE           stoker on another engine
      URL[,model=NAME][,key-env=VARIABLE][,label=TEXT]
                              a running server

    \b
    The workloads, by group:
      default       prose, edit, prefill, 4-clients, first-token, cold-start
      depth         deep-prefill, follow-up, deep-decode
      warm          restart, unload, swap, turns, shared-prompt
      agent         agent-total, agent-restart
      llama-bench   pp512, tg128
      all           these, rename and memory

    FLAGS are llama-server's, and go to every server that the benchmark starts.
    """
    if (reference is None) == (not saved):
        raise click.UsageError("Give either a MODEL to measure, or --from FILE.")
    if saved and (asked["against"] or asked["workloads"]):
        raise click.UsageError("--from measures nothing. Leave out --against and --workload.")

    from stoker.bench.render import load_reports, prepare_folder, save_json, save_pages

    if output:
        prepare_folder(output)
    report = load_reports(saved) if reference is None else _measure(reference, **asked)
    try:
        if output:
            written = [] if saved else [save_json(report, output)]
            show_status(f"Wrote {', '.join(map(str, written + save_pages(report, output)))}")
    finally:
        (show_json if as_json else _show_benchmark)(report)
        show_notes(*report.notes)


def _seconds(context: click.Context, parameter: click.Parameter, text: str) -> float:
    from stoker.settings import parse_duration

    try:
        seconds = parse_duration(text.strip())
    except ValueError:
        seconds = 0
    if not 0 < seconds < math.inf:
        raise click.BadParameter(f"{text!r} is no duration. Give one such as 90s or 10m.")
    return seconds


@click.command(short_help="Find the fastest settings for a model on this machine.")
@click.argument("reference", metavar="MODEL", shell_complete=complete_model)
@click.argument("flags", nargs=-1, metavar="[-- FLAGS...]")
@click.option(
    "--budget",
    default="10m",
    show_default=True,
    metavar="DURATION",
    callback=_seconds,
    help="The longest that it may take, such as 90s or 1h.",
)
@click.option(
    "--overrule", is_flag=True, help="Replace values of `stoker config` that prove to be slower."
)
@click.option("--reset", is_flag=True, help="Forget what tuning found for the model, and stop.")
@json_option
def tune(
    reference: str,
    flags: tuple[str, ...],
    budget: float,
    overrule: bool,
    reset: bool,
    as_json: bool,
) -> None:
    """Measure threads, batches, flash attention, repacking, speculation, GPU placement and the
    installed engines on MODEL, and keep what is clearly faster for every later launch.

    FLAGS are llama-server's. Those for a setting that is tuned, such as --threads 1, give the
    starting point; the others, such as --ctx-size, hold in every trial.
    """
    began = time.monotonic()
    from stoker.bench.tune import tuner
    from stoker.bench.tune.setups import TuneTarget
    from stoker.server.config import find_model

    if flags and not flags[0].startswith("-"):
        raise click.UsageError(f"{flags[0]!r} is not a flag. Tune one model at a time.")
    if reset:
        _reset_tuning(reference, as_json)
        return
    config = configure([*flags, "-m", reference], is_serving=False)
    assert config.model is not None
    show_notes(*config.notes)
    model = find_model(config.model, config.settings)
    target = TuneTarget.of(model, config.models, config.settings)
    with progress_display() as on_progress:
        report = tuner.tune(
            target, config.engine, tuner.TimeBudget(began, budget), on_progress, overrules=overrule
        )
    (show_json if as_json else _show_tuning)(report)
    show_notes(*report.notes)


def _measure(
    reference: str,
    flags: tuple[str, ...],
    against: tuple[str, ...],
    api: Api,
    workloads: tuple[str, ...],
    rounds: int | None,
    second_model: str | None,
    **sizes: int,
) -> BenchReport:
    from stoker.bench.benchmark import Benchmark, run_benchmark
    from stoker.bench.report import Sizes
    from stoker.bench.servers import choose_peers, scratch_folder
    from stoker.bench.workloads import choose_workloads
    from stoker.fetch.pull import obtain

    if flags and not flags[0].startswith("-"):
        raise click.UsageError(f"{flags[0]!r} is not a flag. Name a peer with --against.")
    chosen = choose_workloads(workloads, rounds)
    settings = read_settings()
    engine = choose_engine(settings, offer=False)
    with progress_display() as on_progress:
        model = obtain(reference, settings, on_progress)
        second = obtain(second_model, settings, on_progress) if second_model else None
        with scratch_folder(settings) as scratch:
            peers = choose_peers(settings, engine, model, against, flags, api, scratch)
            return run_benchmark(
                Benchmark(
                    model, second, peers, chosen, Sizes(**sizes), settings, scratch, on_progress
                )
            )


def _show_benchmark(report: BenchReport) -> None:
    from stoker.bench import render

    show(f"{render.subject(report)}\n{render.machine(report)}")
    if results := render.compared(report):
        show("")
        show_table(
            ("WORKLOAD", "SERVER", "MEDIAN", "STOKER AGAINST IT", "95% INTERVAL"),
            [
                (r.workload, s.server, render.amount(s.median, r.unit), *render.verdict(s))
                for r in results
                for s in r.series
            ],
        )
    for lines in (render.llama_bench_table(report), list(render.remarks(report))):
        if lines:
            show("\n" + "\n".join(lines))


def _reset_tuning(reference: str, as_json: bool) -> None:
    from stoker.fetch.pull import find_local
    from stoker.launch.tuning import Profiles

    settings = read_settings()
    model = find_local(reference, settings)
    removed = Profiles(model, settings).clear()
    if as_json:
        show_json({"model": model.name, "removed": removed})
    else:
        show(f"{model.name} is no longer tuned." if removed else f"{model.name} was not tuned.")


def _show_tuning(report: TuneReport) -> None:
    show(f"{report.model}, engine {report.engine}, {report.seconds:.0f} s")
    show(
        _describe_mix(report.mix)
        if "decode" in report.after
        else "It writes no text: prefill counts."
    )
    if report.confirmation:
        show(f"Confirmation in fresh rounds: {report.confirmation.summary}")
    if not report.changes:
        show("Nothing changed: no candidate was shown to be faster.")
        return
    show("")
    show_table(
        ("TOKENS/S", "BEFORE", "AFTER"),
        [
            (phase, f"{report.before[phase]:.1f}" if report.before else "stopped", f"{rate:.1f}")
            for phase, rate in sorted(report.after.items())
        ],
    )
    show(f"\nKept: {'; '.join(report.changes)}")
    times = f"{'' if report.before else 'over '}{report.gain:.2f}x"
    show(f"A typical request is {times} as fast, from the model's next load.")


def _describe_mix(mix: TrafficMix) -> str:
    source = f"your last {mix.replies} requests" if mix.replies else "the default mix"
    return (
        f"Weighed by {source}: {mix.read_tokens:.0f} tokens read, {mix.written_tokens:.0f} "
        f"written, {mix.repeated_share:.0%} repeated, {mix.concurrent_share:.0%} concurrent"
    )
