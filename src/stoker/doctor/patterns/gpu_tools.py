"""Patterns for the state of GPUs, from nvidia-smi (its table, `-q`, CSV, `dmon`) and rocm-smi."""

import re
from functools import partial

from stoker.doctor.patterns.matching import ANY_LINE, LogState, Patterns
from stoker.doctor.patterns.values import NUMBER, version
from stoker.doctor.run import GpuReport
from stoker.hardware.nvidia import SLOWDOWN_REASONS

PATTERNS = Patterns()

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
