"""Patterns for the output of nvidia-smi (its table, `-q`, CSV and `dmon`) and of rocm-smi."""

import functools
import re

from stoker.doctor.patterns.log import NUMBER, LogState, Match, Patterns
from stoker.doctor.patterns.matching import without_prefix
from stoker.doctor.run import GpuReport
from stoker.hardware.nvidia import SLOWDOWN_REASONS

PATTERNS = Patterns()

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


def _gpu_report(log: LogState) -> GpuReport:
    return log.run.gpu_reports[-1] if log.run.gpu_reports else log.next_gpu_report()


def _slowed(log: LogState, reason: str) -> None:
    slowdowns = _gpu_report(log).slowdowns
    if all(known.value.lower() != reason.lower() for known in slowdowns):
        slowdowns.append(log.fact(reason))


@PATTERNS.on(r"Driver Version\s*: (\d{3}\.[\d.]{1,10})")
def _driver(log: LogState, match: Match) -> None:
    log.run.driver = log.fact(match[1])


@PATTERNS.on(r"CUDA (?:driver )?\bVersion\s*: (\d\d)\.(\d)")
def _driver_cuda(log: LogState, match: Match) -> None:
    log.run.driver_cuda = log.fact((int(match[1]), int(match[2])))


@PATTERNS.on(
    *(
        rf"\| \d+ (\w.{{1,40}}?) {mode} \| \w+:\w\w:\w\w\.\d"
        for mode in ("On", "Off", "WDDM", "TCC")
    ),
    r"^GPU \d+: (.{1,80}) \(UUID",
)
def _named_gpu(log: LogState, match: Match) -> None:
    log.next_gpu_report().name = log.fact(match[1].removesuffix("...").strip())


@PATTERNS.on(
    *(
        r"\|\s*\S+ (?P<temperature>\d{1,3})C P(?P<state>\d\d?) (?:\S+ / (?P<power_limit>\d{1,4})W)?"
        rf".*\|.*{memory} \| (?P<use>\d{{1,3}})%"
        for memory in ("MiB", "Not Supported")
    )
)
def _table_readings(log: LogState, match: Match) -> None:
    for name, value in match.groupdict().items():
        if value:
            _gpu_report(log).readings[name] = log.fact(float(value))


@PATTERNS.on(r"\bGPU [0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.\d$")
def _query_begins(log: LogState, match: Match) -> None:
    log.next_gpu_report()


@PATTERNS.on(r"Product Name : ((?:NVIDIA|GeForce|Tesla|Quadro|GRID).{1,60})")
def _product(log: LogState, match: Match) -> None:
    report = _gpu_report(log)
    report.name = report.name or log.fact(match[1])


@PATTERNS.on(r"^(?:\w+ ){0,3}\bClocks$")
def _heading(log: LogState, match: Match) -> None:
    log.heading = match[0].strip().lower()


@PATTERNS.on(rf"\bGraphics : ({NUMBER}) MHz")
def _clock(log: LogState, match: Match) -> None:
    if name := _CLOCK_HEADINGS.get(log.heading):
        _gpu_report(log).readings[name] = log.fact(float(match[1]))
    log.heading = ""


def _query_reading(name: str, log: LogState, match: Match) -> None:
    readings, value = _gpu_report(log).readings, float(match[1])
    if name != "temperature_limit" or name not in readings or 0 < value < readings[name].value:
        readings[name] = log.fact(value)


PATTERNS.extend(
    (rf"{label}\s*: P?(-?{NUMBER})", functools.partial(_query_reading, name))
    for label, name in _QUERY_READINGS.items()
)


@PATTERNS.on(
    r"(SW.Power.Cap|[HS]W.(?:Thermal.|Power.Brake.)?Slowdown|Idle)\s*[:=>]\s*\bActive",
)
def _active_reason(log: LogState, match: Match) -> None:
    _slowed(log, " ".join(match[1].replace("_", " ").split()))


@PATTERNS.on(r"(?:[HS]W Thermal Slowdown|HW Power Braking) : (\d{1,18}) us\b")
def _counter(log: LogState, match: Match) -> None:
    readings, seconds = _gpu_report(log).readings, int(match[1]) / 1e6
    if "slowed_seconds" not in readings or seconds > readings["slowed_seconds"].value:
        readings["slowed_seconds"] = log.fact(seconds)


@PATTERNS.on(
    r"clocks_(?:throttle|event)_reasons\.\w+",
    r"temperature\.gpu\b",
    r"clocks\.current\.",
    r"utilization\.gpu\b",
)
def _csv_header(log: LogState, match: Match) -> None:
    if "--query" not in log.text:
        columns = [cell.split("[")[0].strip() for cell in without_prefix(log.text).split(",")]
        log.next_line_handler = functools.partial(_csv_row, columns)


@PATTERNS.on(
    r"--query-gpu\b(?:=| )([\w.,]+) --format=csv\S*noheader",
    r"noheader\S* --query-gpu\b(?:=| )([\w.,]+)",
)
def _csv_query(log: LogState, match: Match) -> None:
    log.next_line_handler = functools.partial(_csv_row, match[1].split(","))


def _csv_row(columns: list[str], log: LogState) -> None:
    cells = [cell.strip() for cell in without_prefix(log.text).split(",")]
    if len(cells) != len(columns) or not re.search(r"\d|Active", log.text):
        return
    log.next_line_handler = functools.partial(_csv_row, columns)
    report = log.next_gpu_report()
    for column, cell in zip(columns, cells, strict=True):
        if column == "name":
            report.name = log.fact(cell[:80])
        elif column in _CSV_READINGS and (number := re.match(rf"P?(-?{NUMBER})", cell)):
            report.readings[_CSV_READINGS[column]] = log.fact(float(number[1]))
        elif "_reasons." in column:
            for reason in _csv_reasons(column.partition(".")[2], cell):
                _slowed(log, reason)


def _csv_reasons(field: str, cell: str) -> list[str]:
    if field == "active" and re.fullmatch(r"0x[0-9a-fA-F]{1,16}", cell):
        return [reason for bit, reason in SLOWDOWN_REASONS.items() if int(cell, 16) & bit]
    named = (reason for reason in SLOWDOWN_REASONS.values() if cell == "Active")
    return [
        reason for reason in named if reason.lower() == field.removeprefix("gpu_").replace("_", " ")
    ]


@PATTERNS.on(r"_reasons\.active\s*[:=]\s*(0x[0-9a-f]{1,16})\b")
def _named_mask(log: LogState, match: Match) -> None:
    log.next_gpu_report()
    for reason in _csv_reasons("active", match[1]):
        _slowed(log, reason)


@PATTERNS.on(r"#\s*(?:Date )?(?:Time )?\bgpu pwr .*")
def _dmon_header(log: LogState, match: Match) -> None:
    log.next_line_handler = functools.partial(_dmon_row, match[0][1:].lower().split())


def _dmon_row(columns: list[str], log: LogState) -> None:
    cells = without_prefix(log.text).split()
    is_row = len(cells) == len(columns) and cells[columns.index("gpu")].isdecimal()
    if is_row or "Idx" in cells:
        log.next_line_handler = functools.partial(_dmon_row, columns)
    if not is_row:
        return
    report = log.next_gpu_report()
    for column, cell in zip(columns, cells, strict=True):
        if column in _DMON_READINGS and cell.isdecimal():
            report.readings[_DMON_READINGS[column]] = log.fact(float(cell))
        elif column == "tviol" and cell.strip("0-"):
            _slowed(log, "SW Thermal Slowdown")


@PATTERNS.on(
    rf"\s(?P<temperature>{NUMBER})(?:°C|c) .*\s(?P<clock>\d{{1,4}})Mhz \d+Mhz .*"
    r"\d% (?P<use>\d{1,3})%$"
)
def _rocm_smi_row(log: LogState, match: Match) -> None:
    """Reads by units, as the columns differ by version.

    amd-smi's THROTTLE_STATUS is not read: some GPUs report THROTTLED at all times.
    """
    readings = log.next_gpu_report().readings
    for name, value in match.groupdict().items():
        readings[name] = log.fact(float(value))
