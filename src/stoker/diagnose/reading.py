"""From the lines of a log to the facts of each run in it."""

import functools
from collections.abc import Iterable

from stoker.diagnose.cleaning import pieces, unquoted
from stoker.diagnose.lines import devices, host, loading, nvidia_smi, recoveries, requests
from stoker.diagnose.lines.gpu_messages import GPU_MESSAGES
from stoker.diagnose.lines.log import Handler, Log, Match
from stoker.diagnose.lines.messages import HARMLESS, MESSAGES, SIGNS_OF_A_LOG
from stoker.diagnose.matching import Step, Table, form_of
from stoker.diagnose.run import Run

# Any text may hold these, so they do not make it a log.
_COMMONPLACE = {"arm", "failure", "gpu-wanted", "gpu-declined", "experts-on-cpu", "gpu-present"}
_REMEMBERED_FORMS = 30_000

# Where the line begins to quote a conversation, and what to try on the part before.
_Plan = tuple[int, tuple[Step[Handler], ...]]


def read_runs(lines: Iterable[str], file: str) -> list[Run]:
    """Empty if the text is no log. `file` names it in the evidence."""
    reader = _Reader(file)
    log, silent = reader.log, set[int]()
    for number, line in enumerate(lines, 1):
        if (form := form_of(line)) in silent and not log.follower:
            continue
        log.number = number
        if not reader.read(line, form):
            if len(silent) >= _REMEMBERED_FORMS:
                silent.clear()
            silent.add(form)
    runs = log.runs()
    return runs if reader.has_seen_log or any(map(_has_facts, runs)) else []


class _Reader:
    """A long log repeats a few thousand forms of line, so each form is studied once."""

    def __init__(self, file: str) -> None:
        self.log = Log(Run(file))
        self.has_seen_log = False
        self._plans: dict[int, _Plan] = {}

    def read(self, line: str, form: int) -> bool:
        """Whether a line of this form can say anything."""
        log, can_speak = self.log, False
        for text in pieces(line):
            if log.follower and text:
                log.text, follower, log.follower = text, log.follower, None
                follower(log)
            key = form if text is line else form_of(text)
            end, steps = self._plans.get(key) or self._study(text, key)
            log.text = text = text[:end]
            for find, start, handler in steps:
                can_speak = True
                if match := find(text, start):
                    handler(log, match)
        return can_speak

    def _study(self, text: str, form: int) -> _Plan:
        if len(self._plans) >= _REMEMBERED_FORMS:
            self._plans.clear()
        self.has_seen_log = self.has_seen_log or any(_signs().steps(text))
        own = unquoted(text)
        plan = self._plans[form] = len(own), tuple(_table().steps(own))
        return plan


def _has_facts(run: Run) -> bool:
    facts = (run.version, run.driver, run.simd, run.backends, run.planned_layers, run.load_seconds)
    return any(facts) or bool(run.cards or run.gpus or run.messages.keys() - _COMMONPLACE)


def _note(meaning: str, log: Log, match: Match) -> None:
    values = {name: value for name, value in match.groupdict().items() if value}
    log.note(meaning, match, **values)


@functools.cache
def _table() -> Table[Handler]:
    """The order counts: a line may open a run, tell of it, and then take back what it told."""
    messages = [
        (pattern, functools.partial(_note, meaning))
        for meaning, patterns in (GPU_MESSAGES | MESSAGES).items()
        for pattern in patterns
    ]
    facts = [row for part in (loading, host, devices, requests, nvidia_smi) for row in part.ROWS]
    return Table([*((pattern, None) for pattern in HARMLESS), *facts, *messages, *recoveries.ROWS])


@functools.cache
def _signs() -> Table[bool]:
    return Table((pattern, True) for pattern in SIGNS_OF_A_LOG)
