from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stoker.cli.completion import complete_model
from stoker.cli.terminal import json_option, show_json, show_note, show_status

if TYPE_CHECKING:
    from stoker.bench.report import Report
    from stoker.bench.timing import Api

_LONGEST = 1_000_000


def _size(name: str, default: int, least: int, most: int, text: str) -> Callable[[Any], Any]:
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
    help="Repetitions: by default 5, and fewer for warm and memory.",
)
@_size("--reply-tokens", 64, 8, 32768, "Length of a prose reply; the other replies grow with it.")
@_size("--prompt-words", 384, 8, _LONGEST, "Length of the prefill prompt, at about a token a word.")
@_size("--conversation-tokens", 3000, 300, _LONGEST, "Chat length in depth, restart, unload, swap.")
@_size("--turn-tokens", 1500, 300, _LONGEST, "Length of each conversation in turns.")
@_size("--system-tokens", 2000, 300, _LONGEST, "Length of the system prompt in shared-prompt.")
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
      llama-bench   pp512, tg128
      all           these, rename and memory

    FLAGS are llama-server's, and go to every server that the benchmark starts.
    """
    if (reference is None) == (not saved):
        raise click.UsageError("Give either a MODEL to measure, or --from FILE.")
    if saved and (asked["against"] or asked["workloads"]):
        raise click.UsageError("--from measures nothing. Leave out --against and --workload.")

    from stoker.bench.render import load_reports, prepare_folder, save_json, save_pages
    from stoker.cli.bench_views import show_report

    if output:
        prepare_folder(output)
    report = load_reports(saved) if reference is None else _measure(reference, **asked)
    try:
        if output:
            written = [] if saved else [save_json(report, output)]
            show_status(f"Wrote {', '.join(map(str, written + save_pages(report, output)))}")
    finally:
        (show_json if as_json else show_report)(report)
        for note in report.notes:
            show_note(note)


def _measure(
    reference: str,
    flags: tuple[str, ...],
    against: tuple[str, ...],
    api: "Api",
    workloads: tuple[str, ...],
    rounds: int | None,
    second_model: str | None,
    **sizes: int,
) -> "Report":
    from stoker.bench.benchmark import Benchmark
    from stoker.bench.report import choose_peers, run_benchmark
    from stoker.bench.workloads import Sizes, choose_workloads
    from stoker.cli.engine import choose_engine
    from stoker.cli.progress import progress_display
    from stoker.fetch.pull import obtain
    from stoker.settings import load_settings

    if flags and not flags[0].startswith("-"):
        raise click.UsageError(f"{flags[0]!r} is not a flag. Name a peer with --against.")
    chosen = choose_workloads(workloads)
    settings = load_settings()
    engine = choose_engine(settings, offer=False)
    with progress_display() as on_progress:
        model = obtain(reference, settings, on_progress)
        benchmark = Benchmark(
            model=model,
            second_model=obtain(second_model, settings, on_progress) if second_model else None,
            peers=choose_peers(settings, engine, model, against, flags, api),
            flags=flags,
            workloads=chosen,
            rounds=rounds,
            sizes=Sizes(**sizes),
            load_timeout=settings.load_timeout,
        )
        return run_benchmark(benchmark, settings, on_progress)
