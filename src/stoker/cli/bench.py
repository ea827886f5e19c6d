from typing import TYPE_CHECKING

import click

from stoker.cli.terminal import json_option, show, show_json, show_note, show_table

if TYPE_CHECKING:
    from stoker.bench.report import Report
    from stoker.bench.results import Series
    from stoker.bench.timing import Api
    from stoker.facts.engine import Engine


@click.command(short_help="Measure speed, side by side with other servers.")
@click.argument("reference", metavar="MODEL")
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
    "--workload",
    "workloads",
    multiple=True,
    metavar="NAME,...",
    help="Only these: prose, edit, prefill, 4-clients, first-token, cold-start.",
)
@click.option(
    "--rounds", type=click.IntRange(2, 1000), default=5, show_default=True, help="Repetitions."
)
@click.option(
    "--reply-tokens",
    type=click.IntRange(8, 32768),
    default=64,
    show_default=True,
    help="Length of a prose reply; the other replies grow with it.",
)
@click.option(
    "--prompt-words",
    type=click.IntRange(8, 1_000_000),
    default=384,
    show_default=True,
    help="Length of the prefill prompt, at about a token a word.",
)
@json_option
def bench(
    reference: str,
    flags: tuple[str, ...],
    against: tuple[str, ...],
    api: "Api",
    workloads: tuple[str, ...],
    rounds: int,
    reply_tokens: int,
    prompt_words: int,
    as_json: bool,
) -> None:
    """Measure stoker's speed on MODEL, side by side with other servers.

    \b
    A PEER is one of:
      llama-server[:ENGINE]   stoker's engine, or another, started bare on the same file
      stoker:ENGINE           stoker on another engine
      URL[,model=NAME][,key-env=VARIABLE][,label=TEXT]
                              a running server

    FLAGS are llama-server's, and go to every server that the benchmark starts.
    """
    from stoker.bench.report import choose_peers, run_benchmark
    from stoker.bench.runner import Benchmark
    from stoker.bench.workloads import Sizes, choose_workloads
    from stoker.cli.engine import choose_engine
    from stoker.cli.progress import progress_display
    from stoker.pull import obtain
    from stoker.settings import load_settings

    if flags and not flags[0].startswith("-"):
        raise click.UsageError(f"{flags[0]!r} is not a flag. Name a peer with --against.")
    chosen = choose_workloads(workloads)
    settings = load_settings()
    engine = choose_engine(settings, offer=False)
    with progress_display() as on_progress:
        model = obtain(reference, settings, on_progress)
        peers = choose_peers(settings, engine, model, against, flags, api)
        sizes = Sizes(reply_tokens, prompt_words)
        benchmark = Benchmark(peers, chosen, rounds, sizes, settings.load_timeout)
        report = run_benchmark(benchmark, model, on_progress)
    if as_json:
        show_json(report)
    else:
        _show_report(report, engine)
    for note in report.notes:
        show_note(note)


def _show_report(report: "Report", engine: "Engine") -> None:
    from stoker.facts.units import format_bytes

    hardware, footprint = report.hardware, report.footprint
    devices = [f"{hardware.cpu.name}, {hardware.cpu.cores} cores", *(g.name for g in hardware.gpus)]
    show(f"{report.model['name']} ({report.model['quantization']}), engine {engine.name}")
    show(f"{'; '.join(devices)}; {report.rounds} rounds\n")
    show_table(
        ("WORKLOAD", "SERVER", "MEDIAN", "STOKER AGAINST IT", "95% INTERVAL"),
        [
            (result.workload, series.server, f"{series.median:.1f} {result.unit}", *_versus(series))
            for result in report.results
            for series in result.series
        ],
    )
    show(
        f"\nstoker without its engine: {format_bytes(footprint.resident_bytes)} resident, "
        f"{footprint.idle_cpu_percent:.1f}% CPU when idle. "
        f"stoker --help: {footprint.help_ms:.0f} ms."
    )


def _versus(series: "Series") -> tuple[str, str]:
    if ratio := series.ratio:
        return f"{ratio.value:.2f}x", f"{ratio.low:.2f} to {ratio.high:.2f}"
    if added := series.difference:
        return f"{added.value:+.1f} ms", f"{added.low:+.1f} to {added.high:+.1f}"
    return "", ""
