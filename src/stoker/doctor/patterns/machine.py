"""Patterns for the machine: how many CPUs it leaves for the threads, and the state of its GPUs.

Most of these lines come from tools: nproc, top, Docker and cgroups' files, nvidia-smi (its table,
`-q`, CSV and `dmon`) and rocm-smi.
"""

import re
from functools import partial

from stoker.doctor.patterns.matching import ANY_LINE, NUMBER, LogState, Patterns, version
from stoker.doctor.run import Fact, GpuReport
from stoker.hardware.nvidia import SLOWDOWN_REASONS

PATTERNS = Patterns()

_COUNT = r"(\d{1,4})\b"
_CPU_LIST = r"(\d{1,4}(?:[-,]\d{1,4})*)\b"
_QUOTA = r"^(\d{1,9})(?:\s([1-9]\d{3,8}))?$"
_USUAL_PERIOD = 100_000
"""The period of a cgroup's quota, in microseconds."""
_OFTEN = 0.3

_MOST_GPU_REPORTS = 64
_QUERY_READINGS = {
    "GPU Current Temp": "temperature",
    "GPU Max Operating Temp": "temperature_limit",
    "GPU Slowdown Temp": "temperature_limit",
    r"GPU (?:Current )?\bT\.Limit Temp": "temperature_margin",
    "Power Draw": "power",
    r"(?:^|Current |Enforced )\bPower Limit": "power_limit",
    "Default Power Limit": "default_power_limit",
    "^Gpu": "use",
    "Performance State": "state",
}
_CLOCK_HEADINGS = {"clocks": "clock", "max clocks": "max_clock"}
_CSV_READINGS = {
    "temperature.gpu": "temperature",
    "temperature.gpu.tlimit": "temperature_margin",
    "power.draw": "power",
    "power.limit": "power_limit",
    "enforced.power.limit": "power_limit",
    "power.default_limit": "default_power_limit",
    "clocks.current.graphics": "clock",
    "clocks.current.sm": "clock",
    "clocks.gr": "clock",
    "clocks.sm": "clock",
    "clocks.max.gr": "max_clock",
    "clocks.max.graphics": "max_clock",
    "clocks.max.sm": "max_clock",
    "utilization.gpu": "use",
    "pstate": "state",
}
_DMON_READINGS = {"temp": "temperature", "gtemp": "temperature", "sm": "use", "pclk": "clock"}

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
def _cores(log: LogState, amount: str, period: str = "", one_core: float = 1) -> None:
    """Reads an amount of CPU, in which a core is the line's `period` or else `one_core`."""
    _limit(log, float(amount) / float(period or one_core))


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
    log.next_line = {_QUOTA: _cores}
    if quota := re.search(r"(\d{4,9}) ([1-9]\d{3,8})", log.text):
        log.handle(_cores, quota)


PATTERNS.followed(r"cpu\.cfs_quota_us$", {_QUOTA: partial(_cores, one_core=_USUAL_PERIOD)})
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


def _next_report(log: LogState) -> GpuReport:
    reports = log.run.gpu_reports
    if len(reports) >= _MOST_GPU_REPORTS:  # Of a long watch, the slowed samples are kept.
        reports.pop(next((at for at, report in enumerate(reports) if not report.slowdowns), -1))
    reports.append(GpuReport())
    return reports[-1]


def _report(log: LogState) -> GpuReport:
    return log.run.gpu_reports[-1] if log.run.gpu_reports else _next_report(log)


def _readings(log: LogState, **values: str) -> None:
    _report(log).readings |= {name: log.fact(float(text)) for name, text in values.items() if text}


def _slowed(log: LogState, reason: str) -> None:
    slowdowns = _report(log).slowdowns
    if all(known.value.lower() != reason.lower() for known in slowdowns):
        slowdowns.append(log.fact(reason))


PATTERNS.fact("driver", str, r"Driver Version\s*: (\d{3}\.[\d.]{1,10})")
PATTERNS.fact("driver_cuda", version, r"CUDA (?:driver )?\bVersion\s*: (\d\d)\.(\d)")


@PATTERNS.on(
    *(
        rf"\| \d+ (\w.{{1,40}}?) {mode} \| \w+:\w\w:\w\w\.\d"
        for mode in ("On", "Off", "WDDM", "TCC")
    ),
    r"^GPU \d+: (.{1,80}) \(UUID",
)
def _named_gpu(log: LogState, name: str) -> None:
    _next_report(log).name = log.fact(name.removesuffix("...").strip())


for _memory in ("MiB", "Not Supported"):
    PATTERNS.add(
        _readings,
        r"\|\s*\S+ (?P<temperature>\d{1,3})C P(?P<state>\d\d?) (?:\S+ / (?P<power_limit>\d{1,4})W)?"
        rf".*\|.*{_memory} \| (?P<use>\d{{1,3}})%",
    )
PATTERNS.add(_next_report, r"\bGPU [0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.\d$")


@PATTERNS.on(r"Product Name : ((?:NVIDIA|GeForce|Tesla|Quadro|GRID).{1,60})")
def _product(log: LogState, name: str) -> None:
    report = _report(log)
    report.name = report.name or log.fact(name)


@PATTERNS.on(r"^(?:\w+ ){0,3}\bClocks$")
def _heading(log: LogState) -> None:
    log.heading = log.match[0].strip().lower()


@PATTERNS.on(rf"\bGraphics : ({NUMBER}) MHz")
def _clock(log: LogState, megahertz: str) -> None:
    if name := _CLOCK_HEADINGS.get(log.heading):
        _report(log).readings[name] = log.fact(float(megahertz))
    log.heading = ""


def _query_reading(log: LogState, number: str, name: str) -> None:
    readings, value = _report(log).readings, float(number)
    if name != "temperature_limit" or name not in readings or 0 < value < readings[name].value:
        readings[name] = log.fact(value)


for _label, _name in _QUERY_READINGS.items():
    PATTERNS.add(partial(_query_reading, name=_name), rf"{_label}\s*: P?(-?{NUMBER})")


@PATTERNS.on(r"(SW.Power.Cap|[HS]W.(?:Thermal.|Power.Brake.)?Slowdown|Idle)\s*[:=>]\s*\bActive")
def _active_reason(log: LogState, reason: str) -> None:
    _slowed(log, " ".join(reason.replace("_", " ").split()))


@PATTERNS.on(r"(?:[HS]W Thermal Slowdown|HW Power Braking) : (\d{1,18}) us\b")
def _counter(log: LogState, microseconds: str) -> None:
    readings, seconds = _report(log).readings, int(microseconds) / 1e6
    if "slowed_seconds" not in readings or seconds > readings["slowed_seconds"].value:
        readings["slowed_seconds"] = log.fact(seconds)


@PATTERNS.on(
    r"clocks_(?:throttle|event)_reasons\.\w+",
    r"temperature\.gpu\b",
    r"clocks\.current\.",
    r"utilization\.gpu\b",
)
def _csv_header(log: LogState) -> None:
    if "--query" not in log.text:
        columns = [cell.split("[")[0].strip() for cell in log.message.split(",")]
        log.next_line = {ANY_LINE: partial(_csv_row, columns=columns)}


@PATTERNS.on(
    r"--query-gpu\b(?:=| )([\w.,]+) --format=csv\S*noheader",
    r"noheader\S* --query-gpu\b(?:=| )([\w.,]+)",
)
def _csv_query(log: LogState, columns: str) -> None:
    log.next_line = {ANY_LINE: partial(_csv_row, columns=columns.split(","))}


def _csv_row(log: LogState, columns: list[str]) -> None:
    cells = [cell.strip() for cell in log.message.split(",")]
    if len(cells) != len(columns) or not re.search(r"\d|Active", log.text):
        return
    log.next_line = {ANY_LINE: partial(_csv_row, columns=columns)}
    report = _next_report(log)
    for column, cell in zip(columns, cells, strict=True):
        if column == "name":
            report.name = log.fact(cell[:80])
        elif column in _CSV_READINGS and (number := re.match(rf"P?(-?{NUMBER})", cell)):
            report.readings[_CSV_READINGS[column]] = log.fact(float(number[1]))
        elif "_reasons." in column:
            _csv_reasons(log, column.partition(".")[2], cell)


def _csv_reasons(log: LogState, field: str, cell: str) -> None:
    """The field `active` is a mask of all the reasons. Each other field is named for one."""
    mask = int(cell, 16) if field == "active" and re.fullmatch("0x[0-9a-fA-F]{1,16}", cell) else 0
    named = field.removeprefix("gpu_").replace("_", " ") if cell == "Active" else None
    for bit, reason in SLOWDOWN_REASONS.items():
        if mask & bit or reason.lower() == named:
            _slowed(log, reason)


@PATTERNS.on(r"_reasons\.active\s*[:=]\s*(0x[0-9a-f]{1,16})\b")
def _named_mask(log: LogState, mask: str) -> None:
    _next_report(log)
    _csv_reasons(log, "active", mask)


@PATTERNS.on(r"#\s*(?:Date )?(?:Time )?\bgpu pwr .*")
def _dmon_header(log: LogState) -> None:
    log.next_line = {ANY_LINE: partial(_dmon_row, columns=log.match[0][1:].lower().split())}


def _dmon_row(log: LogState, columns: list[str]) -> None:
    cells = log.message.split()
    is_row = len(cells) == len(columns) and cells[columns.index("gpu")].isdecimal()
    if is_row or "Idx" in cells:
        log.next_line = {ANY_LINE: partial(_dmon_row, columns=columns)}
    if not is_row:
        return
    report = _next_report(log)
    for column, cell in zip(columns, cells, strict=True):
        if column in _DMON_READINGS and cell.isdecimal():
            report.readings[_DMON_READINGS[column]] = log.fact(float(cell))
        elif column == "tviol" and cell.strip("0-"):
            _slowed(log, "SW Thermal Slowdown")


@PATTERNS.on(
    rf"\s(?P<temperature>{NUMBER})(?:°C|c) .*\s(?P<clock>\d{{1,4}})Mhz \d+Mhz .*"
    r"\d% (?P<use>\d{1,3})%$"
)
def _rocm_smi_row(log: LogState, **values: str) -> None:
    """Reads by units, as the columns differ by version.

    amd-smi's THROTTLE_STATUS is not read: some GPUs report THROTTLED at all times.
    """
    _next_report(log)
    _readings(log, **values)
