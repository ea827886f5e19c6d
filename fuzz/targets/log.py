"""Any log gets a diagnosis that quotes its own lines, and does not differ from itself."""

import msgspec

from fuzz.mutators import text_mutator
from fuzz.target import TESTS, Target, scratch
from stoker.doctor.diagnosis import compare, diagnose
from stoker.doctor.reading import read_log, read_runs

_SEEDS = [
    section.partition(b"\n")[2]
    for path in sorted(TESTS.glob("doctor/logs/*.txt"))
    for section in path.read_bytes().split(b"\n=== ")[1:]
]
_WORDS = ['{"log":"', '"}', "\x1b[0m", "&#10;", "&#x0;", "\\n", "\r", "<br>", "ollama[7]: ", "N/A"]
_WORDS += [" MiB", " GiB", " ms", "%", "CUDA1", "nan", "inf", *".,:-/"]
_USUAL = read_runs(max(_SEEDS, key=len).decode().split("\n"), "usual.log")


def _check(data: bytes) -> None:
    runs = read_log(str(scratch("server.log", data)))
    diagnosis = diagnose(runs)
    assert diagnosis.summary
    for finding in diagnosis.findings:
        assert finding.evidence
        assert all(0 < quote.line <= data.count(b"\n") + 1 for quote in finding.evidence)
    assert not compare(runs, runs).changes
    msgspec.json.encode([diagnosis, compare(_USUAL, runs), compare(runs, _USUAL)])


TARGET = Target(_check, _SEEDS, _WORDS, text_mutator(_SEEDS, _WORDS))
