"""Where stoker keeps its state, and where other programs keep models."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import platformdirs

from stoker.settings.values import FOLDER, Variable, own, read_all

_OLLAMA_SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models")
CACHE_DIR = own("CACHE_DIR", FOLDER)


@dataclass(frozen=True)
class PathVariables:
    home: Annotated[Path | None, own("HOME", FOLDER)] = None
    """One folder for all of stoker's state, in place of the platform's data, cache and log
    folders."""
    conversations_parent: Annotated[Path | None, CACHE_DIR] = None
    """Where the folder of saved conversations is made, in place of stoker's cache folder."""
    ollama_store: Annotated[Path | None, Variable(FOLDER, "OLLAMA_MODELS")] = None
    """[Ollama's store](from-ollama.md#your-models), which is read and never written, in place of
    `~/.ollama/models` and the Linux service's."""
    llama_cache: Annotated[Path | None, Variable(FOLDER, "LLAMA_CACHE")] = None
    """Where llama-server keeps its downloads, if not in Hugging Face's cache. It is read after
    that cache, and never written."""


@dataclass(frozen=True)
class Paths:
    data: Path
    """What must be kept: models, engines, chats."""
    cache: Path
    """What can be made again."""
    logs: Path
    hub_cache: Path
    """Hugging Face's own cache: read, never written."""
    ollama_stores: tuple[Path, ...] = ()
    """Where Ollama may keep its models, the likeliest first: read, never written."""
    conversations_parent: Path | None = None
    llama_cache: Path | None = None

    @property
    def conversations(self) -> Path:
        """Always a folder of stoker's own, since it is emptied."""
        return (self.conversations_parent or self.cache) / "conversations"


def find_paths(environ: Mapping[str, str]) -> Paths:
    given = PathVariables(**read_all(PathVariables, environ))
    stores = _ollama_stores(given.ollama_store)
    others = _hub_cache(environ), stores, given.conversations_parent, given.llama_cache
    if home := given.home:
        return Paths(home, home / "cache", home / "logs", *others)
    folders = platformdirs.PlatformDirs("stoker", appauthor=False)
    return Paths(folders.user_data_path, folders.user_cache_path, folders.user_log_path, *others)


def _ollama_stores(chosen: Path | None) -> tuple[Path, ...]:
    if chosen:
        return (chosen,)
    return Path.home() / ".ollama/models", *map(Path, _OLLAMA_SERVICE_STORES)


def _hub_cache(environ: Mapping[str, str]) -> Path:
    """huggingface_hub's rule, without the cost of importing it."""
    for name, below in (
        ("HF_HUB_CACHE", ""),
        ("HUGGINGFACE_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
    ):
        if folder := environ.get(name):
            return Path(folder).expanduser() / below
    return Path.home() / ".cache/huggingface/hub"
