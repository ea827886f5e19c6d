"""A Modelfile's engine flags and preset keys, as the settings of its model."""

import difflib
import functools
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from stoker.app.model_settings import checked_settings
from stoker.app.presets import locate_files
from stoker.engine import Engines
from stoker.errors import InputError
from stoker.facts.options import suggest_option
from stoker.facts.reports import Note
from stoker.launch.flags import Flags, read_flags, split_words
from stoker.launch.preset.keys import MODEL_KEYS
from stoker.launch.preset.text import parse_assignments
from stoker.launch.sources import grammar
from stoker.prompt.modelfile import Statement
from stoker.settings import Settings
from stoker.settings.values import parse_switch

_FLAGS_KEY = "EXTRA_ARGS"
_ASSIGNMENT = re.compile(r"([^\s=]*)\s*=?\s*(.*)")


def read_settings(
    statements: Sequence[Statement], folder: Path, settings: Settings
) -> tuple[dict[str, str], list[Note]]:
    """Flags add up; of two values for a key the later counts. Files are sought from `folder`."""
    engine_flags = functools.cache(lambda: grammar(read_flags(Engines(settings).current().help)))
    keys: dict[str, str] = {}
    notes: list[Note] = []
    for statement in statements:
        try:
            given = parse_assignments([_assignment(statement, folder, engine_flags)])
            checked, remarks = checked_settings(locate_files(given, folder), settings)
        except InputError as error:
            raise statement.error(str(error)) from error
        if _FLAGS_KEY in checked:
            checked[_FLAGS_KEY] = f"{keys.get(_FLAGS_KEY, '')} {checked[_FLAGS_KEY]}".strip()
        keys |= checked
        notes += (statement.warning(note.code, note.text) for note in remarks)
    return keys, notes


def _assignment(statement: Statement, folder: Path, engine_flags: Callable[[], Flags]) -> str:
    if statement.keyword == "PRESET":
        match = _ASSIGNMENT.match(statement.value.strip())
        assert match is not None
        is_quoted = re.fullmatch(r'"[^"]*"', match[2])
        return f"{match[1]}={match[2][1:-1] if is_quoted else match[2]}"
    if statement.keyword == "FLAGS":
        words = split_words(statement.value)
    elif statement.name.upper() in MODEL_KEYS:
        return f"{statement.name}={statement.value}"
    else:
        words = _as_flag(statement.name, statement.value, engine_flags())
    # The engine starts in another folder.
    anchored = (str(folder / word) if word.startswith(("./", "../")) else word for word in words)
    return f"{_FLAGS_KEY}={shlex.join(anchored)}"


def _as_flag(name: str, value: str, flags: Flags) -> list[str]:
    spelling = name if name.startswith("-") else f"--{name.lower().replace('_', '-')}"
    flag = flags.get(spelling)
    if flag is None:
        raise InputError(_unknown(name, spelling, flags))
    if flag.arity:
        return [spelling, *([value] if flag.arity == 1 else split_words(value))]
    try:
        if not value or parse_switch(value):
            return [spelling]
    except ValueError:
        raise InputError(f"{name} is {value[:80]!r}. Give true or false.") from None
    return list((flag.names if spelling in flag.negations else flag.negations)[-1:])


def _unknown(name: str, spelling: str, flags: Flags) -> str:
    keys = difflib.get_close_matches(name[:80].upper(), MODEL_KEYS, 1, 0.8)
    meant = suggest_option(name) or next(iter(keys), None) or flags.nearest(spelling[:80])
    advice = f"Did you mean {meant}?" if meant else "Give an option, a preset key or a flag's name."
    return f"unknown parameter {name[:80]!r}. {advice}"
