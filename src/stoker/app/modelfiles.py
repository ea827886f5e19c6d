"""From a Modelfile on disk to what `create` needs."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from stoker.app.modelfile_settings import read_settings
from stoker.client.names import is_stored
from stoker.errors import InputError
from stoker.facts.reports import Note
from stoker.facts.units import MIB, format_bytes
from stoker.files import decode_text, read_text
from stoker.gguf import find_shards
from stoker.prompt.modelfile import Statement, parse_modelfile
from stoker.pull.conversion import has_safetensors
from stoker.pull.creating import Creation
from stoker.pull.importing import open_folder
from stoker.pull.references import looks_like_path
from stoker.settings import Settings
from stoker.store import Store
from stoker.store.in_place import list_files
from stoker.store.names import parse_name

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


def _read(path: Path | None) -> tuple[str, str, Path]:
    """The text, what to call it, and the folder that its paths start from."""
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
    """By their names within the model. Empty where FROM names a model."""
    written = os.path.expanduser(statement.value)  # noqa: PTH111 - it leaves an unknown ~user be
    spellings = (folder / written, folder / written.replace("\\", "/"))
    path = next(filter(os.path.exists, spellings), None)
    may_be_name = statement.keyword == "FROM" and (
        not looks_like_path(written) or is_stored(written, store)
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
    """Files from different folders may have one name."""
    is_taken = any(files.get(name, path) != path for name, path in found.items())
    prefix = f"{len(files)}/" if is_taken else ""
    files.update({prefix + name: path for name, path in found.items()})
