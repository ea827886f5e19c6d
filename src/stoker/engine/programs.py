"""Which files make up an engine."""

import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from stoker.errors import EngineError, InputError

SUFFIX = ".exe" if sys.platform == "win32" else ""
SERVER = f"llama-server{SUFFIX}"
RPC_WORKERS = ("ggml-rpc-server", "rpc-server")
_LIBRARY = re.compile(r"(lib)?(llama|ggml|mtmd)[-\w.]*\.(so[.\d]*|dylib|dll)")
_USUAL_FOLDERS = (".", "bin", "build/bin", "bin/Release", "build/bin/Release", "lib/ollama")


@dataclass(frozen=True)
class Program:
    command: tuple[str, ...]
    files: tuple[Path, ...]
    """Those known before it runs. Its loader may name more."""
    label: str


def embedded_program() -> Program:
    wheel = importlib.util.find_spec("xllamacpp")
    if wheel is None or wheel.origin is None:
        raise EngineError("The embedded engine needs the xllamacpp package. Reinstall stoker.")
    native = [p for p in Path(wheel.origin).parent.iterdir() if p.suffix in (".so", ".pyd")]
    shim = Path(__file__).with_name("embedded").glob("*.py")
    # -P keeps the working directory, which may hold a `signal.py` or a `stoker/`, off sys.path.
    # One word, so that the only -m in a command line is the model's.
    command = (sys.executable, "-P", "-mstoker.engine.loader")
    return Program(command, tuple(sorted([*native, *shim])), "The embedded engine")


def server_program(path: Path) -> Program:
    folder = path.resolve().parent
    libraries = sorted(file for file in folder.iterdir() if _LIBRARY.fullmatch(file.name))
    return Program((str(path),), (path, *libraries), str(path))


def find_server(folder: Path) -> Path | None:
    candidates = (folder / below / SERVER for below in _USUAL_FOLDERS)
    return next((path for path in candidates if path.is_file()), None)


def locate_server(text: str) -> Path:
    """The llama-server that a user means by the path of a file or a folder."""
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (Path's raises on ~nobody)
    if path.is_dir():
        if server := find_server(path):
            return server
        raise InputError(f"{path} holds no {SERVER}. Give the path of the program itself.")
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give the path of a {SERVER}, or of its folder.")
    return path


def is_engine_file(path: Path) -> bool:
    return path.name == SERVER or bool(_LIBRARY.fullmatch(path.name))


def identity(files: Iterable[Path]) -> str:
    """A hash of the contents alone, so a copy in another folder is the same engine."""
    digests = set()
    for path in {path.resolve() for path in files}:
        with path.open("rb") as file:
            digests.add(hashlib.file_digest(file, "sha256").digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
