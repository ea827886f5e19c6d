"""The settings, each with the environment variable that gives it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from stoker.settings.paths import Paths, find_paths
from stoker.settings.values import (
    ADDRESS,
    AT_LEAST_ONE,
    BYTES,
    COUNT,
    DEFAULT_ADDRESS,
    DURATION,
    HUB_SWITCH,
    LIST,
    SIZE,
    SWITCH,
    TEXT,
    TIMEOUT,
    URL,
    WORD,
    Address,
    Kind,
    Variable,
    own,
    read_all,
    shared,
)

_NAMES_CPU = Kind(lambda text: text.lower().startswith("cpu"))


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
    return Settings(find_paths(environ), **read_all(Settings, environ))
