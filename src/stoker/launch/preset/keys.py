"""Every key of a preset: the setting that it makes, and the values that it takes."""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from stoker.launch.config import Choice, ModelConfig, Setting, Source, config_of
from stoker.launch.values import (
    DURATION,
    LAYERS,
    PER_GPU,
    TEXT,
    Layers,
    ValueType,
    keywords,
    one_of,
    whole,
)

T = TypeVar("T")
Preset = Mapping[str, str]
"""Keys in capitals, such as `CTX`, with their values as written."""

MOST_DRAFTED = 64
QUEUE_SCALES = ("0.25x", "0.5x", "2x", "4x")
# Loki's own words, which its recorded launches depend on.
_OFF = ("off", "no", "non", "0")
ON = ("on", "1", "true", "yes", "oui")


@dataclass(frozen=True)
class PresetKey(Generic[T]):
    setting: Setting[T] | None
    """None for a key that is read elsewhere: the server's own, and EXTRA_ARGS."""
    type: ValueType[T]
    tidy: Callable[[str], str] = str.lower
    """Gives the form in which a value is stored."""


def _text(setting: Setting[str] | None, expected: str) -> PresetKey[str]:
    return PresetKey(setting, ValueType(expected, TEXT.parse), tidy=str)


def _matching(pattern: str, expected: str, parse: Callable[[str], T]) -> ValueType[T]:
    def checked(text: str) -> T:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(text)
        return parse(text)

    return ValueType(expected, checked)


def _decimal(setting: Setting[float], pattern: str, expected: str) -> PresetKey[float]:
    return PresetKey(
        setting, _matching(pattern, expected, float), lambda text: text.replace(",", ".")
    )


def _plain_spaces(text: str) -> str:
    """Replaces the no-break spaces that flags have when they are copied from a web page."""
    return re.sub(r"""("[^"]*"|'[^']*')|[\xa0\u202f]""", lambda match: match[1] or " ", text)


def _megabytes(text: str) -> int | None:
    return None if text == "auto" else whole(-1).parse(text)


def _layers(text: str) -> Layers:
    return LAYERS.parse(text) if text.isalpha() else whole(-2).parse(text)


_C = ModelConfig
_DECIMAL = r"(\d{1,9}(\.\d*)?|\.\d+)"
_POSITIVE = (_DECIMAL, "a number of 0 or more, such as 0.7")
_SHARE = (r"0|0?\.\d+|1(\.0*)?", "a number from 0 to 1")
_ON_OFF = one_of({"on": True, "off": False}, "on or off")
_SWITCH = one_of(dict.fromkeys(ON, True) | dict.fromkeys((*_OFF, "false"), False), "on or off")
_TOKENS = whole(1, expected="a number of tokens")
_THREADS = whole(0, expected="a number of threads, or 0 for automatic")
_CACHE_TYPE = keywords("f16", "f32", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
_REASONING = one_of(
    {word: word for word in ("auto", "deepseek", "deepseek-legacy")}
    | dict.fromkeys(("on", "true", "1"), "on")
    | dict.fromkeys(("off", "none", "false", "0", "no", "disable", "disabled"), "off"),
    "on, off or auto",
)
_SPEC = one_of(
    {word: word for word in ("auto", "mtp", "ngram", "mtp+ngram", "ngram+mtp")}
    | dict.fromkeys(_OFF, "off"),
    "off, auto, mtp, ngram, mtp+ngram or ngram+mtp",
)
_SPLIT_MODE = one_of({"tensor": True} | dict.fromkeys(("layer", *_OFF), False), "layer or tensor")
_MARGINS = _matching(
    r"[0-9]{1,7}( *[,/] *[0-9]{1,7}){0,7}",
    "MiB for each of up to 8 cards, such as 1024,2048",
    PER_GPU.parse,
)

# These describe the server and not a model, so a model does not store them.
SERVER_KEYS: dict[str, PresetKey[Any]] = {
    "BIN": _text(None, "the path of a llama-server"),
    "MODEL": _text(None, "a path or a stored name"),
    "HOST": _text(None, "an address"),
    "PORT": PresetKey(None, whole(0, 65535, "a port from 0 to 65535")),
    "API_KEY": _text(None, "a key"),
}
# A bad value of one of these stops the launch.
STRICT_KEYS: dict[str, PresetKey[Any]] = {
    "MMPROJ": _text(_C.projector_name, "a path or a stored name"),
    "MODEL_DRAFT": _text(_C.draft_name, "a path or a stored name"),
    "EXTRA_ARGS": PresetKey(None, ValueType("llama-server's flags", TEXT.parse), _plain_spaces),
    "CUDA_VISIBLE_DEVICES": _text(_C.visible_gpus, "card numbers, such as 0,1"),
    "CTX": PresetKey(_C.context, whole(0, expected="a number of tokens, or 0 for the model's own")),
    "BATCH": PresetKey(_C.batch, _TOKENS),
    "UBATCH": PresetKey(_C.micro_batch, _TOKENS),
    "PARALLEL": PresetKey(_C.slots, whole(-1, 256, "a number of slots, up to 256")),
    "NGL": PresetKey(_C.gpu_layers, ValueType("a number of layers, auto or all", _layers)),
    "KV_TYPE": PresetKey(_C.kv_type, _CACHE_TYPE),
    "KV_TYPE_K": PresetKey(_C.key_type, _CACHE_TYPE),
    "KV_TYPE_V": PresetKey(_C.value_type, _CACHE_TYPE),
    "REASONING": PresetKey(_C.reasoning, _REASONING),
    "REASONING_BUDGET": PresetKey(
        _C.reasoning_budget, whole(-1, expected="a number of tokens, or -1 for no limit")
    ),
    "REASONING_EFFORT": PresetKey(
        _C.reasoning_effort, _matching("[a-z]+", "a level such as low, medium or high", str)
    ),
    "KEEP_ALIVE": PresetKey(_C.keep_alive, DURATION),
    "TEMP": _decimal(_C.temperature, *_POSITIVE),
    "TOP_P": _decimal(_C.top_p, *_SHARE),
    "TOP_K": PresetKey(_C.top_k, whole(-1, expected="a number of tokens, or 0 for all")),
    "MIN_P": _decimal(_C.min_p, *_SHARE),
    "PRESENCE_PENALTY": _decimal(_C.presence_penalty, f"-?{_DECIMAL}", "a number, such as 1.5"),
    "REPEAT_PENALTY": _decimal(_C.repeat_penalty, *_POSITIVE),
}
# With a bad value of one of these, a launch goes ahead as it would without the key.
FORGIVING_KEYS: dict[str, PresetKey[Any]] = {
    "THREADS": PresetKey(_C.threads, _THREADS),
    "THREADS_BATCH": PresetKey(_C.prefill_threads, _THREADS),
    "FIT_TARGET": PresetKey(_C.gpu_margins, _MARGINS),
    "SPLIT_MODE": PresetKey(_C.tensor_mode, _SPLIT_MODE),
    "CACHE_RAM": PresetKey(
        _C.cache_ram, ValueType("MiB, 0 for none, -1 for no limit, or auto", _megabytes)
    ),
    "CACHE_ISOLATE": PresetKey(_C.isolates_keys, _ON_OFF),
    "SIDE_SLOT": PresetKey(_C.side_slot, _SWITCH),
    "SLOT_PERSIST": PresetKey(_C.saves_snapshots, _SWITCH),
    "CTX_CHECKPOINTS": PresetKey(
        _C.checkpoints, whole(0, expected="a number of checkpoints for each slot")
    ),
    "CKPT_MIN_STEP": PresetKey(_C.checkpoint_step, whole(1, expected="a number of tokens above 0")),
    "SPEC": PresetKey(_C.speculation, _SPEC),
    "SPEC_N_MAX": PresetKey(_C.draft_length, whole(1, MOST_DRAFTED, "1 to 64 tokens")),
    "SPEC_SAMPLING": PresetKey(_C.draft_sampling, keywords("greedy", "probabilistic")),
    "REASONING_PRESERVE": PresetKey(_C.preserves_reasoning, _ON_OFF),
    "CUDA_LAUNCH_QUEUES": PresetKey(_C.cuda_launch_queues, keywords("auto", "off", *QUEUE_SCALES)),
    "CUDA_GRAPH_OPT": PresetKey(_C.cuda_graph_optimisation, _ON_OFF),
    "OP_OFFLOAD_MIN_BATCH": PresetKey(
        _C.offload_threshold, whole(1, 2**20, "a number of tokens, such as 128")
    ),
    "LOAD_GUARD": PresetKey(_C.load_guard, _ON_OFF),
    "TRUNCATE": PresetKey(_C.truncate, _ON_OFF),
}
MODEL_KEYS = STRICT_KEYS | FORGIVING_KEYS
KEYS = SERVER_KEYS | MODEL_KEYS
KEY_OF: dict[Setting[Any], str] = {key.setting: name for name, key in KEYS.items() if key.setting}

# Loki's chat assistant reads these. They mean nothing to a server.
ASSISTANT_KEYS = {
    *("REASONING_ECHO", "PREWARM", "PROJ_SNAPSHOT", "KEEP_TURN_IMAGES", "NUDGE_IN_TOOL"),
    *("COMPACT", "COMPACT_CONTINUATION", "MEM_MODE"),
}
# What llama-server and Ollama call the same things.
_OTHER_NAMES = {
    **dict.fromkeys(("CTX_SIZE", "NUM_CTX", "N_CTX", "CONTEXT", "CONTEXT_LENGTH"), "CTX"),
    **dict.fromkeys(("N_GPU_LAYERS", "GPU_LAYERS", "NUM_GPU"), "NGL"),
    **dict.fromkeys(("N_PARALLEL", "NUM_PARALLEL", "SLOTS"), "PARALLEL"),
    "BATCH_SIZE": "BATCH",
    "UBATCH_SIZE": "UBATCH",
    "CACHE_TYPE_K": "KV_TYPE_K",
    "CACHE_TYPE_V": "KV_TYPE_V",
    "KV_CACHE_TYPE": "KV_TYPE",
    "TEMPERATURE": "TEMP",
}


def tidy_value(name: str, value: str) -> str:
    return KEYS[name].tidy(value.strip())


def value_fault(name: str, value: str) -> str | None:
    """Says what is wrong with a value. An empty one stands for the default."""
    try:
        if value:
            KEYS[name].type.parse(value)
    except ValueError:
        return f"{name} is {value[:80]!r}. Give {KEYS[name].type.expected}."
    return None


def from_keys(preset: Preset, source: Source) -> ModelConfig:
    """Returns the settings that a preset's keys make, but for EXTRA_ARGS."""
    choices: list[Choice[Any]] = []
    for name, key in KEYS.items():
        if not (key.setting and (text := preset.get(name, "").strip())):
            continue
        written = f"{name}={text}"
        try:
            choices.append(Choice(key.setting, key.type.parse(key.tidy(text)), source, written))
        except ValueError:
            choices.append(Choice(ModelConfig.unreadable_keys, (written,), source))
    return config_of(choices)


def suggest_key(name: str) -> str | None:
    meant = {**{key: key for key in (*KEYS, *ASSISTANT_KEYS, "EXTERNAL")}, **_OTHER_NAMES}
    name = name.replace("-", "_").strip("_").removeprefix("LLAMA_ARG_")
    return next((meant[key] for key in difflib.get_close_matches(name, meant, 1, 0.65)), None)


def unknown_key(name: str) -> str:
    suggestion = suggest_key(name)
    advice = f"Did you mean {suggestion}?" if suggestion else "`stoker config --help` lists them."
    return f"{name[:80]!r} is not a preset key. {advice}"
