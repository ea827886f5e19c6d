"""Reads presets as people write them: a file of `KEY=value` lines, or such words in a command."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from stoker.errors import InputError, NotFoundError
from stoker.files import read_text
from stoker.launch.flags import OWN_FLAGS, Flags, Option, beneath
from stoker.launch.preset import keys
from stoker.launch.preset.inputs import warning
from stoker.launch.preset.keys import Preset
from stoker.launch.sources import parse_extra_args
from stoker.models.store import Store
from stoker.notes import Note
from stoker.settings import Settings

MAX_KEYS = 256
_EXTERNAL = "EXTERNAL"
_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")
_COMMENT = re.compile(r"\s#(\s|$)")
_MAX_BYTES = 64 * 1024
_FILE_KEYS = ("MODEL", "MMPROJ", "MODEL_DRAFT")
_SERVER_FLAGS = {
    "MODEL": "--model",
    "MMPROJ": "--mmproj",
    "HOST": "--host",
    "PORT": "--port",
    "API_KEY": "--api-key",
}


def parse_preset(text: str, source: str) -> tuple[dict[str, str], list[Note]]:
    """Returns the keys with a usable value, and a note for each line that is passed over."""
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
            notes.append(warning("preset-line-skipped", f"{place} is skipped. Write KEY=value."))
    _check_is_local_preset(entries, bool(notes), source)
    if len(entries) > MAX_KEYS:
        raise InputError(f"{source} is over the limit of {MAX_KEYS} keys. Check the path.")
    preset = {}
    for name, (place, value) in entries.items():
        if name in keys.ASSISTANT_KEYS or name.startswith(_EXTERNAL):
            continue
        if name not in keys.KEYS:
            notes.append(warning("preset-unknown-key", f"{place}: {keys.unknown_key(name)}"))
        elif not (fault := _fault(name, value)):
            preset[name] = keys.tidy_value(name, _unquoted(value))
        elif name in keys.FORGIVING_KEYS:
            notes.append(warning("preset-bad-value", f"{place} is skipped: {fault}"))
        else:
            raise InputError(f"{place}: {fault}")
    if not text.strip():
        notes.append(warning("preset-empty", f"{source} is empty. Check that it was saved."))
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
    """Reads typed `KEY=VALUE` words. Unlike in a file, every fault is an error."""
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


@dataclass(frozen=True)
class PresetFile:
    keys: Preset = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    folder: Path = Path()


NO_PRESET = PresetFile()


def take_option(words: Sequence[str], flag: str, hint: str) -> tuple[list[str], str | None]:
    """Returns the other words, and the last value of a flag that llama-server does not have."""
    others, value = [], None
    remaining = iter(words)
    for word in remaining:
        name, equals, attached = word.partition("=")
        if name != flag:
            others.append(word)
        elif not (value := attached if equals else next(remaining, "")):
            raise InputError(f"{flag} needs a value. Write {flag} {hint}.")
    return others, value


def read_preset(name: str | None) -> PresetFile:
    if name is None:
        return NO_PRESET
    path = _expanded(name)
    keys, notes = parse_preset(read_text(path, _MAX_BYTES), name)
    folder = path.absolute().parent
    # Loki keeps `models` beside `presets`.
    return PresetFile(locate_files(keys, folder, folder.parent / "models"), tuple(notes), folder)


def locate_files(keys: Preset, *folders: Path) -> dict[str, str]:
    """Makes paths absolute. What is in no folder, nor in the working one, may be a stored name."""
    located = dict(keys)
    for name in filter(keys.get, _FILE_KEYS):
        candidates = (folder / _expanded(keys[name]) for folder in (*folders, Path.cwd()))
        # A bare word is a stored name, even where a folder has that name.
        is_there = os.path.exists if Path(keys[name]).name != keys[name] else os.path.isfile
        located[name] = str(next(filter(is_there, candidates), keys[name]))
    return located


def _expanded(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 - it leaves an unknown ~user be


def find_projector(value: str, settings: Settings) -> Path:
    """Returns the file that `value` names, or the projector of the stored model of that name."""
    if os.path.lexists(path := _expanded(value)):
        return path.absolute()
    try:
        projector = Store(settings.paths).find(value).projector
    except NotFoundError:
        projector = None
    if projector is None:
        raise InputError(
            f"The projector {value} is neither a file nor a stored model's. Check the path."
        )
    return projector


def with_preset_engine(settings: Settings, preset: PresetFile) -> tuple[Settings, PresetFile]:
    """Makes BIN the engine. It is often a path in Loki's container, so it may be missing."""
    name = preset.keys.get("BIN")
    if not name:
        return settings, preset
    if program := shutil.which(str(preset.folder / _expanded(name))) or shutil.which(name):
        return replace(settings, engine=str(Path(program).absolute())), preset
    text = f"BIN={name} is not a program on this machine, so stoker's engine is used."
    return settings, replace(preset, notes=(*preset.notes, Note("preset-bin-missing", text)))


def server_options(keys: Preset, engine_flags: Flags) -> list[Option]:
    """Returns what a preset says of the server itself, as the flags of `stoker serve`."""
    extra = [option for option in parse_extra_args(keys, engine_flags) if option.flag in OWN_FLAGS]
    options = [
        Option(flag, (keys[name],), f"the preset's {name}")
        for name, flag in _SERVER_FLAGS.items()
        if name in keys
    ]
    return [*beneath(options, extra), *extra]
