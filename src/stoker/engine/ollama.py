"""Ollama's own llama-server, whose patches read the models that stock llama.cpp cannot."""

import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from stoker.engine.probe import SERVER, Program, server_program

# From the folder of the `ollama` command. Ollama has had a llama-server since 0.30.
_BESIDE_COMMAND = ("../lib/ollama", "lib/ollama")
_USUAL_FOLDERS = (
    "/usr/local/lib/ollama",
    "/usr/lib/ollama",
    "/Applications/Ollama.app/Contents/Resources",
)
# Each is a folder of libraries beside the program. The fastest is first.
_GPU_LIBRARIES = ("cuda*/libggml-cuda.so", "rocm*/libggml-hip.so", "vulkan*/libggml-vulkan.so")


def is_ollamas(server: Path) -> bool:
    return server.parent.name == "ollama" or "Ollama.app" in server.parts


def find_ollamas_server() -> Path | None:
    folders = [*map(Path, _USUAL_FOLDERS)]
    if command := shutil.which("ollama"):
        home = Path(command).resolve().parent
        folders[:0] = [Path(os.path.normpath(home / below)) for below in _BESIDE_COMMAND]
    return next((folder / SERVER for folder in folders if (folder / SERVER).is_file()), None)


def ways_to_run(server: Path) -> Iterator[Program]:
    """With each of its GPU back ends, which it loads only when told where they are; then bare."""
    bare = server_program(server)
    for pattern in _GPU_LIBRARIES if sys.platform == "linux" else ():
        for library in sorted(server.parent.glob(pattern), reverse=True):
            search = [str(server.parent), str(library.parent), os.environ.get("LD_LIBRARY_PATH")]
            variables = (
                f"GGML_BACKEND_PATH={library}",
                f"LD_LIBRARY_PATH={os.pathsep.join(filter(None, search))}",
            )
            yield replace(bare, command=("env", *variables, str(server)))
    yield bare
