"""Every key of a preset, with the values that it takes."""

import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass

from stoker.plan.preset.drafts import MOST_DRAFTED
from stoker.plan.preset.environment import LARGEST_OFFLOAD_THRESHOLD, QUEUE_SCALES
from stoker.plan.preset.inputs import SWITCHED_OFF, SWITCHED_ON, integer
from stoker.plan.preset.placement import FIT_TARGET
from stoker.plan.preset.reasoning import NO_REASONING
from stoker.plan.preset.speculation import MODES


@dataclass(frozen=True)
class Key:
    expected: str
    accepts: Callable[[str], object]
    tidy: Callable[[str], str] = str.lower
    """The engine takes keywords only in lower case, and would read the number 0,7 as 0."""


def _text(expected: str) -> Key:
    return Key(expected, bool, tidy=str)


def _decimal(expected: str, pattern: str) -> Key:
    return Key(expected, re.compile(pattern, re.ASCII).fullmatch, lambda v: v.replace(",", "."))


def _words(*shown: str, also: tuple[str, ...] = ()) -> Key:
    return Key(f"{', '.join(shown[:-1])} or {shown[-1]}", {*shown, *also}.__contains__)


def _whole(expected: str, low: int, high: int = 2**31 - 1, also: tuple[str, ...] = ()) -> Key:
    def accepts(text: str) -> bool:
        number = integer(text)
        return text in also if number is None else low <= number <= high

    return Key(expected, accepts)


def _plain_spaces(text: str) -> str:
    """Flags that are copied from a web page often have no-break spaces between them."""
    return re.sub(r"""("[^"]*"|'[^']*')|[\xa0\u202f]""", lambda match: match[1] or " ", text)


_DECIMAL = r"(\d{1,9}(\.\d*)?|\.\d+)"
_NUMBER = _decimal("a number of 0 or more, such as 0.7", _DECIMAL)
_SHARE = _decimal("a number from 0 to 1", r"0|0?\.\d+|1(\.0*)?")
_SWITCH = _words("on", "off", also=(*SWITCHED_ON, *SWITCHED_OFF, "false"))
_ON_OFF = _words("on", "off")
_CACHE_TYPE = _words("f16", "f32", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
_FORMATS = ("deepseek", "deepseek-legacy")

# These describe the server and not a model, so a model does not store them.
SERVER_KEYS = {
    "BIN": _text("the path of a llama-server"),
    "MODEL": _text("a path or a stored name"),
    "HOST": _text("an address"),
    "PORT": _whole("a port from 0 to 65535", 0, 65535),
    "API_KEY": _text("a key"),
}
# The planner hands these to the engine unchecked, so a bad value has to stop the launch.
_PASSED_ON = {
    "MMPROJ": _text("a path or a stored name"),
    "MODEL_DRAFT": _text("a path or a stored name"),
    "EXTRA_ARGS": Key("llama-server's flags", bool, _plain_spaces),
    "CUDA_VISIBLE_DEVICES": _text("card numbers, such as 0,1"),
    "CTX": _whole("a number of tokens, or 0 for the model's own", 0),
    "BATCH": _whole("a number of tokens", 1),
    "UBATCH": _whole("a number of tokens", 1),
    "PARALLEL": _whole("a number of slots, up to 256", -1, 256),
    "NGL": _whole("a number of layers, auto or all", -2, also=("auto", "all")),
    "KV_TYPE": _CACHE_TYPE,
    "KV_TYPE_K": _CACHE_TYPE,
    "KV_TYPE_V": _CACHE_TYPE,
    "REASONING": _words("on", "off", "auto", also=(*NO_REASONING, *_FORMATS, "true", "1")),
    "REASONING_BUDGET": _whole("a number of tokens, or -1 for no limit", -1),
    "REASONING_EFFORT": Key("a level such as low, medium or high", str.isalpha),
    "TEMP": _NUMBER,
    "TOP_P": _SHARE,
    "TOP_K": _whole("a number of tokens, or 0 for all", -1),
    "MIN_P": _SHARE,
    "PRESENCE_PENALTY": _decimal("a number, such as 1.5", f"-?{_DECIMAL}"),
    "REPEAT_PENALTY": _NUMBER,
}
# With a bad value, a launch goes ahead as it would without the key.
FORGIVING_KEYS = {
    "THREADS": _whole("a number of threads, or 0 for automatic", 0),
    "THREADS_BATCH": _whole("a number of threads, or 0 for automatic", 0),
    "FIT_TARGET": Key("MiB for each of up to 8 cards, such as 1024,2048", FIT_TARGET.fullmatch),
    "SPLIT_MODE": _words("layer", "tensor", also=SWITCHED_OFF),
    "CACHE_RAM": _whole("MiB, 0 for none, -1 for no limit, or auto", -1, also=("auto",)),
    "CACHE_ISOLATE": _ON_OFF,
    "SIDE_SLOT": _SWITCH,
    "SLOT_PERSIST": _SWITCH,
    "CTX_CHECKPOINTS": _whole("a number of checkpoints for each slot", 0),
    "CKPT_MIN_STEP": _whole("a number of tokens above 0", 1),
    "SPEC": _words("off", *MODES, also=SWITCHED_OFF),
    "SPEC_N_MAX": _whole("1 to 64 tokens", 1, MOST_DRAFTED),
    "SPEC_SAMPLING": _words("greedy", "probabilistic"),
    "REASONING_PRESERVE": _ON_OFF,
    "CUDA_LAUNCH_QUEUES": _words("auto", "off", *QUEUE_SCALES),
    "CUDA_GRAPH_OPT": _ON_OFF,
    "OP_OFFLOAD_MIN_BATCH": _whole("a number of tokens, such as 128", 1, LARGEST_OFFLOAD_THRESHOLD),
    "LOAD_GUARD": _ON_OFF,
    "TRUNCATE": _ON_OFF,
}
MODEL_KEYS = _PASSED_ON | FORGIVING_KEYS
KEYS = SERVER_KEYS | MODEL_KEYS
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
    """An empty value is no fault: it stands for the default."""
    if not value or KEYS[name].accepts(value):
        return None
    return f"{name} is {value[:80]!r}. Give {KEYS[name].expected}."


def suggest_key(name: str) -> str | None:
    meant = {**{key: key for key in (*KEYS, *ASSISTANT_KEYS, "EXTERNAL")}, **_OTHER_NAMES}
    name = name.replace("-", "_").strip("_").removeprefix("LLAMA_ARG_")
    return next((meant[key] for key in difflib.get_close_matches(name, meant, 1, 0.65)), None)


def unknown_key(name: str) -> str:
    suggestion = suggest_key(name)
    advice = f"Did you mean {suggestion}?" if suggestion else "`stoker config --help` lists them."
    return f"{name[:80]!r} is not a preset key. {advice}"
