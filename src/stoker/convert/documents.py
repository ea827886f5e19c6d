"""A checkpoint's small files, read into typed values."""

import json
from pathlib import Path, PurePosixPath
from typing import TypeVar

import msgspec

from stoker.errors import InputError
from stoker.files import read_text

Document = TypeVar("Document")

_LFS_POINTER = b"version https://git-lfs"


def unsupported(what: str) -> InputError:
    return InputError(
        f"stoker cannot convert {what}. Use a GGUF of this model instead: look under "
        '"Quantizations" on its Hugging Face page, then run `stoker pull hf.co/ORG/REPO-GGUF`.'
    )


def damaged(path: Path, fault: object) -> InputError:
    return InputError(f"{path} is damaged: {fault}. Download it again.")


def missing(path: Path) -> InputError:
    return InputError(f"{path} is missing. Download the whole model again.")


def check_downloaded(path: Path) -> None:
    """Names what a failed download leaves in a file's place."""
    if not path.is_file():
        raise missing(path)
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file.") from error
    if not start:
        raise damaged(path, "it is empty")
    if start.startswith(_LFS_POINTER):
        raise InputError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise damaged(path, "it is a web page")


def read_json(path: Path, kind: type[Document]) -> Document:
    check_downloaded(path)
    text = read_text(path)
    try:
        return msgspec.json.decode(_standard_json(text), type=kind, strict=False)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise damaged(path, error) from error


def _standard_json(text: str) -> str | bytes:
    """transformers can write NaN and Infinity, which JSON lacks. They become null."""
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except msgspec.DecodeError:
        return msgspec.json.encode(json.loads(text))
    return text


def read_optional_json(path: Path, kind: type[Document]) -> Document:
    """The document, or one with every default when the file does not exist."""
    return read_json(path, kind) if path.exists() else kind()


def inside(listing: Path, name: str) -> Path:
    """A path that `listing` names. It may not lead out of the listing's folder."""
    relative = PurePosixPath(name)
    unsafe = relative.is_absolute() or ".." in relative.parts or len(name.encode()) > 255
    if unsafe or not name.isprintable() or set(name) & {"\\", ":"}:
        raise damaged(listing, f"it names {name[:80]!r}, which is not a file of this model")
    return listing.parent / relative
