"""What each layer of a model keeps of earlier tokens: a KV cache, or a fixed recurrent state.

The tables hold what llama.cpp knows about an architecture and the GGUF file does not say. They
come from `create_memory` and each model's `load_arch_hparams` at the commit that stoker builds.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

# Twice llama.cpp's own limit, so a file that claims more never loads.
MOST_LAYERS = 1024
_LARGEST = 2**32 - 1
_GLM_5_2_CONTEXT = 2**20
_SPARSE_RATIO = 4


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


class WindowPattern(NamedTuple):
    """Which layers attend to a sliding window, where the file has no pattern of its own."""

    period: int = 1
    """Of so many layers one attends to everything; 0 is none of them."""
    full_first: bool = False
    default_size: int = 0
    fixed_size: int = 0
    """Used whatever size the file gives."""


class Recurrence(NamedTuple):
    layers: Literal["only", "beside", "headless", "interval"]
    """All, in place of attention or beside it; those without KV heads; all but each n-th."""
    state: Literal["ssm", "rwkv", "shortconv", "kda", "lightning", "cca", "channels"]
    interval: int = 4


_LISTED_WINDOWS = _names("""
    beam dflash domynedge dots3note flint gemma4 gemma4-assistant granite_swa inkling2
    inkling2_loop kolibri1 lfm3 maion-coder maple mimo2 muse-spark spark2_5 step35
""")
# An architecture that is not here keeps a full cache even if its file gives a window, as phi3 does.
WINDOWS = {
    **dict.fromkeys(_LISTED_WINDOWS, WindowPattern()),
    **dict.fromkeys(_names("afmoe cohere2 limite mellum muse-glimmer olmo2"), WindowPattern(4)),
    **dict.fromkeys(_names("cohere2moe laguna"), WindowPattern(4, full_first=True)),
    **dict.fromkeys(_names("deepseek4 deepseek41 lfm2"), WindowPattern(0)),
    **dict.fromkeys(_names("gemma3n ricursive"), WindowPattern(5)),
    "exaone-moe": WindowPattern(4, default_size=128),
    "exaone4": WindowPattern(4, default_size=4096),
    "gemma2": WindowPattern(2, default_size=4096),
    "gemma3": WindowPattern(6),
    "gpt-oss": WindowPattern(2),
    "llama4": WindowPattern(4, default_size=8192, fixed_size=8192),
    "plamo3": WindowPattern(8),
    "smallthinker": WindowPattern(4, full_first=True, fixed_size=4096),
}
EXAONE4_WINDOWED_LAYERS = 64
"""Only the model of this depth has a window."""
GEMMA3N_CACHED_LAYERS = 20

RECURRENCES = {
    **dict.fromkeys(_names("mamba mamba2"), Recurrence("only", "ssm")),
    **dict.fromkeys(_names("arwkv7 rwkv6 rwkv6qwen2 rwkv7"), Recurrence("only", "rwkv")),
    **dict.fromkeys(
        _names("granitehybrid jamba metis16 nemotron_h nemotron_h_moe plamo2"),
        Recurrence("headless", "ssm"),
    ),
    **dict.fromkeys(_names("lfm2 lfm2moe lfm3"), Recurrence("headless", "shortconv")),
    **dict.fromkeys(
        _names("bailingmoe3 glm5-next kimi-k3 kimi-k31 kimi-linear"), Recurrence("headless", "kda")
    ),
    **dict.fromkeys(
        _names("clover_moe qwen35 qwen35moe qwen3next qwen4exp zonos3"),
        Recurrence("interval", "ssm"),
    ),
    **dict.fromkeys(_names("inkling2 inkling2_loop"), Recurrence("beside", "channels")),
    "falcon-h1": Recurrence("beside", "ssm"),
    "minimax-01": Recurrence("interval", "lightning", interval=8),
    "zaya1": Recurrence("beside", "cca"),
}
# A layer of these that has a feed-forward network has nothing else.
SEPARATE_FEED_FORWARD = _names("nemotron_h nemotron_h_moe")

# Sparse attention keeps a second cache, of so many index keys for each token.
INDEX_KEYS = {
    **dict.fromkeys(
        _names("deepseek32 dots3note glm-dsa hy_v4 kimi-k31 minimax-m3 mistral-large4"), 1
    ),
    "glm5-next": 3,
    "qwen4exp": 1,
}
ALWAYS_INDEXED = _names("deepseek32 qwen4exp")
# Each slot of these has a window, and a compressed cache of the rest.
COMPRESSED = _names("deepseek4 deepseek41")

WITHOUT_CACHE = _names("""
    bert clef dream eurobert gemma-embedding gemma-embedding2 jina-bert-v2 jina-bert-v3 kokoro
    llada llada-moe modern-bert neo-bert nomic-bert nomic-bert-moe rnd1 tiny-voca
    wavtokenizer-dec
""")
_PLAIN = _names("""
    apertus arcee arctic baichuan bailingmoe bailingmoe2 bitnet bloom chameleon chatglm
    codeshell cogvlm command-r dbrx deci deepseek deepseek2 deepseek2-ocr dots1 eagle3 ernie4_5
    ernie4_5-moe exaone falcon gemma glm4 glm4moe gpt2 gptj gptneox granite granitemoe
    graniteswitch grok grovemoe hrm_text hunyuan-dense hunyuan-moe hunyuan_vl hy_v3 internlm2
    jais jais2 k2-horizon llama llama-embed maincoder minicpm minicpm3 minimax-m2 mistral3
    mistral4 moshi mpt nanbeige nemotron olmo olmoe openelm orion paddleocr pangu-embedded phi2
    phi3 phimoe plamo plm pockettts qwen qwen2 qwen2moe qwen2vl qwen3 qwen3moe qwen3tts qwen3vl
    qwen3vlmoe refact seed_oss sensenova_u1 smollm3 stablelm starcoder starcoder2 t5 t5encoder
    talkie vllm-decision2 xing4_0 xverse
""")
KNOWN = _PLAIN | WITHOUT_CACHE | {*WINDOWS, *RECURRENCES, *INDEX_KEYS}
OLLAMA_NAMES = {"gptoss": "gpt-oss", "qwen25vl": "qwen2vl"}
"""What llama.cpp calls the architectures that Ollama's files name otherwise."""


def _whole(value: object) -> int | None:
    return int(value) if isinstance(value, int) and 0 <= value <= _LARGEST else None


class Hparams:
    """A model's hyperparameters. One that is missing or no sane number reads as 0."""

    def __init__(self, architecture: str, values: Mapping[str, object]) -> None:
        self.architecture = architecture
        self._values = values
        self.blocks = min(self.number("block_count"), MOST_LAYERS)
        self.trunk = max(self.blocks - self.number("nextn_predict_layers"), 0)
        """The blocks before those that predict further tokens (MTP)."""
        self.width = self.number("embedding_length")
        self.heads = self.each("attention.head_count")
        self.kv_heads = self.each("attention.head_count_kv") or self.heads or [0] * self.blocks
        head = self.width // self.heads[0] if self.heads and self.heads[0] else 0
        self.key_length = self.number("attention.key_length", head)
        self.value_length = self.number("attention.value_length", head)
        self.has_ssm = any(key.startswith("ssm.") for key in values)

    def number(self, key: str, default: int = 0) -> int:
        number = _whole(self._values.get(key))
        return default if number is None else number

    def items(self, key: str) -> list[int]:
        """Returns nothing unless the key holds an array."""
        value = self._values.get(key)
        return [_whole(item) or 0 for item in value] if isinstance(value, tuple | list) else []

    def each(self, key: str) -> list[int]:
        """Returns a number for each block, or nothing without the key."""
        if items := self.items(key):
            return (items + [0] * self.blocks)[: self.blocks]
        number = _whole(self._values.get(key))
        return [] if number is None else [number] * self.blocks

    def largest(self, key: str) -> int:
        return max(self.items(key), default=self.number(key))

    def text(self, key: str) -> str:
        value = self._values.get(key)
        return value if isinstance(value, str) else ""


def _recurrence(model: Hparams) -> Recurrence | None:
    if model.architecture in KNOWN or not ssm_elements(model):
        return RECURRENCES.get(model.architecture)
    has_interval = model.number("full_attention_interval")
    return Recurrence("interval" if has_interval else "headless", "ssm")


def _recurrent_layers(model: Hparams, kind: Recurrence) -> list[bool]:
    if kind.layers == "headless":
        return [not heads for heads in model.kv_heads]
    if kind.layers != "interval":
        return [True] * model.blocks
    if listed := model.each("attention.recurrent_layers"):
        return list(map(bool, listed))
    interval = model.number("full_attention_interval") or kind.interval
    return [(index + 1) % interval != 0 for index in range(model.blocks)]


def _state_elements(model: Hparams, kind: Recurrence, index: int) -> int:
    return _STATES[kind.state](model) + _ngram_state(model, index)


def _history(model: Hparams, key: str, default: int = 0) -> int:
    """A convolution remembers one input fewer than its kernel spans."""
    return max((model.number(key) or default) - 1, 0)


def ssm_elements(model: Hparams) -> int:
    inner, state = model.number("ssm.inner_size"), model.number("ssm.state_size")
    channels = inner + 2 * model.number("ssm.group_count") * state
    return _history(model, "ssm.conv_kernel") * channels + state * inner


def _rwkv(model: Hparams) -> int:
    return model.width * (model.number("token_shift_count", 2) + model.number("wkv.head_size"))


def _shortconv(model: Hparams) -> int:
    return model.width * _history(model, "shortconv.l_cache")


def _kda(model: Hparams) -> int:
    size = model.number("kda.head_dim")
    return max(model.heads, default=0) * size * (3 * _history(model, "ssm.conv_kernel", 4) + size)


def _lightning(model: Hparams) -> int:
    return max(model.heads, default=0) * model.key_length**2


def _cca(model: Hparams) -> int:
    kv_heads = max(model.kv_heads)
    channels = (max(model.heads, default=0) + kv_heads) * model.key_length
    return 2 * _history(model, "ssm.conv_kernel") * channels + kv_heads * model.value_length // 2


def _channels(model: Hparams) -> int:
    channels = 2 * max(model.kv_heads) * model.key_length + 2 * model.width
    return channels * _history(model, "shortconv.l_cache")


def _ngram_state(model: Hparams, index: int) -> int:
    """Returns the state of a layer with n-gram embeddings."""
    if index not in model.items("ple.layers"):
        return 0
    streams = model.number("ple.ngram_size") * model.number("hyper_connection.count")
    return _history(model, "ple.conv_kernel") * streams * model.width


_STATES: dict[str, Callable[[Hparams], int]] = {
    "ssm": ssm_elements,
    "rwkv": _rwkv,
    "shortconv": _shortconv,
    "kda": _kda,
    "lightning": _lightning,
    "cca": _cca,
    "channels": _channels,
}


@dataclass(frozen=True)
class Cache:
    """`keys` and `values` are elements for each cell."""

    keys: int
    values: int = 0
    window: int = 0
    tokens_per_cell: int = 1
    is_always_per_slot: bool = False
    is_index: bool = False


@dataclass(frozen=True)
class LayerMemory:
    caches: tuple[Cache, ...] = ()
    state: int = 0
    """32-bit elements for each slot."""
    is_mtp: bool = False


def describe_layers(model: Hparams) -> tuple[LayerMemory, ...]:
    if model.architecture in WITHOUT_CACHE:
        return (LayerMemory(),) * model.blocks
    if model.architecture in COMPRESSED:
        return tuple(_compressed_layer(model, index) for index in range(model.blocks))
    kind = _recurrence(model)
    recurs = _recurrent_layers(model, kind) if kind else [False] * model.blocks
    owners, indexed = _cache_owners(model), _index_keys(model)
    is_separate = model.architecture in SEPARATE_FEED_FORWARD
    skipped = (model.each("feed_forward_length") if is_separate else []) or [0] * model.blocks
    layers = []
    for index, window in enumerate(_windows(model)):
        if index >= model.trunk:
            layers.append(LayerMemory((_attention(model, index, window),), is_mtp=True))
            continue
        caches, state = [], 0
        if kind and recurs[index] and not skipped[index]:
            state = _state_elements(model, kind, index)
        if not skipped[index] and (not recurs[index] or (kind and kind.layers == "beside")):
            caches += [_attention(model, index, window)] if owners[index] else []
            caches += [_index(model, indexed[index])] if indexed[index] and not window else []
        layers.append(LayerMemory(tuple(caches), state))
    return _with_loops(model, layers)


def _is_latent(model: Hparams) -> bool:
    """MLA caches one compressed key and no value. Older files of such models cache both in full."""
    return bool(model.number("attention.key_length_mla"))


def _attention(model: Hparams, index: int, window: int) -> Cache:
    key, value = model.key_length, model.value_length
    if window:
        key = model.number("attention.key_length_swa", key)
        value = model.number("attention.value_length_swa", value)
    heads = model.kv_heads[index]
    return Cache(heads * key, 0 if _is_latent(model) else heads * value, window)


def _index(model: Hparams, keys: int) -> Cache:
    has_values = model.architecture == "minimax-m3"  # Allocated, though never read.
    return Cache(keys, model.value_length if has_values else 0, is_index=True)


def _windows(model: Hparams) -> list[int]:
    """Returns each layer's window, or 0 where it attends to everything."""
    is_known = model.architecture in KNOWN
    rule = WINDOWS.get(model.architecture, None if is_known else WindowPattern())
    if model.architecture == "exaone4" and model.trunk != EXAONE4_WINDOWED_LAYERS:
        rule = None
    size = model.number("attention.sliding_window", rule.default_size) if rule else 0
    if not rule or not size:
        return [0] * model.blocks
    size = rule.fixed_size or size
    pattern = "attention.sliding_window_pattern"
    if rule.period and model.items(pattern):
        return [size if slides else 0 for slides in model.each(pattern)]
    period = rule.period and model.number(pattern, rule.period)
    full = 0 if rule.full_first else period - 1
    return [
        size if index < model.trunk and (not period or index % period != full) else 0
        for index in range(model.blocks)
    ]


def _cache_owners(model: Hparams) -> list[bool]:
    """Returns the layers with a cache of their own. The others read an earlier one's."""
    if sources := model.items("attention.kv_source_map"):
        return [index in sources[index : index + 1] for index in range(model.blocks)]
    owners = model.blocks - model.number("attention.shared_kv_layers")
    if model.architecture == "gemma3n":
        owners = GEMMA3N_CACHED_LAYERS
    return [index < owners for index in range(model.blocks)]


def _index_keys(model: Hparams) -> list[int]:
    name = model.architecture
    keys = INDEX_KEYS.get(name, 0) * model.number("attention.indexer.key_length")
    if name == "qwen4exp" and any(model.items("attention.compress_ratios")):
        keys *= 2  # A pooled key beside the raw one.
    indexed = [] if name in ALWAYS_INDEXED else model.each("attention.indexer.types")
    if not indexed and name == "glm-dsa" and model.number("context_length") >= _GLM_5_2_CONTEXT:
        indexed = [index < 2 or index % 4 == 2 for index in range(model.blocks)]
    if not indexed:
        dense = model.number("leading_dense_block_count") if name == "minimax-m3" else 0
        indexed = [index >= dense for index in range(model.blocks)]
    return [keys if is_indexed else 0 for is_indexed in indexed]


def _compressed_layer(model: Hparams, index: int) -> LayerMemory:
    key, index_key = model.key_length, model.number("attention.indexer.key_length")
    recent = Cache(key, 0, model.number("attention.sliding_window"), is_always_per_slot=True)
    ratio = (model.each("attention.compress_ratios") or [0] * model.blocks)[index]
    sources = model.items("attention.kv_source_layers")
    if index >= model.trunk or not ratio or (sources and index not in sources):
        return LayerMemory((recent,), is_mtp=index >= model.trunk)
    is_sparse = model.architecture == "deepseek4" and ratio == _SPARSE_RATIO
    keys = key + index_key if is_sparse or model.architecture == "deepseek41" else key
    # The tokens that wait to be compressed, each with a score; sparse blocks overlap both ways.
    state = 2 * ratio * (4 * keys if is_sparse else key)
    return LayerMemory((recent, Cache(keys, 0, 0, ratio, is_always_per_slot=True)), state)


def _with_loops(model: Hparams, layers: list[LayerMemory]) -> tuple[LayerMemory, ...]:
    """A layer that is run several times for each token remembers each pass."""
    passes = max(model.number("num_loops"), model.number("loop.count"), 1)
    looped = range(model.number("loop.start"), model.number("loop.end") or model.blocks)
    passes = min(passes, MOST_LAYERS // (len(layers) or 1))
    return tuple(
        LayerMemory(layer.caches * passes, layer.state * passes, layer.is_mtp)
        if i in looped
        else layer
        for i, layer in enumerate(layers)
    )
