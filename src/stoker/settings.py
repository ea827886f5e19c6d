"""The settings that the environment gives, each declared with its variable.

A variable is declared in the annotation of a dataclass's field. `make reference` copies the text
under that field into docs/settings.md.
"""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import platformdirs

from stoker.errors import InputError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 11434
_SCHEME_PORTS = {"http": 80, "https": 443}
_ON = ("1", "on", "true", "t", "yes", "y", "enable", "enabled")
_OFF = ("0", "off", "false", "f", "no", "n", "disable", "disabled", "none")
_SECONDS = {
    "ns": 1e-9,
    "us": 1e-6,
    "\N{MICRO SIGN}s": 1e-6,
    "ms": 0.001,
    "s": 1,
    "m": 60,
    "h": 3600,
}
_DURATION_PART = rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_SECONDS)})"

_OLLAMA_SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models")


@dataclass(frozen=True)
class Address:
    host: str = DEFAULT_HOST
    port: int = DEFAULT_PORT
    scheme: str = "http"
    path: str = ""
    """For clients of a server behind a proxy."""

    @property
    def is_socket(self) -> bool:
        """As in llama-server, such a host is the path of a Unix socket."""
        return self.host.endswith(".sock")

    @property
    def url(self) -> str:
        """Where a client on this machine connects."""
        host = {"0.0.0.0": DEFAULT_HOST, "::": "::1"}.get(self.host, self.host)
        return f"{self.scheme}://{f'[{host}]' if ':' in host else host}:{self.port}{self.path}"


DEFAULT_ADDRESS = Address()
"""The settings hold this very object only if no variable names an address."""


def parse_address(text: str) -> Address:
    """`[scheme://]host[:port][/path]`. As in Ollama, a scheme brings its own default port."""
    scheme, _, rest = text.rpartition("://")
    rest, slash, path = rest.partition("/")
    scheme = scheme.lower()
    if scheme and scheme not in _SCHEME_PORTS:
        raise ValueError(text)
    is_bare_ipv6 = rest.count(":") > 1 and "[" not in rest
    parts = urlsplit(f"//[{rest}]" if is_bare_ipv6 else f"//{rest}")
    port = _SCHEME_PORTS.get(scheme, DEFAULT_PORT) if parts.port is None else parts.port
    return Address(
        parts.hostname or DEFAULT_HOST, port, scheme or "http", (slash + path).rstrip("/")
    )


def parse_duration(text: str) -> float:
    """Seconds from a number or a Go duration (`1h30m`). Negative means for ever."""
    magnitude = text.lower().removeprefix("-")
    if re.fullmatch(r"\d+(\.\d*)?", magnitude):
        seconds = float(magnitude)
    elif re.fullmatch(f"({_DURATION_PART})+", magnitude):
        seconds = sum(float(n) * _SECONDS[u] for n, u in re.findall(_DURATION_PART, magnitude))
    else:
        raise ValueError(text)
    return math.inf if seconds and text.startswith("-") else seconds


def _parse_count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(text)
    return int(text)


def parse_switch(text: str) -> bool:
    if text.lower() not in (*_ON, *_OFF):
        raise ValueError(text)
    return text.lower() in _ON


def _parse_ollama_switch(text: str) -> bool:
    """As in Ollama, a word that is no boolean counts as true."""
    return text.lower() not in ("0", "f", "false", "off", "no")


def parse_size(text: str) -> int:
    """Bytes from `512M`, `1.5GiB` or `8 GB`. As with memory generally, a G is 2**30."""
    size = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmgt])(?:i?b)?|b)", text.strip().lower())
    if not size:
        raise ValueError(text)
    return int(float(size[1]) * 1024 ** " kmgt".index(size[2] or " "))


def parse_list(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",") if item.strip())


@dataclass(frozen=True)
class Kind:
    parse: Callable[[str], object]
    """Raises ValueError for text that it cannot read."""
    expected: str = ""
    parse_ollamas: Callable[[str], object] | None = None
    """Takes the place of `parse` for Ollama's own variables."""


TEXT = Kind(str)
WORD = Kind(str.lower)
URL = Kind(lambda text: text.rstrip("/"))
LIST = Kind(parse_list)
_NAMES_CPU = Kind(lambda text: text.lower().startswith("cpu"))
FOLDER = Kind(lambda text: Path(text).expanduser().absolute(), "a folder")
ADDRESS = Kind(parse_address, "[scheme://]host[:port]")
SWITCH = Kind(parse_switch, "on or off", _parse_ollama_switch)
HUB_SWITCH = Kind(lambda text: text.lower() in ("1", "on", "yes", "true"))
COUNT = Kind(_parse_count, "a whole number")
AT_LEAST_ONE = Kind(lambda text: _parse_count(text) or 1, COUNT.expected)
SIZE = Kind(parse_size, "a size such as 16G")
BYTES = Kind(
    lambda text: int(text) if text.isdecimal() else parse_size(text), "bytes, or a size such as 16G"
)
DURATION = Kind(parse_duration, "seconds or a duration such as 1h30m")
TIMEOUT = Kind(lambda text: parse_duration(text) or math.inf, DURATION.expected)


class Variable:
    """The environment variables that give one setting."""

    def __init__(self, kind: Kind, *names: str) -> None:
        self.kind = kind
        self.names = names
        """The first that is set wins."""

    def read(self, environ: Mapping[str, str]) -> object:
        """Returns None if none of its names is set."""
        for name in self.names:
            if text := environ.get(name, "").strip().strip("\"'").strip():
                parse = self.kind.parse_ollamas if name.startswith("OLLAMA_") else None
                try:
                    return (parse or self.kind.parse)(text)
                except ValueError:
                    expected = self.kind.expected
                    raise InputError(f"{name} is {text!r}. Set it to {expected}.") from None
        return None


def own(name: str, kind: Kind) -> Variable:
    return Variable(kind, f"STOKER_{name}")


def shared(name: str, kind: Kind, *others: str) -> Variable:
    """Declares a variable that Ollama has too."""
    return Variable(kind, f"STOKER_{name}", f"OLLAMA_{name}", *others)


def declared_in(table: Any) -> dict[str, Variable]:
    """Returns the variables of a dataclass, by the names of their fields."""
    return {
        field.name: variable
        for field in fields(table)
        for variable in getattr(field.type, "__metadata__", ())
    }


def _read_all(table: type, environ: Mapping[str, str]) -> dict[str, Any]:
    """Returns the value of each field whose variable is set."""
    found = {name: variable.read(environ) for name, variable in declared_in(table).items()}
    return {name: value for name, value in found.items() if value is not None}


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


def _find_paths(environ: Mapping[str, str]) -> Paths:
    given = PathVariables(**_read_all(PathVariables, environ))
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


@dataclass(frozen=True)
class Settings:
    paths: Paths

    address: Annotated[Address, shared("HOST", ADDRESS)] = DEFAULT_ADDRESS
    """`[scheme://]host[:port][/path]`, for the server and the commands. With a scheme the default
    port is 80 or 443. Only the commands use the path."""
    api_key: Annotated[str | None, own("API_KEY", TEXT)] = None
    """The [key](deploying.md#keys) that the commands send, and that the server requires."""
    allows_remote_management: Annotated[bool, own("REMOTE_MANAGEMENT", SWITCH)] = False
    """`on` lets other machines [manage](deploying.md#without-a-key) a server that has no key, as in
    a container."""
    origins: Annotated[tuple[str, ...], shared("ORIGINS", LIST)] = ()
    """More [browser origins](deploying.md#browsers), separated by commas; `*` is a wildcard."""
    obeys_control_tokens: Annotated[bool, own("OBEY_CONTROL_TOKENS", SWITCH)] = False
    """`on` lets a model obey [control tokens](api.md#control-tokens) in user and tool text."""
    # Longer than the 90 s that Go's clients keep a connection, so that the client closes first.
    client_timeout: Annotated[float, own("CLIENT_TIMEOUT", TIMEOUT)] = 120.0
    """How long a [slow client](limits.md) may send or read nothing; 0 is no limit."""
    logs_polls: Annotated[
        bool, Variable(SWITCH, "STOKER_DEBUG", "OLLAMA_DEBUG_LOG_REQUESTS", "OLLAMA_DEBUG")
    ] = False
    """[Log](deploying.md#the-log) every health check and poll too."""

    engine: Annotated[str | None, own("ENGINE", TEXT)] = None
    """An engine's name, or the path of a llama-server, in place of the one chosen with `stoker
    engine use`."""
    uses_kernels: Annotated[bool, own("KERNELS", SWITCH)] = True
    """`off` runs llama.cpp's stock CPU kernels in place of [stoker's](performance.md#kernels)."""
    keep_alive: Annotated[float, shared("KEEP_ALIVE", DURATION)] = 300.0
    """How long an idle model stays loaded; negative is for ever."""
    load_guard: Annotated[bool, own("LOAD_GUARD", SWITCH)] = True
    """`off` loads a model that [does not seem to fit](configuration.md#memory)."""
    load_timeout: Annotated[float, shared("LOAD_TIMEOUT", TIMEOUT)] = 300.0
    """How long a load may make no progress; 0 is no limit."""
    hang_timeout: Annotated[float, own("HANG_TIMEOUT", TIMEOUT)] = 600.0
    """How long an engine may do no work on a request before it is
    [replaced](troubleshooting.md#when-something-fails); 0 is no limit."""
    max_memory: Annotated[int | None, own("MAX_MEMORY", SIZE)] = None
    """The most RAM that all loaded models may hold together, such as `16G`, in place of what is
    free."""
    max_loaded_models: Annotated[int, shared("MAX_LOADED_MODELS", COUNT)] = 0
    """The most models loaded at once; 0 is as many as fit."""
    max_queue: Annotated[int, shared("MAX_QUEUE", COUNT)] = 512
    """The most requests that may wait."""
    requires_gpu: Annotated[bool, own("REQUIRE_GPU", SWITCH)] = False
    """[`--require-gpu`](configuration.md#gpus): a model that would run on the CPU is refused."""
    go_template: Annotated[bool | None, shared("GO_TEMPLATE", SWITCH)] = None
    """`1` prefers a model's [Go template](models.md#chat-templates), `0` that of its GGUF. Unset,
    it is chosen for each model."""
    speculates: Annotated[bool, own("SPEC", SWITCH)] = True
    """[Speculation](performance.md#speculation), for every model that sets no `SPEC` of its own."""
    records_traffic: Annotated[bool, own("TRAFFIC", SWITCH)] = True
    """`off` stops the [record of token counts and timings](performance.md#tuning) that `stoker
    tune` weighs by, and keeps the [history of
    speed](troubleshooting.md#warnings-about-a-running-model) in memory."""

    context_length: Annotated[int, shared("CONTEXT_LENGTH", COUNT)] = 0
    """Tokens for each request, where neither it nor the model has `num_ctx`; 0 is
    [automatic](configuration.md#context)."""
    num_parallel: Annotated[int, shared("NUM_PARALLEL", COUNT)] = 0
    """Slots, each with a whole context of its own; 0 is four that [share
    one](configuration.md#concurrent-requests)."""
    flash_attention: Annotated[bool | None, shared("FLASH_ATTENTION", SWITCH)] = None
    """`1` or `0`. Unset, it is on where the engine has it."""
    kv_cache_type: Annotated[str, shared("KV_CACHE_TYPE", WORD)] = ""
    """The type of cached keys and values, such as `q8_0`, in place of `f16`."""
    gpu_overhead: Annotated[int, shared("GPU_OVERHEAD", BYTES)] = 0
    """Bytes, or a size such as `2G`, to leave free on each GPU."""
    spreads_over_gpus: Annotated[bool, shared("SCHED_SPREAD", SWITCH)] = False
    """Split a model over all GPUs, even if one would hold it."""
    is_cpu_only: Annotated[bool, shared("LLM_LIBRARY", _NAMES_CPU)] = False
    """A value that starts with `cpu` keeps models off the GPUs; others have no effect."""

    cache: Annotated[bool, own("CACHE", SWITCH)] = True
    """Whether [conversations are saved](performance.md#warm-conversations)."""
    cache_size: Annotated[int, own("CACHE_SIZE", BYTES)] = 16 * 2**30
    """The most disk that saved conversations take."""
    cache_expiry: Annotated[float, own("CACHE_EXPIRY", DURATION)] = 7 * 24 * 3600.0
    """How long a saved conversation is kept after its last use."""

    registry_url: Annotated[str, own("REGISTRY", URL)] = "https://registry.ollama.ai"
    """The [registry](models.md#registries) where names without a host are pulled and pushed."""
    registry_auth: Annotated[str, own("REGISTRY_AUTH", TEXT)] = ""
    """[Logins](models.md#registries) for private registries: `USER:PASSWORD@HOST`, separated by
    spaces."""
    hub_url: Annotated[str, Variable(URL, "HF_ENDPOINT")] = "https://huggingface.co"
    """The Hugging Face Hub that [`hf.co/` models](models.md) come from."""
    hub_offline: Annotated[bool, Variable(HUB_SWITCH, "HF_HUB_OFFLINE")] = False
    """Use only what has been downloaded from the Hub, and download no engine unasked."""
    max_transfer_streams: Annotated[int, shared("MAX_TRANSFER_STREAMS", AT_LEAST_ONE)] = 4
    """Connections for one download."""
    releases_url: Annotated[str, own("RELEASES_URL", TEXT)] = (
        "https://api.github.com/repos/ggml-org/llama.cpp/releases"
    )
    """The releases API that engines are [downloaded](performance.md#installing-a-release) from."""

    editor: Annotated[str, shared("EDITOR", TEXT, "VISUAL", "EDITOR")] = ""
    """The editor for a message in `stoker run`."""
    no_history: Annotated[bool, shared("NOHISTORY", SWITCH)] = False
    """`stoker run` records no chats and no input history."""


def load_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    return Settings(_find_paths(environ), **_read_all(Settings, environ))
