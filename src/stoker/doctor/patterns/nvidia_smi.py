"""nvidia-smi's forms: the table, `-q`, CSV and `dmon`."""

import functools
import re

from stoker.doctor.patterns.log import Log, Match, Rows
from stoker.doctor.patterns.matching import without_prefix
from stoker.doctor.run import NUMBER, Card

ROWS = Rows()

_SLOWDOWN_BITS = {
    0x01: "Idle",
    0x04: "SW Power Cap",
    0x08: "HW Slowdown",
    0x20: "SW Thermal Slowdown",
    0x40: "HW Thermal Slowdown",
    0x80: "HW Power Brake Slowdown",
}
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


def _card(log: Log) -> Card:
    return log.run.cards[-1] if log.run.cards else log.next_card()


def _slowed(log: Log, reason: str) -> None:
    slowdowns = _card(log).slowdowns
    if all(known.value.lower() != reason.lower() for known in slowdowns):
        slowdowns.append(log.seen(reason))


@ROWS.reads(r"Driver Version\s*: (\d{3}\.[\d.]{1,10})")
def _driver(log: Log, match: Match) -> None:
    log.run.driver = log.seen(match[1])


@ROWS.reads(r"CUDA (?:driver )?\bVersion\s*: (\d\d)\.(\d)")
def _driver_cuda(log: Log, match: Match) -> None:
    log.run.driver_cuda = log.seen((int(match[1]), int(match[2])))


@ROWS.reads(
    *(
        rf"\| \d+ (\w.{{1,40}}?) {mode} \| \w+:\w\w:\w\w\.\d"
        for mode in ("On", "Off", "WDDM", "TCC")
    ),
    r"^GPU \d+: (.{1,80}) \(UUID",
)
def _named_card(log: Log, match: Match) -> None:
    log.next_card().name = log.seen(match[1].removesuffix("...").strip())


@ROWS.reads(
    *(
        r"\|\s*\S+ (?P<temperature>\d{1,3})C P(?P<state>\d\d?) (?:\S+ / (?P<power_limit>\d{1,4})W)?"
        rf".*\|.*{memory} \| (?P<use>\d{{1,3}})%"
        for memory in ("MiB", "Not Supported")
    )
)
def _table_readings(log: Log, match: Match) -> None:
    for name, value in match.groupdict().items():
        if value:
            _card(log).readings[name] = log.seen(float(value))


@ROWS.reads(r"\bGPU [0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.\d$")
def _query_begins(log: Log, match: Match) -> None:
    log.next_card()


@ROWS.reads(r"Product Name : ((?:NVIDIA|GeForce|Tesla|Quadro|GRID).{1,60})")
def _product(log: Log, match: Match) -> None:
    card = _card(log)
    card.name = card.name or log.seen(match[1])


@ROWS.reads(r"^(?:\w+ ){0,3}\bClocks$")
def _heading(log: Log, match: Match) -> None:
    log.heading = match[0].strip().lower()


@ROWS.reads(rf"\bGraphics : ({NUMBER}) MHz")
def _clock(log: Log, match: Match) -> None:
    if name := _CLOCK_HEADINGS.get(log.heading):
        _card(log).readings[name] = log.seen(float(match[1]))
    log.heading = ""


def _query_reading(name: str, log: Log, match: Match) -> None:
    readings, value = _card(log).readings, float(match[1])
    if name != "temperature_limit" or name not in readings or 0 < value < readings[name].value:
        readings[name] = log.seen(value)


ROWS.extend(
    (rf"{label}\s*: P?(-?{NUMBER})", functools.partial(_query_reading, name))
    for label, name in _QUERY_READINGS.items()
)


@ROWS.reads(
    r"(SW.Power.Cap|[HS]W.(?:Thermal.|Power.Brake.)?Slowdown|Idle)\s*[:=>]\s*\bActive",
)
def _active_reason(log: Log, match: Match) -> None:
    _slowed(log, " ".join(match[1].replace("_", " ").split()))


@ROWS.reads(r"(?:[HS]W Thermal Slowdown|HW Power Braking) : (\d{1,18}) us\b")
def _counter(log: Log, match: Match) -> None:
    readings, seconds = _card(log).readings, int(match[1]) / 1e6
    if "slowed_seconds" not in readings or seconds > readings["slowed_seconds"].value:
        readings["slowed_seconds"] = log.seen(seconds)


@ROWS.reads(
    r"clocks_(?:throttle|event)_reasons\.\w+",
    r"temperature\.gpu\b",
    r"clocks\.current\.",
    r"utilization\.gpu\b",
)
def _csv_header(log: Log, match: Match) -> None:
    if "--query" not in log.text:
        columns = [cell.split("[")[0].strip() for cell in without_prefix(log.text).split(",")]
        log.follower = functools.partial(_csv_row, columns)


@ROWS.reads(
    r"--query-gpu\b(?:=| )([\w.,]+) --format=csv\S*noheader",
    r"noheader\S* --query-gpu\b(?:=| )([\w.,]+)",
)
def _csv_query(log: Log, match: Match) -> None:
    log.follower = functools.partial(_csv_row, match[1].split(","))


def _csv_row(columns: list[str], log: Log) -> None:
    cells = [cell.strip() for cell in without_prefix(log.text).split(",")]
    if len(cells) != len(columns) or not re.search(r"\d|Active", log.text):
        return
    log.follower = functools.partial(_csv_row, columns)
    card = log.next_card()
    for column, cell in zip(columns, cells, strict=True):
        if column == "name":
            card.name = log.seen(cell[:80])
        elif column in _CSV_READINGS and (number := re.match(rf"P?(-?{NUMBER})", cell)):
            card.readings[_CSV_READINGS[column]] = log.seen(float(number[1]))
        elif "_reasons." in column:
            for reason in _csv_reasons(column.partition(".")[2], cell):
                _slowed(log, reason)


def _csv_reasons(field: str, cell: str) -> list[str]:
    if field == "active" and re.fullmatch(r"0x[0-9a-fA-F]{1,16}", cell):
        return [reason for bit, reason in _SLOWDOWN_BITS.items() if int(cell, 16) & bit]
    named = (reason for reason in _SLOWDOWN_BITS.values() if cell == "Active")
    return [
        reason for reason in named if reason.lower() == field.removeprefix("gpu_").replace("_", " ")
    ]


@ROWS.reads(r"_reasons\.active\s*[:=]\s*(0x[0-9a-f]{1,16})\b")
def _named_mask(log: Log, match: Match) -> None:
    log.next_card()
    for reason in _csv_reasons("active", match[1]):
        _slowed(log, reason)


@ROWS.reads(r"#\s*(?:Date )?(?:Time )?\bgpu pwr .*")
def _dmon_header(log: Log, match: Match) -> None:
    log.follower = functools.partial(_dmon_row, match[0][1:].lower().split())


def _dmon_row(columns: list[str], log: Log) -> None:
    cells = without_prefix(log.text).split()
    is_row = len(cells) == len(columns) and cells[columns.index("gpu")].isdecimal()
    if is_row or "Idx" in cells:
        log.follower = functools.partial(_dmon_row, columns)
    if not is_row:
        return
    card = log.next_card()
    for column, cell in zip(columns, cells, strict=True):
        if column in _DMON_READINGS and cell.isdecimal():
            card.readings[_DMON_READINGS[column]] = log.seen(float(cell))
        elif column == "tviol" and cell.strip("0-"):
            _slowed(log, "SW Thermal Slowdown")
