"""Reads a Modelfile from disk, finds the files that it names, and checks its engine settings."""

import difflib
import functools
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from stoker.engine.registry import Engines
from stoker.errors import InputError
from stoker.fetch.create import Creation
from stoker.fetch.pull import looks_like_path
from stoker.fetch.settings import checked_settings
from stoker.files import decode_text, read_text
from stoker.gguf.model import find_shards
from stoker.launch.flags import Flags, read_flags, split_words
from stoker.launch.preset.file import locate_files, parse_assignments
from stoker.launch.preset.keys import MODEL_KEYS
from stoker.launch.sources import grammar
from stoker.models.in_place import has_safetensors, list_files, open_folder
from stoker.models.model import suggest_option
from stoker.models.names import parse_name
from stoker.models.store import Store
from stoker.notes import Note
from stoker.settings import Settings, parse_switch
from stoker.templates.modelfile import Statement, parse_modelfile
from stoker.units import MIB, format_bytes

_FLAGS_KEY = "EXTRA_ARGS"
_ASSIGNMENT = re.compile(r"([^\s=]*)\s*=?\s*(.*)")
_MAX_BYTES = 4 * MIB
_DEFAULT_NAMES = ("Modelfile", "modelfile", "Modelfile.txt")


def read_creation(path: Path | None, settings: Settings) -> tuple[Creation, list[Note]]:
    text, source, folder = _read(path)
    modelfile = parse_modelfile(text, source)
    base = None
    files: dict[str, dict[str, Path]] = {"FROM": {}, "ADAPTER": {}, "DRAFT": {}}
    for statement in modelfile.files:
        try:
            if found := _files(statement, folder, Store(settings.paths)):
                _add(files[statement.keyword], found)
            else:
                parse_name(statement.value)
                base = statement.value
        except InputError as error:
            raise statement.error(str(error)) from error
    keys, notes = read_settings(modelfile.engine_settings, folder, settings)
    creation = Creation(
        base=base,
        files=files["FROM"],
        adapters=files["ADAPTER"],
        draft_files=files["DRAFT"],
        instructions=modelfile.instructions,
        settings=keys,
    )
    return creation, [*modelfile.notes, *notes]


def read_settings(
    statements: Sequence[Statement], folder: Path, settings: Settings
) -> tuple[dict[str, str], list[Note]]:
    """Turns flags and preset keys into a model's settings, with paths relative to `folder`.

    Flags add up; of two values for a key the later counts.
    """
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


def _read(path: Path | None) -> tuple[str, str, Path]:
    """Returns the text, its name for messages, and the folder that its paths start from."""
    if path == Path("-"):
        data = sys.stdin.buffer.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise InputError(f"The Modelfile is over the limit of {format_bytes(_MAX_BYTES)}.")
        return decode_text(data, "The input"), "Modelfile", Path.cwd()
    path = path or next(filter(Path.is_file, map(Path, _DEFAULT_NAMES)), None)
    if path is None:
        if not _holds_model(Path.cwd()):
            raise InputError("This folder has no Modelfile and no model. Name one with -f.")
        return "FROM .", "Modelfile", Path.cwd()
    if path.suffix.lower() == ".gguf":
        raise InputError(f"{path} is a model, not a Modelfile. Use `stoker import {path} NAME`.")
    return read_text(path, _MAX_BYTES), str(path), path.absolute().parent


def _files(statement: Statement, folder: Path, store: Store) -> dict[str, Path]:
    """Returns the statement's files by their names in the model, or none if FROM names a model."""
    written = os.path.expanduser(statement.value)  # noqa: PTH111 - it leaves an unknown ~user be
    spellings = (folder / written, folder / written.replace("\\", "/"))
    path = next(filter(os.path.exists, spellings), None)
    may_be_name = statement.keyword == "FROM" and (
        not looks_like_path(written) or store.has(written)
    )
    if may_be_name and (path is None or (path.is_dir() and not _holds_model(path))):
        return {}
    if path is None:
        raise InputError(f"There is no file {spellings[0]}. Check the path.")
    if path.suffix == ".safetensors":
        path = path.parent
    if not path.is_dir():
        return {shard.name: shard for shard in find_shards(path)}
    if statement.keyword != "FROM":
        raise InputError(
            f"{statement.keyword} takes a GGUF file, not a folder or safetensors. llama.cpp's "
            "convert_lora_to_gguf.py converts an adapter."
        )
    if has_safetensors(names := list_files(path)):
        from stoker.convert import wanted_files

        return {name: path / name for name in wanted_files(names)}
    model = open_folder(path, None)
    return {file.name: file for file in (*model.weights, model.projector) if file}


def _holds_model(folder: Path) -> bool:
    return any(file.suffix.lower() in (".gguf", ".safetensors") for file in folder.iterdir())


def _add(files: dict[str, Path], found: Mapping[str, Path]) -> None:
    """Adds the files, under a prefix if one from another folder has the same name."""
    is_taken = any(files.get(name, path) != path for name, path in found.items())
    prefix = f"{len(files)}/" if is_taken else ""
    files.update({prefix + name: path for name, path in found.items()})
