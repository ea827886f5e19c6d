"""Patterns for the engine's threads, and for how many CPUs there are to run them."""

import functools
import re

from stoker.doctor.patterns.log import LogState, Match, Patterns
from stoker.doctor.patterns.matching import without_prefix
from stoker.doctor.run import Fact

PATTERNS = Patterns()

_COUNT = r"(\d{1,4})\b"
_CPU_LIST = r"(\d{1,4}(?:[-,]\d{1,4})*)\b"
_USUAL_PERIOD = 100_000
"""The period of a cgroup's quota, in microseconds."""
_OFTEN = 0.3


@PATTERNS.on(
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
def _threads(log: LogState, match: Match) -> None:
    log.run.threads = log.fact(int(match[1]))


@PATTERNS.on(rf"\bn_threads = {_COUNT}(?: \(|, )n_threads_batch = {_COUNT}")
def _batch_threads(log: LogState, match: Match) -> None:
    log.run.threads = log.fact(max(int(match[1]), int(match[2])))


@PATTERNS.on(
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
def _cores(log: LogState, match: Match) -> None:
    _limit(log, float(match[1]))


@PATTERNS.on(
    rf"cpuset\b(?:[-._]cpus\S*)?[\s:=]+['\"]?{_CPU_LIST}",
    rf"CpusetCpus\W+{_CPU_LIST}",
    rf"Cpus_allowed_list: {_CPU_LIST}",
    rf"current affinity list: {_CPU_LIST}",
    rf"On-line CPU\(s\) list: {_CPU_LIST}",
    rf"\btaskset (?:-c|--cpu-list) {_CPU_LIST}",
    rf"\bAllowedCPUs={_CPU_LIST}",
)
def _cpu_set(log: LogState, match: Match) -> None:
    _limit(log, _count(match[1]))


def _count(cpus: str) -> int:
    spans = (span.split("-") for span in cpus.split(","))
    return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)


@PATTERNS.on(rf"set bits in CPU mask \({_COUNT}\) to satisfy requested thread count: {_COUNT}")
def _small_mask(log: LogState, match: Match) -> None:
    _limit(log, int(match[1]))
    log.run.threads = log.fact(int(match[2]))


def _quota(units_in_core: float, log: LogState, match: Match) -> None:
    _limit(log, int(match[1]) / units_in_core)


PATTERNS.extend(
    (pattern, functools.partial(_quota, units))
    for pattern, units in (
        (r'"NanoCpus": (\d{9,13})\b', 1e9),
        (r"CPUQuota=(\d{1,6})%", 100),
        (r"cpu\.cfs_quota_us[\s:=]+(\d{4,9})\b", _USUAL_PERIOD),
    )
)


@PATTERNS.on(r"(?:^|[$#>%]\s*|\bexec .*\s)\bnproc\b(?: #.*)?$", r"cpu\.max\b")
def _asks_for_cores(log: LogState, match: Match) -> None:
    log.next_line_handler = functools.partial(_answer, 1)
    if quota := re.search(r"(\d{4,9}) ([1-9]\d{3,8})", log.text):
        _limit(log, int(quota[1]) / int(quota[2]))


@PATTERNS.on(r"cpu\.cfs_quota_us$")
def _asks_for_quota(log: LogState, match: Match) -> None:
    log.next_line_handler = functools.partial(_answer, _USUAL_PERIOD)


def _answer(period: int, log: LogState) -> None:
    if answer := re.fullmatch(r"(\d{1,9})(?:\s([1-9]\d{3,8}))?", without_prefix(log.text)):
        _limit(log, int(answer[1]) / int(answer[2] or period))


@PATTERNS.on(r"cpuset\.cpus\b(?:\.effective)?$")
def _asks_for_set(log: LogState, match: Match) -> None:
    log.next_line_handler = _set


def _set(log: LogState) -> None:
    if answer := re.fullmatch(_CPU_LIST, without_prefix(log.text)):
        _limit(log, _count(answer[1]))


@PATTERNS.on(r"^limits:$")
def _pod_limits(log: LogState, match: Match) -> None:
    log.next_line_handler = _pod_limit


def _pod_limit(log: LogState) -> None:
    text = without_prefix(log.text)
    if limit := re.fullmatch(r"""cpu:\s*['"]?(\d{1,6}(?:\.\d+)?)(m?)['"]?""", text):
        _limit(log, float(limit[1]) / (1000 if limit[2] else 1))
    elif re.fullmatch(r"\S+:\s*\S+", text):
        log.next_line_handler = _pod_limit


@PATTERNS.on(r"^arch: (?:amd|arm)\d+$")
def _proxmox_container(log: LogState, match: Match) -> None:
    """Elsewhere `cores` may be the physical ones, which can run twice as many threads."""
    log.next_line_handler = _proxmox_cores


def _proxmox_cores(log: LogState) -> None:
    if cores := re.fullmatch(rf"cores: {_COUNT}", without_prefix(log.text)):
        _limit(log, int(cores[1]))


@PATTERNS.on(rf"msg=packages count={_COUNT}")
def _packages(log: LogState, match: Match) -> None:
    log.next_line_handler = functools.partial(_first_package, int(match[1]))


def _first_package(packages: int, log: LogState) -> None:
    if threads := re.search(rf"package=0 .*threads={_COUNT}", log.text):
        _limit(log, packages * int(threads[1]))
    elif "efficiency cores detected" in log.text:
        log.next_line_handler = functools.partial(_first_package, packages)


@PATTERNS.on(rf"%Cpu{_COUNT}\s*:\s*[\d.,]+ us,(?!.*%Cpu)")
def _processor_in_top(log: LogState, match: Match) -> None:
    log.next_line_handler = functools.partial(_end_of_processors, log.fact(int(match[1]) + 1.0))


def _end_of_processors(cores: Fact[float], log: LogState) -> None:
    if "iB Mem" in log.text and (log.run.cores is None or cores.value < log.run.cores.value):
        log.run.cores = cores


@PATTERNS.on(r"load average: (\d{1,5})[.,]\d")
def _load(log: LogState, match: Match) -> None:
    log.run.load = log.fact(int(match[1]))


@PATTERNS.on(r"\bnr_periods\W+(\d{3,12})\b")
def _periods(log: LogState, match: Match) -> None:
    if "nr_throttled" in log.text:
        _throttled_periods(int(match[1]), log)
    else:
        log.next_line_handler = functools.partial(_throttled_periods, int(match[1]))


def _throttled_periods(periods: int, log: LogState) -> None:
    throttled = re.search(r"nr_throttled\W+(\d{1,12})", log.text)
    if throttled and int(throttled[1]) > _OFTEN * periods:
        log.note("quota-spent")


def _limit(log: LogState, cores: float) -> None:
    if cores > 0 and (log.run.cores is None or cores < log.run.cores.value):
        log.run.cores = log.fact(cores)


@PATTERNS.on(
    r"(?<!\w)-ngl (?:[1-9]|all)",
    r"--(?:n-)?\bgpu-layers\b(?: |=)(?:[1-9]|all)",
    r"\bn_gpu_layers\s*=\s*(?:-1|[1-9])",
)
def _gpu_wanted(log: LogState, match: Match) -> None:
    if match[0].startswith("-") and not log.run.says("launched"):
        log.open_run()
    log.note("gpu-wanted")
