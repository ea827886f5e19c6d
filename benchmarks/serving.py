"""A server of stoker's on loopback, with a home of its own."""

import contextlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.tiny_model import write_tiny_model
from stoker.processes import Child

STOKER = (sys.executable, "-m", "stoker")
_STOP_SECONDS = 60

STEADY, EMBEDDER, GUESTS = "steady", "embedder", ("guest-1", "guest-2")
MODELS = (STEADY, EMBEDDER, *GUESTS)
# Two things grow by design up to a budget, which is small here so that the soak reaches it: an
# engine's prompt cache, and the list of saved conversations.
_FLAGS = ("--threads", "1", "--cache-ram", "8")
_SETTINGS = {"STOKER_CACHE_SIZE": "8M", "STOKER_MAX_LOADED_MODELS": str(len(MODELS) - 1)}


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    log: Path


def environment(folder: Path) -> dict[str, str]:
    """Of the user's settings only STOKER_ENGINE applies, and none of their models is seen."""
    settings = re.compile("STOKER_(?!ENGINE$)|OLLAMA_|LLAMA_")
    inherited = {name: text for name, text in os.environ.items() if not settings.match(name)}
    folders = {"STOKER_HOME": "home", "OLLAMA_MODELS": "none", "HF_HUB_CACHE": "none"}
    return inherited | {name: str(folder / part) for name, part in folders.items()}


@contextlib.contextmanager
def running(words: Sequence[str], env: Mapping[str, str], log: Path) -> Iterator[Server]:
    """`words` are the command and its flags, without an address."""
    command = [*STOKER, *words, "--host", "127.0.0.1", "--port", "0"]
    with (
        log.open("wb") as output,
        contextlib.closing(Child(command, output=output, env=env)) as child,
    ):
        while not (address := re.search(r"Listening on (\S+) ", log.read_text())):
            if child.process.poll() is not None:
                raise SystemExit(f"The server did not start:\n{log.read_text()}")
            time.sleep(0.05)
        yield Server(address[1], psutil.Process(child.process.pid), log)
        child.terminate()
        child.process.wait(_STOP_SECONDS)


def serving(folder: Path) -> contextlib.AbstractContextManager[Server]:
    """Serves the tiny `MODELS`, with room for all but one, so each change of guest is a swap."""
    env = environment(folder) | _SETTINGS
    for seed, name in enumerate(MODELS):
        path = write_tiny_model(folder / f"{name}.gguf", seed, embeds=name == EMBEDDER)
        subprocess.run([*STOKER, "import", path, name], env=env, check=True, capture_output=True)
    return running(["serve", *_FLAGS], env, folder / "server.log")
