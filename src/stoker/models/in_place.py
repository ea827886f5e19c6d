"""Opens models whose files stay where their owner put them, and identifies files cheaply."""

import hashlib
import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from stoker.errors import InputError
from stoker.gguf.model import find_shards, is_projector, model_facts
from stoker.models.model import Model
from stoker.settings import Paths

_MAX_FOLDER_ENTRIES = 20_000


def open_file(path: Path | str, projector: Path | str | None = None) -> Model:
    """Opens the model that `path` is the GGUF file or any shard of, and checks every file."""
    # Links are not followed: a shard's own name is what leads the engine to the next.
    weights = find_shards(Path(path).expanduser().absolute())
    projector = Path(projector).expanduser().absolute() if projector else None
    check_model(weights, projector)
    return describe_files(weights[0].name, weights, projector, "file")


def check_model(weights: Sequence[Path], projector: Path | None) -> None:
    if is_projector(model_facts(weights)):
        raise InputError(
            f"{weights[0]} is a projector (mmproj), not a model. Give the language model's GGUF "
            "file, and this one with --mmproj."
        )
    if projector and not is_projector(model_facts([projector])):
        raise InputError(
            f"{projector} is a model, not a projector. Give --mmproj the file whose name has "
            "mmproj in it."
        )


def describe_files(
    name: str,
    weights: tuple[Path, ...],
    projector: Path | None,
    origin: Literal["hf-cache", "file"],
    digests: Sequence[str] = (),
) -> Model:
    files = (*weights, projector) if projector else weights
    statuses = [file.stat() for file in files]
    return Model(
        name=name,
        weights=weights,
        projector=projector,
        origin=origin,
        identity=identity_of(digests or map(file_signature, files)),
        size=sum(status.st_size for status in statuses),
        modified_at=max(status.st_mtime for status in statuses),
    )


def identity_of(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="backslashreplace")).hexdigest()


def storable(path: Path) -> str:
    """Returns the path as text for JSON, which cannot hold a file name that is not Unicode."""
    return str(path).encode(errors="replace").decode()


def file_signature(path: Path) -> str:
    """Returns a text that changes when the file does, without reading the file."""
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns}"


def list_files(folder: Path) -> list[str]:
    """Lists relative POSIX paths, without hidden entries and broken links."""
    found: list[str] = []
    entries = 0
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        entries += len(folders) + len(files)
        if entries > _MAX_FOLDER_ENTRIES:
            raise InputError(
                f"{folder} has over {_MAX_FOLDER_ENTRIES:,} entries. Give the folder of one model."
            )
        paths = (Path(parent, name) for name in files if not name.startswith("."))
        found += (path.relative_to(folder).as_posix() for path in paths if path.is_file())
    return sorted(found)


def file_size(path: Path) -> int | None:
    """Returns None unless it is a regular file, so that nobody blocks on opening a pipe."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def tuning_folder(paths: Paths, model_identity: str) -> Path:
    """Returns where tuned profiles and traffic are kept. Names for the same files share it."""
    return paths.data / "tuning" / model_identity[:32]
