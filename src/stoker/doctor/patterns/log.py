"""What the patterns' handlers share: the state of the log being read, and parsers of its values."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import TypeVar

from stoker.doctor.findings import Evidence
from stoker.doctor.run import MOST_QUOTES, Fact, GpuReport, Run

T = TypeVar("T")
Match = re.Match[str]
Handler = Callable[["LogState", Match], None]

_LONGEST_QUOTE = 600
_MOST_GPU_REPORTS = 64
_RECENT_RUNS = 200
_EARLIER_RUNS = 500

NUMBER = r"\d{1,15}(?:\.\d+)?"
DURATION = rf"(?:{NUMBER}(?:h|ms|m|s|[µμun]s)){{1,3}}"
SIZE = rf"{NUMBER}\s*[KMGT]?i?B"

_PART = re.compile(rf"({NUMBER})\s*(\D+)")
_SECONDS = {"h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_JOURNAL_STAMP = re.compile(r"([A-Z][a-z]{2}) +(\d\d?) (\d\d:\d\d:\d\d)")
_UPTIME = re.compile(r"(?<![\d.])(\d{1,6})\.(\d\d\.\d{3})\.\d{3} [DIWET] ")
_MONTHS = "JanFebMarAprMayJunJulAugSepOctNovDec"
_STAMP = re.compile(r"(\d{4})[-/](\d\d)[-/](\d\d)(?:T| - | )(\d\d):(\d\d):(\d\d)")


@dataclass(slots=True)
class LogState:
    """The current line and run, the earlier runs, and what the next lines may need."""

    run: Run
    number: int = 0
    text: str = ""
    heading: str = ""
    """The section of `nvidia-smi -q` that is open."""
    next_line_handler: Callable[["LogState"], None] | None = None
    """Reads the next line, which means nothing without this one. It may empty `text` to drop it."""
    prompt_tokens: int = 0
    """The size of the last prompt whose reused part is known too."""
    new_tokens: int = 0
    """The size of the prompt that is being prefilled."""
    reused: int | None = None
    held_tokens: int = 0
    """The size of the last finished request, with its answer."""
    evaluated: tuple[int, int] = (0, 0)
    """The tokens of the last timed request: of its prompt, and of its answer."""
    is_counted: bool = False
    """Whether the lines so far have shown how much of this request's prompt was reused."""
    load_began: float | None = None
    first_progress: tuple[float, float] | None = None
    """When a load first told how far it had come, and the share that it told."""
    _postponed: dict[Handler, tuple[int, Match]] = field(default_factory=dict)
    _recent: list[Run] = field(default_factory=list)
    _earlier: dict[object, Run] = field(default_factory=dict)

    def quote(self, match: Match | None = None) -> Evidence:
        is_late = match is not None and match.start() > _LONGEST_QUOTE // 2
        start = match.start() - 100 if match and is_late and len(self.text) > _LONGEST_QUOTE else 0
        return Evidence(self.run.file, self.number, self.text[start : start + _LONGEST_QUOTE])

    def fact(self, value: T) -> Fact[T]:
        return Fact(value, Evidence(self.run.file, self.number, self.text[:_LONGEST_QUOTE]))

    def note(self, meaning: str, match: Match | None = None, **values: str) -> None:
        message = self.run.messages.get(meaning)
        if message and len(message.quotes) >= MOST_QUOTES and not values:
            message.count += 1
        else:
            self.run.note(meaning, self.quote(match), **values)

    def postpone(self, handler: Handler, match: Match) -> None:
        """Handles only a run's last such line, for lines that may come a million times."""
        self._postponed[handler] = self.number, match

    def _catch_up(self) -> None:
        place = self.number, self.text
        for handler, (number, match) in self._postponed.items():
            self.number, self.text = number, match.string
            handler(self, match)
        self.number, self.text = place
        self._postponed.clear()

    def next_gpu_report(self) -> GpuReport:
        reports = self.run.gpu_reports
        if len(reports) >= _MOST_GPU_REPORTS:  # Of a long watch, the slowed samples are kept.
            reports.pop(next((at for at, report in enumerate(reports) if not report.slowdowns), -1))
        reports.append(GpuReport())
        return reports[-1]

    def open_run(self) -> None:
        """Begins another run if this one is past the start of its load."""
        if self.run.says("loading", "ready", "failure") and not self.run.says("discovering"):
            self.next_run()

    def next_run(self) -> None:
        self._catch_up()
        old = self.run
        self._recent.append(old)
        self.run = Run(old.file, version=old.version, gpus=old.gpus.copy(), cores=old.cores)
        self.prompt_tokens = self.new_tokens = self.held_tokens = 0
        self.reused = self.load_began = self.first_progress = None
        if len(self._recent) > _RECENT_RUNS:  # Memory is bounded: one run of each kind is kept.
            oldest = self._recent.pop(0)
            if len(self._earlier) < _EARLIER_RUNS:
                self._earlier.setdefault(_kind(oldest), oldest)

    def runs(self) -> list[Run]:
        self._catch_up()
        return [*self._earlier.values(), *self._recent, self.run]


class Patterns(list[tuple[str, Handler]]):
    """Patterns with their handlers, in the order in which they are tried."""

    def on(self, *patterns: str) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            self.extend((pattern, handler) for pattern in patterns)
            return handler

        return register


def seconds(duration: str) -> float:
    """Parses a duration in Go's form, such as 1m30.5s."""
    return sum(float(n) * _SECONDS.get(unit, 0.0) for n, unit in _PART.findall(duration))


def size_in_bytes(size: str) -> int:
    number, unit = _PART.findall(size)[0]
    return round(float(number) * (1 << 10 * "BKMGT".index(unit[0].upper())))


def timestamp(line: str) -> float | None:
    """Returns the line's outermost time stamp in seconds. Only differences have a meaning."""
    try:
        if (stamp := _JOURNAL_STAMP.match(line)) and stamp[1] in _MONTHS:
            month = _MONTHS.index(stamp[1]) // 3 + 1
            time = datetime.fromisoformat(f"2024-{month:02}-{stamp[2]:0>2}T{stamp[3]}")
        elif stamp := _STAMP.search(line):
            time = datetime.fromisoformat("{}-{}-{}T{}:{}:{}".format(*stamp.groups()))
        else:
            return 60 * int(up[1]) + float(up[2]) if (up := _UPTIME.search(line)) else None
    except ValueError:
        return None
    return (time - datetime.min).total_seconds()


def _kind(run: Run) -> object:
    facts = (run.layers, run.planned_layers, run.splits, run.simd, run.backends, run.threads)
    return (
        frozenset(run.messages),
        tuple(fact and fact.value for fact in facts),
        tuple(gpu.name for gpu in run.used_gpus),
        tuple(bool(report.slowdowns) for report in run.gpu_reports),
        run.load_seconds and run.load_seconds.value // 60,
    )
