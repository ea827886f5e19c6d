"""The flags that a llama-server takes, read from its --help."""

import difflib
import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_HELP_COLUMN = 40
_ENTRY = re.compile(r"^-(?!----).*(?:\n(?:[ \t].*)?$)*", re.MULTILINE)
_NAMES = re.compile(r"-[^\s,]+(?:,\s+-[^\s,]+)*")
_VARIABLE = re.compile(r"\(env: (\w+)\)")
_TWO_VALUES = re.compile(r"[A-Z]+ [A-Z]+")
# Such a flag is still listed, but only to fail with the name of its successor.
_REMOVED = re.compile(r"argument\s+has\s+been\s+removed")


@dataclass(frozen=True)
class Flag:
    names: tuple[str, ...]
    negations: tuple[str, ...] = ()
    hint: str = ""
    """The placeholder for its value; a switch has none."""
    variable: str | None = None
    description: str = ""

    @property
    def arity(self) -> int:
        if not self.hint:
            return 0
        return 2 if _TWO_VALUES.fullmatch(self.hint) else 1


class Flags:
    """Where two flags share a name, the later one has it."""

    def __init__(self, flags: Iterable[Flag]) -> None:
        self._by_name = {name: flag for flag in flags for name in flag.names + flag.negations}

    def __iter__(self) -> Iterator[Flag]:
        return iter(dict.fromkeys(self._by_name.values()))

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def __bool__(self) -> bool:
        return bool(self._by_name)

    def get(self, name: str) -> Flag | None:
        return self._by_name.get(name)

    def spellings(self, name: str) -> tuple[str, ...]:
        """Every name that sets the same thing, negations included."""
        flag = self.get(name)
        return flag.names + flag.negations if flag else (name,)

    def nearest(self, name: str) -> str | None:
        return next(iter(difflib.get_close_matches(name, self._by_name, n=1, cutoff=0.75)), None)


@functools.lru_cache(maxsize=8)
def read_flags(help_text: str) -> Flags:
    entries = _ENTRY.findall(help_text.replace("\r", ""))
    return Flags(flag for entry in entries if (flag := _read_entry(entry)))


def _read_entry(entry: str) -> Flag | None:
    line = entry.partition("\n")[0]
    shares_line_with_text = line[_HELP_COLUMN - 3 : _HELP_COLUMN].isspace()
    head = line[:_HELP_COLUMN] if shares_line_with_text else line
    listed = _NAMES.match(head)
    if not listed or _REMOVED.search(entry):
        return None
    names = tuple(name.strip() for name in listed[0].split(","))
    split = _first_negation(names)
    variable = _VARIABLE.search(entry)
    return Flag(
        names=names[:split],
        negations=names[split:],
        hint=head[listed.end() :].strip(),
        variable=variable[1] if variable else None,
        description=" ".join(entry[len(head) :].split()),
    )


def _first_negation(names: tuple[str, ...]) -> int:
    """Negations come last, their short forms first: `--repack, -nr, --no-repack`."""
    index = next((i for i, name in enumerate(names) if name.startswith("--no-")), None)
    if index is None:
        return len(names)
    while index and not names[index - 1].startswith("--"):
        index -= 1
    return index or len(names)
