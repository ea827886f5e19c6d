"""Finds the program and the files that make up an engine: a wheel, a llama-server, or Ollama's."""

import hashlib
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from stoker.errors import EngineError, InputError

SUFFIX = ".exe" if sys.platform == "win32" else ""
SERVER = f"llama-server{SUFFIX}"
WHEEL_MODULE = "xllamacpp/__init__.py"
"""What stands for the program in an engine that is an unpacked wheel."""
RPC_WORKERS = ("ggml-rpc-server", "rpc-server")
_LIBRARY = re.compile(r"(lib)?(llama|ggml|mtmd)[-\w.]*\.(so[.\d]*|dylib|dll)")
_LIBRARY_PATH = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
_SERVER_FOLDERS = (".", "bin", "build/bin", "bin/Release", "build/bin/Release", "lib/ollama")

# These are relative to the folder of the `ollama` command, since Ollama 0.30.
_BESIDE_COMMAND = ("../lib/ollama", "lib/ollama", ".")
_OLLAMA_FOLDERS = (
    "/usr/local/lib/ollama",
    "/usr/lib/ollama",
    "/Applications/Ollama.app/Contents/Resources",
)
# Each is a folder of libraries beside the program. The fastest is first.
_GPU_LIBRARIES = (("cuda*", "ggml-cuda"), ("rocm*", "ggml-hip"), ("vulkan*", "ggml-vulkan"))


@dataclass(frozen=True)
class Program:
    command: tuple[str, ...]
    files: tuple[Path, ...]
    """The files that are known before it runs. The dynamic loader may name more."""
    label: str
    env: Mapping[str, str] = field(default_factory=dict)


def embedded_program() -> Program:
    wheel = importlib.util.find_spec("xllamacpp")
    if wheel is None or wheel.origin is None:
        raise EngineError("The embedded engine needs the xllamacpp package. Reinstall stoker.")
    return _wheel_program(Path(wheel.origin).parent, "The embedded engine")


def server_program(path: Path) -> Program:
    if path.match(WHEEL_MODULE):
        env = _prepended("PYTHONPATH", path.parents[1]) | _prepended(_LIBRARY_PATH, path.parent)
        return replace(_wheel_program(path.parent, str(path.parent)), env=env)
    folder = path.resolve().parent
    libraries = sorted(file for file in folder.iterdir() if _LIBRARY.fullmatch(file.name))
    return Program((str(path),), (path, *libraries), str(path))


def find_server(folder: Path) -> Path | None:
    candidates = (folder / below / SERVER for below in _SERVER_FOLDERS)
    return next((path for path in candidates if path.is_file()), None)


def locate_server(text: str) -> Path:
    """Returns the llama-server that a user means by the path of a file or a folder."""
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
    """Hashes the files' contents alone, so a copy in another folder is the same engine."""
    digests = set()
    for path in {path.resolve() for path in files}:
        with path.open("rb") as file:
            digests.add(hashlib.file_digest(file, "sha256").digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def is_ollamas(server: Path) -> bool:
    """Whether it is Ollama's llama-server, patched to read models that llama.cpp cannot."""
    in_tarball = sys.platform == "darwin" and server.resolve().with_name("ollama").is_file()
    return server.parent.name == "ollama" or "Ollama.app" in server.parts or in_tarball


def find_ollamas_server() -> Path | None:
    folders = [*map(Path, _OLLAMA_FOLDERS)]
    if command := shutil.which("ollama"):
        home = Path(command).resolve().parent
        folders[:0] = [Path(os.path.normpath(home / below)) for below in _BESIDE_COMMAND]
    servers = (folder / SERVER for folder in folders)
    return next((server for server in servers if server.is_file() and is_ollamas(server)), None)


def with_gpu_backends(server: Path) -> Iterator[Program]:
    """Yields Ollama's server with each of its GPU back ends, which it loads only when told to."""
    is_windows = sys.platform == "win32"
    for folder, name in _GPU_LIBRARIES:
        pattern = f"{folder}/{name}.dll" if is_windows else f"{folder}/lib{name}.so"
        for library in sorted(server.parent.glob(pattern), reverse=True):
            env = _prepended(_LIBRARY_PATH, server.parent, library.parent)
            yield replace(server_program(server), env={"GGML_BACKEND_PATH": str(library), **env})


def rpc_worker_beside(server: Path) -> Path | None:
    candidates = (server.resolve().with_name(name + SUFFIX) for name in RPC_WORKERS)
    return next((path for path in candidates if path.is_file()), None)


def _wheel_program(package: Path, label: str) -> Program:
    native = [path for path in package.iterdir() if path.suffix in (".so", ".pyd")]
    shim = Path(__file__).with_name("embedded").glob("*.py")
    # -P keeps the working directory, which may hold a `signal.py` or a `stoker/`, off sys.path.
    # One word, so that the only -m in a command line is the model's.
    command = (sys.executable, "-P", "-mstoker.engine.loader")
    return Program(command, tuple(sorted([*native, *shim])), label)


def _prepended(variable: str, *folders: Path) -> dict[str, str]:
    search = [*map(str, folders), os.environ.get(variable)]
    return {variable: os.pathsep.join(filter(None, search))}
