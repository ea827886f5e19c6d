"""Lines about requests and their speed."""

from dataclasses import replace

from stoker.doctor.patterns.devices import add_backends
from stoker.doctor.patterns.log import Log, Match, Rows
from stoker.doctor.run import DURATION, NUMBER, seconds

ROWS = Rows()


@ROWS.reads(rf"\bload time = ({NUMBER}) ms")
def _load_time(log: Log, match: Match) -> None:
    if not log.run.says("started", "timed"):
        log.run.load_seconds = log.seen(float(match[1]) / 1000)


@ROWS.reads(rf"(prompt )?\beval time = ({NUMBER}) ms(?:.*, ({NUMBER}) tokens per second)?")
def _evaluation_time(log: Log, match: Match) -> None:
    run, load = log.run, log.run.load_seconds
    # Some builds count the first prompt as part of the load.
    if match[1] and load and "load time" in load.evidence.text and not run.says("timed"):
        run.load_seconds = replace(load, value=max(load.value - float(match[2]) / 1000, 0))
    if not run.says("timed"):
        log.note("timed")
    if match[3]:
        _rate(log, float(match[3]), is_prompt=bool(match[1]))


@ROWS.reads(rf"(prompt )?\beval rate: ({NUMBER}) tokens/s")
def _evaluation_rate(log: Log, match: Match) -> None:
    _rate(log, float(match[2]), is_prompt=bool(match[1]))


def _rate(log: Log, rate: float, *, is_prompt: bool) -> None:
    if is_prompt:
        log.run.prompt_rate = log.seen(rate)
    else:
        log.run.generation_rate = log.seen(rate)
    if not log.run.says("ready"):
        log.note("ready")


@ROWS.reads(*(rf"\| {test}\s*\d+(?: @ d\d+)? \| ({NUMBER}) \S" for test in ("pp", "tg")))
def _benchmark_row(log: Log, match: Match) -> None:
    _rate(log, float(match[1]), is_prompt="pp" in match[0])
    cells = [cell.strip() for cell in log.text.split("|")]
    if len(cells) > 5:
        log.run.model = log.seen(cells[1][:100])
        add_backends(log, *cells[4].split(","))


@ROWS.reads(
    rf"\[GIN\][^|]*\| (\d+) \| ({DURATION}) \|[^|]*\| POST"
    r'(?! "/api/(?:show|pull|push|create|blobs))'
)
def _request(log: Log, match: Match) -> None:
    run = log.run
    if match[1] == "200":
        log.postpone(_answered, match)
        return
    if match[1] == "500":
        log.note("failure")
    if run.says("load-abandoned", "slow-load") and not run.load_seconds:
        run.load_seconds = log.seen(seconds(match[2]))


def _answered(log: Log, match: Match) -> None:
    log.run.request_seconds = log.seen(seconds(match[2]))
