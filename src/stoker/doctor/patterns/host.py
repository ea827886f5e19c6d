"""Lines about threads, and about how many processors there are to run them."""

import functools
import re

from stoker.doctor.patterns.log import Log, Match, Rows
from stoker.doctor.patterns.matching import without_prefix
from stoker.doctor.run import Seen

ROWS = Rows()

_COUNT = r"(\d{1,4})\b"
_CPU_LIST = r"(\d{1,4}(?:[-,]\d{1,4})*)\b"
_USUAL_PERIOD = 100_000
"""Of a control group's quota, in microseconds."""
_OFTEN = 0.3


@ROWS.reads(
    rf'\bn_threads\b(?:\s*=|":)\s*{_COUNT}',
    rf"--threads\b(?: |=){_COUNT}",
    rf"\bllama-(?:server|cli|bench)\b.* -t {_COUNT}(?!,)",
    rf"\bLLAMA_ARG_THREADS\W{{1,3}}{_COUNT}",
    rf"\bNumThreads:{_COUNT}",
    rf"msg=system info=.* threads={_COUNT}",
    rf"\bnum_thread\W{{1,4}}{_COUNT}",
    rf"[/\\]\bmain\b(?:\.exe)?(?= -).* -t {_COUNT}",
    rf"Starting LocalAI using {_COUNT} threads",
    rf"\[Threads: {_COUNT}, ",
)
def _threads(log: Log, match: Match) -> None:
    log.run.threads = log.seen(int(match[1]))


@ROWS.reads(rf"\bn_threads = {_COUNT}(?: \(|, )n_threads_batch = {_COUNT}")
def _batch_threads(log: Log, match: Match) -> None:
    log.run.threads = log.seen(max(int(match[1]), int(match[2])))


@ROWS.reads(
    rf"\bn_threads = \d+ (?:\(n_threads_batch = -?\d+\) )?/ {_COUNT}",
    rf'\btotal_threads\b(?:\s*=|":)\s*{_COUNT}',
    rf"^CPU\(s\): {_COUNT}",
    r"\bcpus\b(?: |=|:\s*)['\"]?(\d{1,4}(?:\.\d+)?)['\"]?(?:$| -| \w+/)",
    r"--cpus\b(?: |=)['\"]?(\d{1,4}(?:\.\d+)?)\b",
    rf"\bnproc\s*(?::|=|->|→)\s*{_COUNT}",
    rf"SLURM_CPUS_(?:PER_TASK|ON_NODE)={_COUNT}",
    rf"--cpus-per-task(?: |=){_COUNT}",
    rf"#SBATCH -c {_COUNT}",
    rf"\blimits\.cpu\b[\s:=]+['\"]?{_COUNT}['\"]?$",
)
def _cores(log: Log, match: Match) -> None:
    _limit(log, float(match[1]))


@ROWS.reads(
    rf"cpuset\b(?:[-._]cpus\S*)?[\s:=]+['\"]?{_CPU_LIST}",
    rf"CpusetCpus\W+{_CPU_LIST}",
    rf"Cpus_allowed_list: {_CPU_LIST}",
    rf"current affinity list: {_CPU_LIST}",
    rf"On-line CPU\(s\) list: {_CPU_LIST}",
    rf"\btaskset (?:-c|--cpu-list) {_CPU_LIST}",
    rf"\bAllowedCPUs={_CPU_LIST}",
)
def _cpu_set(log: Log, match: Match) -> None:
    _limit(log, _count(match[1]))


def _count(cpus: str) -> int:
    spans = (span.split("-") for span in cpus.split(","))
    return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)


@ROWS.reads(rf"set bits in CPU mask \({_COUNT}\) to satisfy requested thread count: {_COUNT}")
def _small_mask(log: Log, match: Match) -> None:
    _limit(log, int(match[1]))
    log.run.threads = log.seen(int(match[2]))


def _quota(units_in_core: float, log: Log, match: Match) -> None:
    _limit(log, int(match[1]) / units_in_core)


ROWS.extend(
    (pattern, functools.partial(_quota, units))
    for pattern, units in (
        (r'"NanoCpus": (\d{9,13})\b', 1e9),
        (r"CPUQuota=(\d{1,6})%", 100),
        (r"cpu\.cfs_quota_us[\s:=]+(\d{4,9})\b", _USUAL_PERIOD),
    )
)


@ROWS.reads(r"(?:^|[$#>%]\s*|\bexec .*\s)\bnproc\b(?: #.*)?$", r"cpu\.max\b")
def _asks_for_cores(log: Log, match: Match) -> None:
    log.follower = functools.partial(_answer, 1)
    if quota := re.search(r"(\d{4,9}) ([1-9]\d{3,8})", log.text):
        _limit(log, int(quota[1]) / int(quota[2]))


@ROWS.reads(r"cpu\.cfs_quota_us$")
def _asks_for_quota(log: Log, match: Match) -> None:
    log.follower = functools.partial(_answer, _USUAL_PERIOD)


def _answer(period: int, log: Log) -> None:
    if answer := re.fullmatch(r"(\d{1,9})(?:\s([1-9]\d{3,8}))?", without_prefix(log.text)):
        _limit(log, int(answer[1]) / int(answer[2] or period))


@ROWS.reads(r"cpuset\.cpus\b(?:\.effective)?$")
def _asks_for_set(log: Log, match: Match) -> None:
    log.follower = _set


def _set(log: Log) -> None:
    if answer := re.fullmatch(_CPU_LIST, without_prefix(log.text)):
        _limit(log, _count(answer[1]))


@ROWS.reads(r"^limits:$")
def _pod_limits(log: Log, match: Match) -> None:
    log.follower = _pod_limit


def _pod_limit(log: Log) -> None:
    text = without_prefix(log.text)
    if limit := re.fullmatch(r"""cpu:\s*['"]?(\d{1,6}(?:\.\d+)?)(m?)['"]?""", text):
        _limit(log, float(limit[1]) / (1000 if limit[2] else 1))
    elif re.fullmatch(r"\S+:\s*\S+", text):
        log.follower = _pod_limit


@ROWS.reads(r"^arch: (?:amd|arm)\d+$")
def _proxmox_container(log: Log, match: Match) -> None:
    """Elsewhere `cores` may be the physical ones, which can run twice as many threads."""
    log.follower = _proxmox_cores


def _proxmox_cores(log: Log) -> None:
    if cores := re.fullmatch(rf"cores: {_COUNT}", without_prefix(log.text)):
        _limit(log, int(cores[1]))


@ROWS.reads(rf"msg=packages count={_COUNT}")
def _packages(log: Log, match: Match) -> None:
    log.follower = functools.partial(_first_package, int(match[1]))


def _first_package(packages: int, log: Log) -> None:
    if threads := re.search(rf"package=0 .*threads={_COUNT}", log.text):
        _limit(log, packages * int(threads[1]))
    elif "efficiency cores detected" in log.text:
        log.follower = functools.partial(_first_package, packages)


@ROWS.reads(rf"%Cpu{_COUNT}\s*:\s*[\d.,]+ us,(?!.*%Cpu)")
def _processor_in_top(log: Log, match: Match) -> None:
    log.follower = functools.partial(_end_of_processors, log.seen(int(match[1]) + 1.0))


def _end_of_processors(cores: Seen[float], log: Log) -> None:
    if "iB Mem" in log.text and (log.run.cores is None or cores.value < log.run.cores.value):
        log.run.cores = cores


@ROWS.reads(r"load average: (\d{1,5})[.,]\d")
def _load(log: Log, match: Match) -> None:
    log.run.load = log.seen(int(match[1]))


@ROWS.reads(r"\bnr_periods\W+(\d{3,12})\b")
def _periods(log: Log, match: Match) -> None:
    if "nr_throttled" in log.text:
        _throttled_periods(int(match[1]), log)
    else:
        log.follower = functools.partial(_throttled_periods, int(match[1]))


def _throttled_periods(periods: int, log: Log) -> None:
    throttled = re.search(r"nr_throttled\W+(\d{1,12})", log.text)
    if throttled and int(throttled[1]) > _OFTEN * periods:
        log.note("quota-spent")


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
