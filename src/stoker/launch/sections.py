"""Reads what llama-server's router is given: an INI file of presets, and a folder of models.

Both become sections, each a model's name with its flags.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from stoker.engine.info import Engine
from stoker.errors import InputError
from stoker.launch.flags import (
    OWN_FLAGS,
    Flags,
    FlagSpec,
    Option,
    read_flags,
    refuse_unoffered,
    split_words,
)
from stoker.launch.plan import checked
from stoker.launch.sources import KEEP_ALIVE, from_section, grammar
from stoker.models.in_place import find_variants
from stoker.notes import Note
from stoker.settings import parse_switch

Section = Mapping[str, Option | None]
"""Options by their flag's long name. None turns off a switch that has no flag for off."""

EVERY_MODEL = "*"
LOAD_ON_STARTUP = "--load-on-startup"
HIDES_CACHED = "--dedup-cache-models"
_UNNAMED = "default"
_STOP_TIMEOUT = "--stop-timeout"
_SECTION_FLAGS = (
    FlagSpec((KEEP_ALIVE,), hint="DURATION"),
    FlagSpec((LOAD_ON_STARTUP,)),
    FlagSpec((HIDES_CACHED,)),
    FlagSpec((_STOP_TIMEOUT,), hint="SECONDS"),
)
_DESCRIBES_MODEL = ("--model", "--hf-repo", "--hf-file", "--mmproj", "--mmproj-auto", "--alias")
_HEADER = re.compile(r"\[([^\]]+)\]\s*(?:[;#].*)?")
_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")
# As in llama.cpp, a comment may begin anywhere in a value, unless the whole value is in quotes.
_ASSIGNMENT = re.compile(
    rf"([A-Za-z_][\w.-]*)\s*=(\s*(?:{_QUOTED.pattern})\s*|[^;#]*)(?:[;#].*)?", re.ASCII
)
# The engine gives double quotes a meaning in these: as CSV, or as part of the text to find.
_KEEP_DOUBLE_QUOTES = (
    *("--lora", "--lora-scaled", "--control-vector", "--control-vector-scaled", "--override-kv"),
    *("--reverse-prompt", "--dry-sequence-breaker"),
)
_DRAFT_HEADS = ("mtp-", "dspark-", "dflash-")


def parse_sections(text: str, source: str, engine: Engine) -> tuple[dict[str, Section], list[Note]]:
    """Returns an INI file's sections, checked against the engine, and notes on what is unused."""
    engine_flags = read_flags(engine.help)
    flags = Flags([*grammar(engine_flags), *_SECTION_FLAGS])
    sections: dict[str, dict[str, Option | None]] = {}
    name, notes = _UNNAMED, []
    lines = [line.strip() for line in re.split(r"\r\n?|\n", text)]
    _refuse_unclear_case(lines, source, flags)
    for number, line in enumerate(lines, 1):
        place = f"{source}, line {number}"
        if (header := _HEADER.fullmatch(line)) and (name := header[1].strip()):
            if name in sections:
                notes.append(_unused(f"{place}: [{name}] replaces the earlier one of that name."))
            sections[name] = {}
        elif (assignment := _ASSIGNMENT.fullmatch(line)) and assignment[1].lower() != "version":
            key, value = assignment[1], assignment[2].strip()
            flag, option = _read_key(key, value, place, flags)
            if flag == _STOP_TIMEOUT or (flag in OWN_FLAGS and flag not in _DESCRIBES_MODEL):
                notes.append(_unused(f"{place}: {key} has no effect in a section."))
                continue
            if option:
                refuse_unoffered([option], engine_flags)
                checked(from_section(for_engine({flag: option}), engine_flags), engine)
            sections.setdefault(name, {})[flag] = option
        elif line and not assignment and not line.startswith((";", "#")):
            raise InputError(f"{place} is {line[:80]!r}. Write [MODEL] or `key = value`.")
    return dict(sections), notes


def folder_sections(folder: Path) -> dict[str, Section]:
    """Returns a section for each GGUF in the folder, and for each subfolder that holds a model."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check --models-dir.") from error
    files = (
        folder / variant.weights[0] for path in paths for variant in find_variants([path.name])
    )
    sections = {path.stem: _of_files(model=path) for path in files if path.is_file()}
    return sections | dict(_subfolder_sections(paths))


def for_engine(section: Section) -> list[Option]:
    """Returns the options that make a model's config, and not those that find or list it."""
    others = (*_DESCRIBES_MODEL, LOAD_ON_STARTUP, HIDES_CACHED)
    return [option for flag, option in section.items() if option and flag not in others]


def _read_key(key: str, value: str, place: str, flags: Flags) -> tuple[str, Option | None]:
    flag, spelling = _find_flag(key, place, flags)
    is_meant = value.startswith('"') and any(name in _KEEP_DOUBLE_QUOTES for name in flag.names)
    if _QUOTED.fullmatch(value) and not is_meant:
        value = value[1:-1]
    name = flag.names[-1]
    option = Option(spelling, (), place)
    if flag.arity:
        values = tuple(split_words(value)) if flag.arity > 1 else (value,)
        if not value or len(values) != flag.arity:
            raise InputError(f"{place}: {key} needs a value. Write {key} = {flag.hint}.")
        return name, replace(option, values=values)
    try:
        is_on = parse_switch(value) != (spelling in flag.negations)
    except ValueError:
        raise InputError(f"{place}: {key} is {value!r}. Give true or false.") from None
    names = flag.names if is_on else flag.negations
    return name, replace(option, flag=names[-1]) if names else None


def _refuse_unclear_case(lines: list[str], source: str, flags: Flags) -> None:
    """Where other keys have capitals that mean nothing, `C` may as well be meant for `c`."""
    known = _keys_of(flags)
    keys = {n: m[1] for n, line in enumerate(lines, 1) if (m := _ASSIGNMENT.fullmatch(line))}
    capitalised = {n: key for n, key in keys.items() if not key.islower() and key.lower() in known}
    if all(key in known for key in capitalised.values()):
        return
    for number, key in capitalised.items():
        if key in known:
            place = f"{source}, line {number}"
            names = (_find_flag(each, place, flags)[0].names[-1][2:] for each in (key.lower(), key))
            raise InputError(
                f"{place}: {key} may be {key.lower()} in capitals, like other keys there. "
                f"Write {' or '.join(names)}."
            )


def _keys_of(flags: Flags) -> set[str]:
    return {name.lstrip("-") for flag in flags for name in (*flag.spellings, flag.variable or "")}


def _find_flag(key: str, place: str, flags: Flags) -> tuple[FlagSpec, str]:
    """Returns the flag that a key names, without its dashes or by its variable, and its spelling.

    Case counts only where it tells two flags apart, as it does `-c` and `-C`.
    """
    alike = sorted(name for name in _keys_of(flags) if name.lower() == key.lower())
    meant = alike[0] if len(alike) == 1 else key
    spelling = next((name for name in (f"--{meant}", f"-{meant}") if name in flags), "")
    if flag := flags.get(spelling) or next((f for f in flags if f.variable == meant), None):
        return flag, spelling or flag.names[-1]
    nearest = " or ".join(alike) or flags.nearest(f"--{key.lower().replace('_', '-')}")
    advice = f"Did you mean {nearest.lstrip('-')}?" if nearest else "Remove it."
    raise InputError(f"{place}: {key} is no flag of llama-server's. {advice}")


def _subfolder_sections(paths: list[Path]) -> Iterator[tuple[str, Section]]:
    for folder in (path for path in paths if not path.name.startswith(".")):
        names = sorted(path.name for path in folder.glob("*.gguf"))
        if variant := next(iter(find_variants(names)), None):
            draft = next((folder / name for name in names if name.startswith(_DRAFT_HEADS)), None)
            projector = folder / variant.projector if variant.projector else None
            yield folder.name, _of_files(folder / variant.weights[0], projector, draft)


def _of_files(model: Path, projector: Path | None = None, draft: Path | None = None) -> Section:
    files = {"--model": model, "--mmproj": projector, "--model-draft": draft}
    return {flag: Option(flag, (str(path),)) for flag, path in files.items() if path}


def _unused(text: str) -> Note:
    return Note("flag-without-effect", text, "warning")
