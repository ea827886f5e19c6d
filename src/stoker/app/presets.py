"""A preset file, with the files that it names found, and its EXTRA_ARGS read as flags."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from stoker.errors import InputError, NotFoundError
from stoker.facts.reports import Note
from stoker.files import read_text
from stoker.launch.flags import Flags, Option
from stoker.launch.preset.keys import Preset
from stoker.launch.preset.text import parse_preset
from stoker.launch.server_flags import OWN_FLAGS, beneath
from stoker.launch.sources import parse_extra_args
from stoker.settings import Settings
from stoker.store import Store

_MAX_BYTES = 64 * 1024
_FILE_KEYS = ("MODEL", "MMPROJ", "MODEL_DRAFT")
_SERVER_FLAGS = {
    "MODEL": "--model",
    "MMPROJ": "--mmproj",
    "HOST": "--host",
    "PORT": "--port",
    "API_KEY": "--api-key",
}


@dataclass(frozen=True)
class PresetFile:
    keys: Preset = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    folder: Path = Path()


NO_PRESET = PresetFile()


def take_option(words: Sequence[str], flag: str, hint: str) -> tuple[list[str], str | None]:
    """The other words, and the last value of a flag that llama-server does not have."""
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
    """`value` is a file, or the name of a stored model that has a projector."""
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
    """BIN is often a path inside Loki's container, so a missing one is no error."""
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
