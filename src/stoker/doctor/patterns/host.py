"""Patterns for the threads, and for the CPUs that nproc, top, Docker or a cgroup leave them."""

import re
from functools import partial

from stoker.doctor.patterns.matching import ANY_LINE, LogState, Patterns
from stoker.doctor.run import Fact

PATTERNS = Patterns()

_COUNT = r"(\d{1,4})\b"
_CPU_LIST = r"(\d{1,4}(?:[-,]\d{1,4})*)\b"
_QUOTA = r"^(\d{1,9})(?:\s([1-9]\d{3,8}))?$"
_USUAL_PERIOD = 100_000
"""The period of a cgroup's quota, in microseconds."""
_OFTEN = 0.3

PATTERNS.fact(
    "threads",
    int,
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
PATTERNS.fact(
    "threads",
    lambda decode, prefill: max(int(decode), int(prefill)),
    rf"\bn_threads = {_COUNT}(?: \(|, )n_threads_batch = {_COUNT}",
)


def _limit(log: LogState, cores: float) -> None:
    if cores > 0 and (log.run.cores is None or cores < log.run.cores.value):
        log.run.cores = log.fact(cores)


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
def _cores(log: LogState, amount: str, one_core: float = 1) -> None:
    _limit(log, float(amount) / one_core)


def _quota(log: LogState, amount: str, period: str, usual_period: int = 1) -> None:
    """Reads a cgroup's quota and its period, or a lone number such as nproc prints."""
    _cores(log, amount, int(period or usual_period))


@PATTERNS.on(
    rf"cpuset\b(?:[-._]cpus\S*)?[\s:=]+['\"]?{_CPU_LIST}",
    rf"CpusetCpus\W+{_CPU_LIST}",
    rf"Cpus_allowed_list: {_CPU_LIST}",
    rf"current affinity list: {_CPU_LIST}",
    rf"On-line CPU\(s\) list: {_CPU_LIST}",
    rf"\btaskset (?:-c|--cpu-list) {_CPU_LIST}",
    rf"\bAllowedCPUs={_CPU_LIST}",
)
def _cpu_set(log: LogState, cpus: str) -> None:
    spans = (span.split("-") for span in cpus.split(","))
    _limit(log, sum(int(span[-1]) - int(span[0]) + 1 for span in spans))


@PATTERNS.on(rf"set bits in CPU mask \({_COUNT}\) to satisfy requested thread count: {_COUNT}")
def _small_mask(log: LogState, cpus: str, threads: str) -> None:
    _limit(log, int(cpus))
    log.run.threads = log.fact(int(threads))


PATTERNS.add(partial(_cores, one_core=1e9), r'"NanoCpus": (\d{9,13})\b')
PATTERNS.add(partial(_cores, one_core=100), r"CPUQuota=(\d{1,6})%")
PATTERNS.add(partial(_cores, one_core=_USUAL_PERIOD), r"cpu\.cfs_quota_us[\s:=]+(\d{4,9})\b")


@PATTERNS.on(r"(?:^|[$#>%]\s*|\bexec .*\s)\bnproc\b(?: #.*)?$", r"cpu\.max\b")
def _asks_for_cores(log: LogState) -> None:
    log.next_line = {_QUOTA: _quota}
    if quota := re.search(r"(\d{4,9}) ([1-9]\d{3,8})", log.text):
        log.handle(_quota, quota)


PATTERNS.followed(r"cpu\.cfs_quota_us$", {_QUOTA: partial(_quota, usual_period=_USUAL_PERIOD)})
PATTERNS.followed(r"cpuset\.cpus\b(?:\.effective)?$", {rf"^{_CPU_LIST}$": _cpu_set})
# This is Proxmox's. Elsewhere `cores` may be the physical ones, which run twice as many threads.
PATTERNS.followed(r"^arch: (?:amd|arm)\d+$", {rf"^cores: {_COUNT}$": _cores})


@PATTERNS.on(r"^limits:$")
def _pod_limits(log: LogState) -> None:
    cpu = r"""^cpu:\s*['"]?(\d{1,6}(?:\.\d+)?)"""
    log.next_line = {
        rf"""{cpu}['"]?$""": _cores,
        rf"""{cpu}m['"]?$""": partial(_cores, one_core=1000),
        r"^[^\s\]]+:\s*\S+$": _pod_limits,
    }


@PATTERNS.on(rf"msg=packages count={_COUNT}")
def _packages(log: LogState, count: str) -> None:
    log.next_line = {
        rf"package=0 .*threads={_COUNT}": lambda _, each: _limit(log, int(count) * int(each)),
        r"efficiency cores detected": partial(_packages, count=count),
    }


@PATTERNS.on(rf"%Cpu{_COUNT}\s*:\s*[\d.,]+ us,(?!.*%Cpu)")
def _processor_in_top(log: LogState, index: str) -> None:
    log.next_line = {"iB Mem": partial(_end_of_processors, cores=log.fact(int(index) + 1.0))}


def _end_of_processors(log: LogState, cores: Fact[float]) -> None:
    if log.run.cores is None or cores.value < log.run.cores.value:
        log.run.cores = cores


PATTERNS.fact("load", int, r"load average: (\d{1,5})[.,]\d")


@PATTERNS.on(r"\bnr_periods\W+(\d{3,12})\b")
def _periods(log: LogState, periods: str) -> None:
    if "nr_throttled" in log.text:
        _throttled_periods(log, int(periods))
    else:
        log.next_line = {ANY_LINE: partial(_throttled_periods, periods=int(periods))}


def _throttled_periods(log: LogState, periods: int) -> None:
    throttled = re.search(r"nr_throttled\W+(\d{1,12})", log.text)
    if throttled and int(throttled[1]) > _OFTEN * periods:
        log.note("quota-spent")


@PATTERNS.on(
    r"(?<!\w)-ngl (?:[1-9]|all)",
    r"--(?:n-)?\bgpu-layers\b(?: |=)(?:[1-9]|all)",
    r"\bn_gpu_layers\s*=\s*(?:-1|[1-9])",
)
def _gpu_wanted(log: LogState) -> None:
    if log.match[0].startswith("-") and not log.run.says("launched"):
        log.open_run()
    log.note("gpu-wanted")
