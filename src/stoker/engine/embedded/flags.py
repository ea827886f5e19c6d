"""How each core flag sets the wheel's parameters. Tests check each row against llama.cpp."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import xllamacpp as x

Apply = Callable[[Any, str], None]
TRUE_WORDS = ("on", "enabled", "true", "1")
_FALSE_WORDS = ("off", "disabled", "false", "0")


@dataclass(frozen=True)
class Flag:
    names: tuple[str, ...]
    negations: tuple[str, ...]
    metavar: str
    """Empty for a switch, which is applied with `on` or `off`."""
    variable: str
    apply: Apply
    help: str


def _flag(spelling: str, variable: str, apply: Apply, help: str) -> Flag:
    """`spelling` is `NAMES [VALUE]`, or `NAMES / NEGATIONS`."""
    positive, _, negative = spelling.partition(" / ")
    names = positive.split()
    metavar = "" if names[-1].startswith("-") else names.pop()
    variable = f"LLAMA_{variable}" if variable else ""
    return Flag(tuple(names), tuple(negative.split()), metavar, variable, apply, help)


def _set(path: str, convert: Callable[[str], object] = int) -> Apply:
    *parents, field = path.split(".")
    return lambda params, text: setattr(reduce(getattr, parents, params), field, convert(text))


def _switch(path: str, *, inverted: bool = False) -> Apply:
    return _set(path, lambda text: (text == "on") != inverted)


def _choice(choices: Mapping[str, object]) -> Callable[[str], object]:
    def convert(text: str) -> object:
        if text not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return choices[text]

    return convert


def _on_off_auto(on: object, off: object, auto: object) -> Callable[[str], object]:
    words = {**dict.fromkeys(TRUE_WORDS, on), **dict.fromkeys(_FALSE_WORDS, off)}
    return _choice({**words, "auto": auto, "-1": auto})


def _members(enum: Any, prefix: str, dash: str = "-") -> dict[str, object]:
    return {m.name.removeprefix(prefix).lower().replace("_", dash): m for m in enum}


def _sampler(field: str, bit: str, convert: Callable[[str], object] = float) -> Apply:
    def apply(params: Any, text: str) -> None:
        setattr(params.sampling, field, convert(text))
        # Without its bit, a value in the model's metadata wins over the flag.
        bits = x.common_params_sampling_config
        params.sampling.user_sampling_config |= bits[f"COMMON_PARAMS_SAMPLING_CONFIG_{bit}"]

    return apply


def _threads(text: str) -> int:
    return int(text) if int(text) > 0 else os.cpu_count() or 1


def _layers(text: str) -> int:
    return {"auto": -1, "all": -2}.get(text) or int(text)


def _folder(text: str) -> str:
    if not Path(text).is_dir():
        raise ValueError(f"not a directory: {text}")
    return text if text.endswith(os.sep) else text + os.sep  # The engine only concatenates.


def _rerank(params: Any, _: str) -> None:
    params.embedding = True
    params.pooling_type = x.llama_pooling_type.LLAMA_POOLING_TYPE_RANK


def _template_arguments(params: Any, text: str) -> None:
    if not isinstance(arguments := json.loads(text), dict):
        raise ValueError("expected a JSON object")
    encoded = {key: json.dumps(value, separators=(",", ":")) for key, value in arguments.items()}
    params.default_template_kwargs = params.default_template_kwargs | encoded


def _reasoning(params: Any, text: str) -> None:
    params.enable_reasoning = choice = _on_off_auto(1, 0, -1)(text)
    if choice != -1:
        _template_arguments(params, json.dumps({"enable_thinking": bool(choice)}))


def _speculation(params: Any, text: str) -> None:
    kind = _choice(_members(x.common_speculative_type, "COMMON_SPECULATIVE_TYPE_"))
    params.speculative.types = [*params.speculative.types, *map(kind, text.split(","))]


_FLASH = _members(x.llama_flash_attn_type, "LLAMA_FLASH_ATTN_TYPE_")
_flash = _on_off_auto(_FLASH["enabled"], _FLASH["disabled"], _FLASH["auto"])
_TYPES = _members(x.ggml_type, "GGML_TYPE_", "_")
_KV_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1")
_kv_type = _choice({name: _TYPES[name] for name in _KV_TYPES})
_LOAD_MODES = _members(x.llama_load_mode, "LLAMA_LOAD_MODE_", "+")
_LOAD_MODES["dio"] = _LOAD_MODES.pop("direct+io")
_pooling = _choice(_members(x.llama_pooling_type, "LLAMA_POOLING_TYPE_"))
_thoughts = _choice(_members(x.common_reasoning_format, "COMMON_REASONING_FORMAT_"))

# fmt: off
FLAGS = (
    _flag("-m --model FNAME", "ARG_MODEL", _set("model.path", str), "the GGUF file"),
    _flag("-mm --mmproj FILE", "ARG_MMPROJ", _set("mmproj.path", str), "the projector"),
    _flag("-a --alias STRING", "ARG_ALIAS",
          _set("model_alias", lambda text: set(text.split(","))), "the model's names"),
    _flag("--host HOST", "ARG_HOST",
          _set("hostnames", lambda text: text.split(",")), "addresses, or a path ending in .sock"),
    _flag("--port PORT", "ARG_PORT", _set("port"), "port to listen on"),
    _flag("--api-key KEY", "API_KEY", _set("api_keys", lambda text: text.split(",")), "API keys"),
    _flag("--ui --webui / --no-ui --no-webui", "ARG_UI", _switch("ui"), "serve the chat page"),
    _flag("--metrics", "ARG_ENDPOINT_METRICS", _switch("endpoint_metrics"), "serve /metrics"),
    _flag("--slots / --no-slots", "ARG_ENDPOINT_SLOTS", _switch("endpoint_slots"), "serve /slots"),
    _flag("--slot-save-path PATH", "ARG_SLOT_SAVE_PATH",
          _set("slot_save_path", _folder), "folder for saved slots"),
    _flag("-lv --verbosity --log-verbosity N", "ARG_LOG_VERBOSITY", _set("verbosity"), "log level"),
    _flag("-c --ctx-size N", "ARG_CTX_SIZE", _set("n_ctx"), "context size; 0 is the model's"),
    _flag("-n --predict --n-predict N", "ARG_N_PREDICT", _set("n_predict"), "longest reply"),
    _flag("-b --batch-size N", "ARG_BATCH", _set("n_batch"), "logical batch size"),
    _flag("-ub --ubatch-size N", "ARG_UBATCH", _set("n_ubatch"), "physical batch size"),
    _flag("-np --parallel N", "ARG_N_PARALLEL", _set("n_parallel"), "slots; -1 is automatic"),
    _flag("-t --threads N", "ARG_THREADS", _set("cpuparams.n_threads", _threads), "threads"),
    _flag("-tb --threads-batch N", "",
          _set("cpuparams_batch.n_threads", _threads), "threads for the prompt"),
    _flag("-ngl --gpu-layers --n-gpu-layers N", "ARG_N_GPU_LAYERS",
          _set("n_gpu_layers", _layers), "layers on the GPU: a number, 'auto' or 'all'"),
    _flag("-fa --flash-attn [on|off|auto]", "ARG_FLASH_ATTN",
          _set("flash_attn_type", _flash), "flash attention"),
    _flag("-ctk --cache-type-k TYPE", "ARG_CACHE_TYPE_K", _set("cache_type_k", _kv_type), "K type"),
    _flag("-ctv --cache-type-v TYPE", "ARG_CACHE_TYPE_V", _set("cache_type_v", _kv_type), "V type"),
    _flag("-lm --load-mode MODE", "ARG_LOAD_MODE",
          _set("load_mode", _choice(_LOAD_MODES)), ", ".join(_LOAD_MODES)),
    _flag("--repack / -nr --no-repack", "ARG_REPACK",
          _switch("no_extra_bufts", inverted=True), "repack weights for this CPU"),
    _flag("--warmup / --no-warmup", "", _switch("warmup"), "run the model once at start"),
    _flag("-kvu --kv-unified / -no-kvu --no-kv-unified", "ARG_KV_UNIFIED",
          _switch("kv_unified"), "one KV pool for all slots"),
    _flag("-cram --cache-ram N", "ARG_CACHE_RAM", _set("cache_ram_mib"), "prompt cache in MiB"),
    _flag("--cache-idle-slots / --no-cache-idle-slots", "ARG_CACHE_IDLE_SLOTS",
          _switch("cache_idle_slots"), "move idle slots to the prompt cache"),
    _flag("--cache-reuse N", "ARG_CACHE_REUSE", _set("n_cache_reuse"), "smallest chunk to reuse"),
    _flag("--swa-full", "ARG_SWA_FULL", _switch("swa_full"), "full-size sliding-window cache"),
    _flag("--context-shift / --no-context-shift", "ARG_CONTEXT_SHIFT",
          _switch("ctx_shift"), "drop old tokens when the context is full"),
    _flag("--embedding --embeddings", "ARG_EMBEDDINGS", _switch("embedding"), "serve embeddings"),
    _flag("--rerank --reranking", "ARG_RERANKING", _rerank, "serve reranking"),
    _flag("--pooling {none,mean,cls,last,rank}", "ARG_POOLING",
          _set("pooling_type", _pooling), "pooling of embeddings"),
    _flag("--jinja / --no-jinja", "ARG_JINJA", _switch("use_jinja"), "render Jinja templates"),
    _flag("--chat-template JINJA_TEMPLATE", "ARG_CHAT_TEMPLATE",
          _set("chat_template", str), "the chat template"),
    _flag("--chat-template-file JINJA_TEMPLATE_FILE", "ARG_CHAT_TEMPLATE_FILE",
          _set("chat_template", lambda path: Path(path).read_text("utf-8")), "its file"),
    _flag("--chat-template-kwargs STRING", "ARG_CHAT_TEMPLATE_KWARGS",
          _template_arguments, "its arguments, as JSON"),
    _flag("-rea --reasoning [on|off|auto]", "ARG_REASONING", _reasoning, "let the model think"),
    _flag("--reasoning-format FORMAT", "ARG_THINK",
          _set("reasoning_format", _thoughts), "where thoughts are returned"),
    _flag("-s --seed SEED", "", _set("sampling.seed", lambda text: int(text) % 2**32), "seed"),
    _flag("--temp --temperature N", "ARG_TEMPERATURE", _sampler("temp", "TEMP"), "temperature"),
    _flag("--top-k N", "ARG_TOP_K", _sampler("top_k", "TOP_K", int), "top-k sampling"),
    _flag("--top-p N", "ARG_TOP_P", _sampler("top_p", "TOP_P"), "top-p sampling"),
    _flag("--min-p N", "ARG_MIN_P", _sampler("min_p", "MIN_P"), "min-p sampling"),
    _flag("--repeat-penalty N", "ARG_REPEAT_PENALTY",
          _sampler("penalty_repeat", "PENALTY_REPEAT"), "penalty on repeats"),
    _flag("--spec-type TYPES", "ARG_SPEC_TYPE",
          _speculation, "kinds of speculation, such as draft-simple, draft-mtp, ngram-simple"),
    _flag("--spec-draft-model -md --model-draft FNAME", "ARG_SPEC_DRAFT_MODEL",
          _set("speculative.draft.mparams.path", str), "the draft model"),
    _flag("--spec-draft-n-max N", "ARG_SPEC_DRAFT_N_MAX",
          _set("speculative.draft.n_max"), "longest draft"),
    _flag("--spec-ngram-simple-size-n N", "",
          _set("speculative.ngram_simple.size_n"), "tokens to look up"),
    _flag("--spec-ngram-simple-size-m N", "",
          _set("speculative.ngram_simple.size_m"), "tokens to draft"),
)
# fmt: on
