import math
import time
from typing import TYPE_CHECKING

import click

from stoker.cli.completion import complete_model
from stoker.cli.terminal import json_option, show, show_json, show_note, show_table

if TYPE_CHECKING:
    from stoker.bench.tune.mix import Mix
    from stoker.bench.tune.report import Report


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
    from stoker.bench.tune.setups import Asked
    from stoker.cli.progress import progress_display
    from stoker.cli.serve import configure
    from stoker.server.config import find_model

    if flags and not flags[0].startswith("-"):
        raise click.UsageError(f"{flags[0]!r} is not a flag. Tune one model at a time.")
    if reset:
        _reset(reference, as_json)
        return
    config = configure([*flags, "-m", reference], is_serving=False)
    assert config.model is not None
    for note in config.notes:
        show_note(note)
    model = find_model(config.model, config.settings)
    asked = Asked.of(model, config.models, config.settings)
    with progress_display() as on_progress:
        report = tuner.tune(
            asked, config.engine, tuner.Budget(began, budget), on_progress, overrules=overrule
        )
    if as_json:
        show_json(report)
    else:
        _show_report(report)
    for note in report.notes:
        show_note(note)


def _reset(reference: str, as_json: bool) -> None:
    from stoker.fetch.pull import find_local
    from stoker.launch.profiles import Profiles
    from stoker.settings import load_settings

    settings = load_settings()
    model = find_local(reference, settings)
    removed = Profiles(model, settings).clear()
    if as_json:
        show_json({"model": model.name, "removed": removed})
    else:
        show(f"{model.name} is no longer tuned." if removed else f"{model.name} was not tuned.")


def _show_report(report: "Report") -> None:
    show(f"{report.model}, engine {report.engine}, {report.seconds:.0f} s")
    show(
        _describe(report.mix) if "decode" in report.after else "It writes no text: prefill counts."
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


def _describe(mix: "Mix") -> str:
    source = f"your last {mix.replies} requests" if mix.replies else "the default mix"
    return (
        f"Weighed by {source}: {mix.read_tokens:.0f} tokens read, {mix.written_tokens:.0f} "
        f"written, {mix.repeated_share:.0%} repeated, {mix.concurrent_share:.0%} concurrent"
    )
