"""Lines about when a load ended, and how long it took."""

from stoker.doctor.patterns.log import Log, Match, Rows
from stoker.doctor.run import DURATION, LONG_LOAD, NUMBER, Run, moment, seconds

ROWS = Rows()

# Ollama announces one load to every request that waited for it.
_ECHO_SECONDS = 2
# A greater gap is between two clocks.
_LONGEST_LOAD = 3 * 3600
# Seconds: of progress seen, and of a whole load at that pace.
_LONG_ENOUGH_TO_JUDGE = 30
_CREEPING_LOAD = 300


@ROWS.reads(rf"llama(?: runner|-server) started in ({NUMBER}) seconds")
def _runner_started(log: Log, match: Match) -> None:
    time = moment(log.text)
    if log.run.says("started") and not _is_echo(log.run, time, float(match[1])):
        log.next_run()
    log.note("started")
    loaded(log, match)
    log.run.load_seconds = log.seen(float(match[1]))
    if time is not None:
        log.run.loaded_at = log.seen(time)


def _is_echo(run: Run, time: float | None, took: float) -> bool:
    if time is not None and run.loaded_at:
        return abs(time - run.loaded_at.value) <= _ECHO_SECONDS
    return run.load_seconds is not None and abs(took - run.load_seconds.value) < 0.5


@ROWS.reads(rf"load duration: ({DURATION})", rf"Loaded (?:the model|\S+) in ({NUMBER}) seconds")
def _load_duration(log: Log, match: Match) -> None:
    log.run.load_seconds = log.seen(seconds(match[1]) or seconds(f"{match[1]}s"))


@ROWS.reads(r'"load_duration":\s*(\d{1,15})\b')
def _load_nanoseconds(log: Log, match: Match) -> None:
    log.run.load_seconds = log.seen(int(match[1]) / 1e9)


@ROWS.reads(r"waiting for llama(?: runner|-server) to start responding")
def _waits_for_runner(log: Log, match: Match) -> None:
    log.load_began = moment(log.text)


@ROWS.reads(r"model load progress (0\.\d\d)")
def _progress(log: Log, match: Match) -> None:
    if (now := moment(log.text)) is None:
        return
    began, done = log.first_progress = log.first_progress or (now, float(match[1]))
    log.run.forget("creeping")
    if now - began >= max(_LONG_ENOUGH_TO_JUDGE, _CREEPING_LOAD * (float(match[1]) - done)):
        log.note("creeping")


@ROWS.reads(
    r"model load progress \d",
    r"waiting for \S+ to become available",
    r"load_tensors: (?:ggml ctx size|loading model tensors|offloaded)",
)
def _still_loading(log: Log, match: Match) -> None:
    """A log that ends in the middle of a load still shows how long it had taken by then."""
    if log.run.says("ready", "failure") or (now := moment(log.text)) is None:
        return
    if log.load_began is None:
        log.load_began = now
    elif LONG_LOAD <= now - log.load_began < _LONGEST_LOAD:
        log.run.load_seconds = log.seen(now - log.load_began)


@ROWS.reads(r"all slots are idle")
def _idle(log: Log, match: Match) -> None:
    log.note("ready")


@ROWS.reads(
    r"(?:main|llama_server|\[main\]):? model loaded",
    r"server is listening on",
    r"initializing(?: slots)?, n_slots =",
    r"Load Text Model OK: True",
)
def loaded(log: Log, match: Match) -> None:
    if not log.run.says("failure"):
        log.run.forget("out-of-vram", "out-of-ram", "out-of-some-memory")
    began, log.load_began = log.load_began, None
    ended = None if began is None else moment(log.text)
    if began is not None and ended is not None and 0 <= ended - began < _LONGEST_LOAD:
        log.run.load_seconds = log.seen(ended - began)
    log.note("ready")
