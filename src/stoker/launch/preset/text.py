"""Presets as people write them: a file of `KEY=value` lines, or such words on a command line."""

import re
from collections.abc import Iterable

from stoker.errors import InputError
from stoker.facts.reports import Note
from stoker.launch.preset import keys
from stoker.launch.preset.keys import Preset

MAX_KEYS = 256
_EXTERNAL = "EXTERNAL"
_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")
_COMMENT = re.compile(r"\s#(\s|$)")


def parse_preset(text: str, source: str) -> tuple[dict[str, str], list[Note]]:
    """The keys that have a usable value, and a note for each line that is passed over."""
    entries: dict[str, tuple[str, str]] = {}
    notes = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        place = f"{source}, line {number}"
        if not line or line.startswith("#"):
            continue
        if "=" in line:
            name, value = _split(re.sub(r"(?i)^export\s+", "", line))
            entries[name] = place, value
        else:
            notes.append(
                Note("preset-line-skipped", f"{place} is skipped. Write KEY=value.", "warning")
            )
    _check_is_local_preset(entries, bool(notes), source)
    if len(entries) > MAX_KEYS:
        raise InputError(f"{source} is over the limit of {MAX_KEYS} keys. Check the path.")
    preset = {}
    for name, (place, value) in entries.items():
        if name in keys.ASSISTANT_KEYS or name.startswith(_EXTERNAL):
            continue
        if name not in keys.KEYS:
            notes.append(
                Note("preset-unknown-key", f"{place}: {keys.unknown_key(name)}", "warning")
            )
        elif not (fault := _fault(name, value)):
            preset[name] = keys.tidy_value(name, _unquoted(value))
        elif name in keys.FORGIVING_KEYS:
            notes.append(Note("preset-bad-value", f"{place} is skipped: {fault}", "warning"))
        else:
            raise InputError(f"{place}: {fault}")
    if not text.strip():
        notes.append(
            Note("preset-empty", f"{source} is empty. Check that it was saved.", "warning")
        )
    return {name: value for name, value in preset.items() if value}, notes


def _fault(name: str, written: str) -> str | None:
    """The format has no trailing comments, so one would silently become part of a path or key."""
    if _has_comment(written):
        return f"{name} is followed by a comment. Put it on a line of its own, or quote the value."
    return keys.value_fault(name, keys.tidy_value(name, _unquoted(written)))


def _check_is_local_preset(
    entries: dict[str, tuple[str, str]], has_other_lines: bool, source: str
) -> None:
    place, external = entries.get(_EXTERNAL, ("", ""))
    if _unquoted(external).strip().lower() in keys.ON:
        raise InputError(
            f"{place}: EXTERNAL marks a remote API, and stoker runs models on this machine. "
            "Point your client at that API, or use a preset with a MODEL."
        )
    if has_other_lines and not entries.keys() & keys.KEYS.keys():
        raise InputError(f"{source} is not a preset. Give a file of lines such as CTX=8192.")


def parse_assignments(words: Iterable[str]) -> dict[str, str]:
    """Forgives nothing, since whoever typed them is there to correct them."""
    preset = {}
    for word in words:
        if "=" not in word:
            raise InputError(f"Expected KEY=VALUE, found {word!r}. Write it as in CTX=8192.")
        name, value = _split(word)
        if name not in keys.KEYS:
            raise InputError(keys.unknown_key(name))
        preset[name] = keys.tidy_value(name, value)
        if fault := keys.value_fault(name, preset[name]):
            raise InputError(fault)
    return preset


def format_preset(preset: Preset) -> str:
    return "\n".join(f"{name}={_written(value)}" for name, value in preset.items())


def _written(value: str) -> str:
    """Reading takes one pair of outer quotes away, so a value that has its own gets another."""
    return f'"{value}"' if _unquoted(value) != value or _has_comment(value) else value


def _has_comment(written: str) -> bool:
    return _unquoted(written) == written and bool(_COMMENT.search(_QUOTED.sub("", written)))


def _split(assignment: str) -> tuple[str, str]:
    name, _, value = assignment.partition("=")
    return name.strip().upper(), value.strip()


def _unquoted(value: str) -> str:
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
    return value[1:-1] if is_quoted else value
