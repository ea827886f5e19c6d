"""The table of rocm-smi, whose columns differ by version but whose units do not.

amd-smi's THROTTLE_STATUS is not read: some cards report THROTTLED at all times.
"""

from stoker.doctor.patterns.log import Log, Match, Rows
from stoker.doctor.run import NUMBER

ROWS = Rows()


@ROWS.reads(
    rf"\s(?P<temperature>{NUMBER})(?:°C|c) .*\s(?P<clock>\d{{1,4}})Mhz \d+Mhz .*"
    r"\d% (?P<use>\d{1,3})%$"
)
def _readings(log: Log, match: Match) -> None:
    readings = log.next_card().readings
    for name, value in match.groupdict().items():
        readings[name] = log.seen(float(value))
