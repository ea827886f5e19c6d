"""From a Modelfile on disk to what `create` needs."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.app.modelfile_settings import read_settings
from stoker.errors import InputError
from stoker.facts.reports import Note, OnProgress
from stoker.facts.units import MIB, format_bytes
from stoker.files import decode_text, read_text
from stoker.gguf import find_shards
from stoker.prompt.modelfile import Statement, parse_modelfile
from stoker.pull.conversion import has_safetensors
from stoker.pull.creating import Creation
from stoker.pull.importing import open_folder
from stoker.settings import Settings
from stoker.store.in_place import list_files
from stoker.store.names import is_hub_address, parse_name

if TYPE_CHECKING:
    from stoker.client.management import RemoteModels

_MAX_BYTES = 4 * MIB
_DEFAULT_NAMES = ("Modelfile", "modelfile", "Modelfile.txt")
_LOOKS_LIKE_PATH = re.compile(r"^([./~\\]|\w:[/\\])|\.(gguf|safetensors|bin)$", re.IGNORECASE)


def read_creation(
    path: Path | None, quantization: str | None, settings: Settings
) -> tuple[Creation, list[Note]]:
    text, source, folder = _read(path)
    modelfile = parse_modelfile(text, source)
    base = None
    files: dict[str, dict[str, Path]] = {"FROM": {}, "ADAPTER": {}, "DRAFT": {}}
    for statement in modelfile.files:
        try:
            if found := _files(statement, folder):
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
        quantization=quantization,
        settings=keys,
    )
    return creation, [*modelfile.notes, *notes]


def create_remotely(
    server: "RemoteModels", name: str, creation: Creation, on_progress: OnProgress
) -> None:
    if creation.settings:
        raise InputError(
            "Engine flags and preset keys cannot be sent to a server. Run `stoker create` on its "
            "machine, or leave them out."
        )

    def uploaded(files: Mapping[str, Path | str]) -> dict[str, str]:
        return {file: server.upload(Path(path), on_progress) for file, path in files.items()}

    given = creation.instructions
    fields = {
        "model": name,
        "from": creation.base,
        "files": uploaded(creation.files),
        "adapters": uploaded(creation.adapters),
        "draft_files": uploaded(creation.draft_files),
        "quantize": creation.quantization,
        "template": given.template,
        "system": given.system,
        "parameters": given.parameters,
        "messages": given.messages,
        "license": given.licenses,
        "renderer": given.renderer,
        "parser": given.parser,
        "requires": given.requires,
    }
    server.follow(
        "/api/create", {key: value for key, value in fields.items() if value}, on_progress
    )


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


def _files(statement: Statement, folder: Path) -> dict[str, Path]:
    """By their names within the model. Empty where FROM names a model."""
    written = os.path.expanduser(statement.value)  # noqa: PTH111 - it leaves an unknown ~user be
    spellings = (folder / written, folder / written.replace("\\", "/"))
    path = next(filter(os.path.exists, spellings), None)
    may_be_name = statement.keyword == "FROM" and (
        is_hub_address(written) or not _LOOKS_LIKE_PATH.search(written)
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
