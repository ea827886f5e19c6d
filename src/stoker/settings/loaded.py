import math
import os
from collections.abc import Mapping
from dataclasses import dataclass

from stoker.facts.launch import Habits
from stoker.settings import variables
from stoker.settings.paths import Paths, find_paths
from stoker.settings.values import Address


@dataclass(frozen=True)
class Settings:
    paths: Paths
    address: Address
    api_key: str | None
    engine: str | None
    uses_kernels: bool
    releases_url: str
    registry_url: str
    registry_auth: str
    hub_url: str
    hub_offline: bool
    keep_alive: float
    load_guard: bool
    load_timeout: float
    hang_timeout: float
    client_timeout: float
    max_loaded_models: int
    max_memory: int | None
    max_queue: int
    requires_gpu: bool
    speculates: bool
    cache: bool
    cache_size: int
    cache_expiry: float
    records_traffic: bool
    habits: Habits
    go_template: bool | None
    obeys_control_tokens: bool
    max_transfer_streams: int
    logs_polls: bool
    editor: str
    no_history: bool
    origins: tuple[str, ...]


def load_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    return Settings(
        paths=find_paths(environ),
        address=variables.HOST.read(environ),
        api_key=variables.API_KEY.read(environ),
        engine=variables.ENGINE.read(environ),
        uses_kernels=variables.KERNELS.read(environ),
        releases_url=variables.RELEASES_URL.read(environ),
        registry_url=variables.REGISTRY.read(environ).rstrip("/"),
        registry_auth=variables.REGISTRY_AUTH.read(environ),
        hub_url=variables.HUB_URL.read(environ).rstrip("/"),
        hub_offline=variables.HUB_OFFLINE.read(environ),
        keep_alive=variables.KEEP_ALIVE.read(environ),
        load_guard=variables.LOAD_GUARD.read(environ),
        load_timeout=variables.LOAD_TIMEOUT.read(environ) or math.inf,
        hang_timeout=variables.HANG_TIMEOUT.read(environ) or math.inf,
        client_timeout=variables.CLIENT_TIMEOUT.read(environ) or math.inf,
        max_loaded_models=variables.MAX_LOADED_MODELS.read(environ),
        max_memory=variables.MAX_MEMORY.read(environ),
        max_queue=variables.MAX_QUEUE.read(environ),
        requires_gpu=variables.REQUIRE_GPU.read(environ),
        speculates=variables.SPEC.read(environ),
        cache=variables.CACHE.read(environ),
        cache_size=variables.CACHE_SIZE.read(environ),
        cache_expiry=variables.CACHE_EXPIRY.read(environ),
        records_traffic=variables.TRAFFIC.read(environ),
        no_history=variables.NO_HISTORY.read(environ),
        origins=variables.ORIGINS.read(environ),
        habits=Habits(
            context=variables.CONTEXT_LENGTH.read(environ),
            slots=variables.NUM_PARALLEL.read(environ),
            flash_attention=variables.FLASH_ATTENTION.read(environ),
            cache_type=variables.KV_CACHE_TYPE.read(environ),
            gpu_overhead=variables.GPU_OVERHEAD.read(environ),
            spreads=variables.SCHED_SPREAD.read(environ),
            is_cpu_only=variables.LLM_LIBRARY.read(environ).startswith("cpu"),
        ),
        go_template=variables.GO_TEMPLATE.read(environ),
        obeys_control_tokens=variables.OBEY_CONTROL_TOKENS.read(environ),
        max_transfer_streams=variables.MAX_TRANSFER_STREAMS.read(environ) or 1,
        logs_polls=variables.DEBUG.read(environ),
        editor=variables.EDITOR.read(environ),
    )
