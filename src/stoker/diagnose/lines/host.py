"""Lines about threads, and about how many processors there are to run them."""

import re

from stoker.diagnose.cleaning import without_prefix
from stoker.diagnose.lines.log import Log, Match, Rows

ROWS = Rows()

_COUNT = r"(\d{1,4})\b"


@ROWS.reads(
    rf'\bn_threads\b(?:\s*=|":)\s*{_COUNT}',
    rf"--threads\b(?: |=){_COUNT}",
    rf"\bllama-(?:server|cli)\b.* -t {_COUNT}",
    rf"\bLLAMA_ARG_THREADS\W{{1,3}}{_COUNT}",
    rf"\bNumThreads:{_COUNT}",
    rf"msg=system info=.* threads={_COUNT}",
    rf"\bnum_thread\W{{1,4}}{_COUNT}",
)
def _threads(log: Log, match: Match) -> None:
    log.run.threads = log.seen(int(match[1]))


@ROWS.reads(
    rf"\bn_threads = \d+ (?:\(n_threads_batch = -?\d+\) )?/ {_COUNT}",
    rf'\btotal_threads\b(?:\s*=|":)\s*{_COUNT}',
    rf"^CPU\(s\): {_COUNT}",
    r"\bcpus\b(?: |=|:\s*)['\"]?(\d{1,4}(?:\.\d+)?)['\"]?(?:$| -| \w+/)",
    rf"SLURM_CPUS_(?:PER_TASK|ON_NODE)={_COUNT}",
    rf"--cpus-per-task(?: |=){_COUNT}",
)
def _cores(log: Log, match: Match) -> None:
    _limit(log, float(match[1]))


@ROWS.reads(r"cpuset\b(?:[-._]cpus\S*)?[\s:=]+['\"]?(\d{1,4})-(\d{1,4})(?![\d,])")
def _cpu_set(log: Log, match: Match) -> None:
    _limit(log, int(match[2]) - int(match[1]) + 1)


@ROWS.reads(rf"set bits in CPU mask \({_COUNT}\) to satisfy requested thread count: {_COUNT}")
def _small_mask(log: Log, match: Match) -> None:
    _limit(log, int(match[1]))
    log.run.threads = log.seen(int(match[2]))


@ROWS.reads(r'"NanoCpus": (\d{9,13})\b')
def _docker_limit(log: Log, match: Match) -> None:
    _limit(log, int(match[1]) / 1e9)


@ROWS.reads(r"(?:^|[$#>%]\s*)\bnproc$", r"cpu\.max\b")
def _asks_for_cores(log: Log, match: Match) -> None:
    log.follower = _answer
    if quota := re.search(r"(\d{4,9}) ([1-9]\d{3,8})", log.text):
        _limit(log, int(quota[1]) / int(quota[2]))


def _answer(log: Log) -> None:
    if answer := re.fullmatch(r"(\d{1,9})(?:\s([1-9]\d{3,8}))?", without_prefix(log.text)):
        _limit(log, int(answer[1]) / int(answer[2] or 1))


def _limit(log: Log, cores: float) -> None:
    if cores > 0 and (log.run.cores is None or cores < log.run.cores.value):
        log.run.cores = log.seen(cores)


@ROWS.reads(
    r"(?<!\w)-ngl (?:[1-9]|all)",
    r"--(?:n-)?\bgpu-layers\b(?: |=)(?:[1-9]|all)",
    r"\bn_gpu_layers\s*=\s*(?:-1|[1-9])",
)
def _gpu_wanted(log: Log, match: Match) -> None:
    if match[0].startswith("-") and not log.run.says("launched"):
        log.open_run()
    log.note("gpu-wanted")
