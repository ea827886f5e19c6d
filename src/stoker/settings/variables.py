"""Every environment variable that stoker reads, declared once.

`make reference` copies the text under each one into docs/settings.md.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from stoker.errors import InputError
from stoker.settings.values import (
    DEFAULT_ADDRESS,
    parse_address,
    parse_bytes,
    parse_count,
    parse_duration,
    parse_folder,
    parse_hub_switch,
    parse_list,
    parse_size,
    parse_switch,
)

Value = TypeVar("Value")


@dataclass(frozen=True)
class Variable(Generic[Value]):
    names: tuple[str, ...]
    """The first that is set wins."""
    default: Value
    parse: Callable[[str], Value]
    expected: str

    def read(self, environ: Mapping[str, str]) -> Value:
        for name in self.names:
            if text := environ.get(name, "").strip().strip("\"'").strip():
                try:
                    return self.parse(text)
                except ValueError:
                    raise InputError(f"{name} is {text!r}. Set it to {self.expected}.") from None
        return self.default


def _shared_with_ollama(name: str) -> tuple[str, str]:
    return f"STOKER_{name}", f"OLLAMA_{name}"


_A_DURATION = "seconds or a duration such as 1h30m"
_A_COUNT = "a whole number"
_A_SWITCH = "1 or 0"

HOME = Variable[Path | None](("STOKER_HOME",), None, parse_folder, "a folder")
"""One folder for all of stoker's state, in place of the platform's data, cache and log folders."""
HOST = Variable(
    _shared_with_ollama("HOST"), DEFAULT_ADDRESS, parse_address, "[scheme://]host[:port]"
)
"""`[scheme://]host[:port][/path]`, for the server and the commands. With a scheme the default port
is 80 or 443. Only the commands use the path."""
API_KEY = Variable[str | None](("STOKER_API_KEY",), None, str, "a key")
"""The [key](access.md) that the commands send, and that the server requires."""
ORIGINS = Variable[tuple[str, ...]](_shared_with_ollama("ORIGINS"), (), parse_list, "origins")
"""More browser origins, separated by commas; `*` is a wildcard."""
OBEY_CONTROL_TOKENS = Variable(("STOKER_OBEY_CONTROL_TOKENS",), False, parse_switch, "on or off")
"""`on` lets a model obey [control tokens](templates.md#control-tokens) in user and tool text."""
# Longer than the 90 s for which Go's clients keep a connection, so that the client closes first.
CLIENT_TIMEOUT = Variable(("STOKER_CLIENT_TIMEOUT",), 120.0, parse_duration, _A_DURATION)
"""How long a [slow client](limits.md) may send or read nothing; 0 is no limit."""
DEBUG = Variable(
    ("STOKER_DEBUG", "OLLAMA_DEBUG_LOG_REQUESTS", "OLLAMA_DEBUG"),
    False,
    parse_switch,
    _A_SWITCH,
)
"""[Log](monitoring.md#the-log) every health check and poll too."""

ENGINE = Variable[str | None](("STOKER_ENGINE",), None, str, "an engine's name or path")
"""An engine's name, or the path of a llama-server, in place of the one chosen with `stoker engine
use`."""
KERNELS = Variable(("STOKER_KERNELS",), True, parse_switch, "on or off")
"""`off` runs llama.cpp's stock CPU kernels in place of [stoker's](engines.md#kernels)."""
KEEP_ALIVE = Variable(_shared_with_ollama("KEEP_ALIVE"), 300.0, parse_duration, _A_DURATION)
"""How long an idle model stays loaded; negative is for ever."""
LOAD_GUARD = Variable(
    ("STOKER_LOAD_GUARD",), True, lambda text: text.lower() not in ("0", "off", "false"), "off"
)
"""`off` loads a model that [does not seem to fit](planning.md#when-a-model-does-not-fit)."""
LOAD_TIMEOUT = Variable(_shared_with_ollama("LOAD_TIMEOUT"), 300.0, parse_duration, _A_DURATION)
"""How long a load may make no progress; 0 is no limit."""
HANG_TIMEOUT = Variable(("STOKER_HANG_TIMEOUT",), 600.0, parse_duration, _A_DURATION)
"""How long an engine may do no work on a request before it is [replaced](faults.md); 0 is no
limit."""
MAX_MEMORY = Variable[int | None](("STOKER_MAX_MEMORY",), None, parse_size, "a size such as 16G")
"""The most RAM that all loaded models may hold together, such as `16G`, in place of what is
free."""
MAX_LOADED_MODELS = Variable(_shared_with_ollama("MAX_LOADED_MODELS"), 0, parse_count, _A_COUNT)
"""The most models loaded at once; 0 is as many as fit."""
MAX_QUEUE = Variable(_shared_with_ollama("MAX_QUEUE"), 512, parse_count, _A_COUNT)
"""The most requests that may wait."""
REQUIRE_GPU = Variable(("STOKER_REQUIRE_GPU",), False, parse_switch, _A_SWITCH)
"""[`--require-gpu`](checkup.md#refusing-the-cpu): a model that would run on the CPU is refused."""

CONTEXT_LENGTH = Variable(_shared_with_ollama("CONTEXT_LENGTH"), 0, parse_count, _A_COUNT)
"""Tokens for each request, where neither it nor the model has `num_ctx`; 0 is
[automatic](planning.md)."""
NUM_PARALLEL = Variable(_shared_with_ollama("NUM_PARALLEL"), 0, parse_count, _A_COUNT)
"""Slots, each with a whole context of its own; 0 is four that [share
one](sharing.md#one-context-several-requests)."""
FLASH_ATTENTION = Variable[bool | None](
    _shared_with_ollama("FLASH_ATTENTION"), None, parse_switch, _A_SWITCH
)
"""`1` or `0`. Unset, it is on where the engine has it."""
KV_CACHE_TYPE = Variable(_shared_with_ollama("KV_CACHE_TYPE"), "", str.lower, "f16, q8_0 or q4_0")
"""The type of cached keys and values, such as `q8_0`, in place of `f16`."""
GPU_OVERHEAD = Variable(_shared_with_ollama("GPU_OVERHEAD"), 0, parse_bytes, "bytes, or 2G")
"""Bytes, or a size such as `2G`, to leave free on each GPU."""
SCHED_SPREAD = Variable(_shared_with_ollama("SCHED_SPREAD"), False, parse_switch, _A_SWITCH)
"""Split a model over all GPUs, even if one would hold it."""
LLM_LIBRARY = Variable(_shared_with_ollama("LLM_LIBRARY"), "", str.lower, "cpu")
"""A value that starts with `cpu` keeps models off the GPUs; others have no effect."""
GO_TEMPLATE = Variable[bool | None](
    _shared_with_ollama("GO_TEMPLATE"), None, parse_switch, _A_SWITCH
)
"""`1` prefers a model's [Go template](templates.md), `0` that of its GGUF. Unset, it is chosen for
each model."""
SPEC = Variable(("STOKER_SPEC",), True, parse_switch, "on or off")
"""[Speculation](speculation.md), for every model that sets no `SPEC` of its own."""
TRAFFIC = Variable(("STOKER_TRAFFIC",), True, parse_switch, "on or off")
"""`off` stops the [record of token counts and timings](tuning.md#your-traffic) that `stoker tune`
weighs by, and keeps the [history of speed](checkup.md#speed-against-its-own-history) in memory."""

CACHE = Variable(("STOKER_CACHE",), True, parse_switch, "on or off")
"""Whether [conversations are saved](conversations.md#settings)."""
CACHE_DIR = Variable[Path | None](("STOKER_CACHE_DIR",), None, parse_folder, "a folder")
"""Where the folder of saved conversations is made, in place of stoker's cache folder."""
CACHE_SIZE = Variable(("STOKER_CACHE_SIZE",), 16 * 2**30, parse_bytes, "a size such as 16G")
"""The most disk that saved conversations take."""
CACHE_EXPIRY = Variable(("STOKER_CACHE_EXPIRY",), 7 * 24 * 3600.0, parse_duration, _A_DURATION)
"""How long a saved conversation is kept after its last use."""

OLLAMA_MODELS = Variable[Path | None](("OLLAMA_MODELS",), None, parse_folder, "a folder")
"""[Ollama's store](models.md), which is read and never written, in place of `~/.ollama/models` and
the Linux service's."""
REGISTRY = Variable(("STOKER_REGISTRY",), "https://registry.ollama.ai", str, "a registry's URL")
"""The [registry](registry.md) where names without a host are pulled and pushed."""
REGISTRY_AUTH = Variable(("STOKER_REGISTRY_AUTH",), "", str, "USER:PASSWORD@HOST")
"""[Logins](registry.md#logging-in) for private registries: `USER:PASSWORD@HOST`, separated by
spaces."""
HUB_URL = Variable(("HF_ENDPOINT",), "https://huggingface.co", str, "a Hugging Face Hub's URL")
"""The Hugging Face Hub that [`hf.co/` models](models.md) come from."""
HUB_OFFLINE = Variable(("HF_HUB_OFFLINE",), False, parse_hub_switch, "1 or 0")
"""Use only what has been downloaded from the Hub."""
MAX_TRANSFER_STREAMS = Variable(
    _shared_with_ollama("MAX_TRANSFER_STREAMS"), 4, parse_count, _A_COUNT
)
"""Connections for one download."""
RELEASES_URL = Variable(
    ("STOKER_RELEASES_URL",),
    "https://api.github.com/repos/ggml-org/llama.cpp/releases",
    str,
    "the URL of a GitHub releases API",
)
"""The releases API that `engine install` asks."""

EDITOR = Variable((*_shared_with_ollama("EDITOR"), "VISUAL", "EDITOR"), "", str, "a command")
"""The editor for a message in `stoker run`."""
NO_HISTORY = Variable(_shared_with_ollama("NOHISTORY"), False, parse_switch, _A_SWITCH)
"""`stoker run` records no chats and no input history."""
