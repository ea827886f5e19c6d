"""From the lines of a log to the facts of each run in it."""

import functools
from collections.abc import Iterable

from stoker.diagnose.cleaning import pieces, unquoted
from stoker.diagnose.lines import devices, host, loading, nvidia_smi, recoveries, requests
from stoker.diagnose.lines.gpu_messages import GPU_MESSAGES
from stoker.diagnose.lines.log import Handler, Log, Match
from stoker.diagnose.lines.messages import HARMLESS, MESSAGES, SIGNS_OF_A_LOG
from stoker.diagnose.matching import Table, shape_of
from stoker.diagnose.run import Run

# Any text may hold these, so they do not make it a log.
_COMMONPLACE = {"arm", "failure", "gpu-wanted", "gpu-declined", "experts-on-cpu", "gpu-present"}


def read_runs(lines: Iterable[str], file: str) -> list[Run]:
    """Empty if the text is no log. `file` names it in the evidence."""
    log, table, signs = Log(Run(file)), _table(), _signs()
    is_log = False
    for log.number, line in enumerate(lines, 1):
        for log.text in pieces(line):
            if log.follower and log.text:
                follower, log.follower = log.follower, None
                follower(log)
            shape = shape_of(log.text)
            if table.candidates(shape):
                _read(log, table, shape)
            if not is_log and signs.candidates(shape):
                is_log = any(signs.matches(log.text, shape))
    runs = log.runs()
    return runs if is_log or any(map(_has_facts, runs)) else []


def _read(log: Log, table: Table[Handler | None], shape: bytes) -> None:
    log.text = unquoted(log.text)
    for match, handler in table.matches(log.text, shape):
        if handler is None:
            return
        handler(log, match)


def _has_facts(run: Run) -> bool:
    facts = (run.version, run.driver, run.simd, run.backends, run.planned_layers, run.load_seconds)
    return any(facts) or bool(run.cards or run.gpus or run.messages.keys() - _COMMONPLACE)


def _note(meaning: str, log: Log, match: Match) -> None:
    values = {name: value for name, value in match.groupdict().items() if value}
    log.run.note(meaning, log.quote(match), **values)


@functools.cache
def _table() -> Table[Handler | None]:
    """The order counts: a line may open a run, tell of it, and then take back what it told."""
    messages = [
        (pattern, functools.partial(_note, meaning))
        for meaning, patterns in (GPU_MESSAGES | MESSAGES).items()
        for pattern in patterns
    ]
    facts = [row for part in (loading, host, devices, requests, nvidia_smi) for row in part.ROWS]
    return Table([*((pattern, None) for pattern in HARMLESS), *facts, *messages, *recoveries.ROWS])


@functools.cache
def _signs() -> Table[None]:
    return Table((pattern, None) for pattern in SIGNS_OF_A_LOG)
