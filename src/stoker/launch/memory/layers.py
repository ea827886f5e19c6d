"""What each layer of a model remembers of the tokens before, whatever the launch settings."""

from dataclasses import dataclass

from stoker.launch.memory import architectures
from stoker.launch.memory.architectures import Window
from stoker.launch.memory.hparams import MOST_LAYERS, Hparams
from stoker.launch.memory.recurrent import recurrence, recurrent_layers, state_elements

_GLM_5_2_CONTEXT = 2**20
_SPARSE_RATIO = 4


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
class Layer:
    caches: tuple[Cache, ...] = ()
    state: int = 0
    """32-bit elements for each slot."""
    is_mtp: bool = False


def describe_layers(model: Hparams) -> tuple[Layer, ...]:
    if model.architecture in architectures.WITHOUT_CACHE:
        return (Layer(),) * model.blocks
    if model.architecture in architectures.COMPRESSED:
        return tuple(_compressed_layer(model, index) for index in range(model.blocks))
    kind = recurrence(model)
    recurs = recurrent_layers(model, kind) if kind else [False] * model.blocks
    owners, indexed = _cache_owners(model), _index_keys(model)
    is_separate = model.architecture in architectures.SEPARATE_FEED_FORWARD
    skipped = (model.each("feed_forward_length") if is_separate else []) or [0] * model.blocks
    layers = []
    for index, window in enumerate(_windows(model)):
        if index >= model.trunk:
            layers.append(Layer((_attention(model, index, window),), is_mtp=True))
            continue
        caches, state = [], 0
        if kind and recurs[index] and not skipped[index]:
            state = state_elements(model, kind, index)
        if not skipped[index] and (not recurs[index] or (kind and kind.layers == "beside")):
            caches += [_attention(model, index, window)] if owners[index] else []
            caches += [_index(model, indexed[index])] if indexed[index] and not window else []
        layers.append(Layer(tuple(caches), state))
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
    """Each layer's window; 0 where it attends to everything."""
    is_known = model.architecture in architectures.KNOWN
    rule = architectures.WINDOWS.get(model.architecture, None if is_known else Window())
    if model.architecture == "exaone4" and model.trunk != architectures.EXAONE4_WINDOWED_LAYERS:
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
    """The other layers read the cache of an earlier one."""
    if sources := model.items("attention.kv_source_map"):
        return [index in sources[index : index + 1] for index in range(model.blocks)]
    owners = model.blocks - model.number("attention.shared_kv_layers")
    if model.architecture == "gemma3n":
        owners = architectures.GEMMA3N_CACHED_LAYERS
    return [index < owners for index in range(model.blocks)]


def _index_keys(model: Hparams) -> list[int]:
    name = model.architecture
    keys = architectures.INDEX_KEYS.get(name, 0) * model.number("attention.indexer.key_length")
    if name == "qwen4exp" and any(model.items("attention.compress_ratios")):
        keys *= 2  # A pooled key beside the raw one.
    indexed = [] if name in architectures.ALWAYS_INDEXED else model.each("attention.indexer.types")
    if not indexed and name == "glm-dsa" and model.number("context_length") >= _GLM_5_2_CONTEXT:
        indexed = [index < 2 or index % 4 == 2 for index in range(model.blocks)]
    if not indexed:
        dense = model.number("leading_dense_block_count") if name == "minimax-m3" else 0
        indexed = [index >= dense for index in range(model.blocks)]
    return [keys if is_indexed else 0 for is_indexed in indexed]


def _compressed_layer(model: Hparams, index: int) -> Layer:
    key, index_key = model.key_length, model.number("attention.indexer.key_length")
    recent = Cache(key, 0, model.number("attention.sliding_window"), is_always_per_slot=True)
    ratio = (model.each("attention.compress_ratios") or [0] * model.blocks)[index]
    sources = model.items("attention.kv_source_layers")
    if index >= model.trunk or not ratio or (sources and index not in sources):
        return Layer((recent,), is_mtp=index >= model.trunk)
    is_sparse = model.architecture == "deepseek4" and ratio == _SPARSE_RATIO
    keys = key + index_key if is_sparse or model.architecture == "deepseek41" else key
    # The tokens that wait to be compressed, each with a score; sparse blocks overlap both ways.
    state = 2 * ratio * (4 * keys if is_sparse else key)
    return Layer((recent, Cache(keys, 0, 0, ratio, is_always_per_slot=True)), state)


def _with_loops(model: Hparams, layers: list[Layer]) -> tuple[Layer, ...]:
    """A layer that is run several times for each token remembers each pass."""
    passes = max(model.number("num_loops"), model.number("loop.count"), 1)
    looped = range(model.number("loop.start"), model.number("loop.end") or model.blocks)
    passes = min(passes, MOST_LAYERS // (len(layers) or 1))
    return tuple(
        Layer(layer.caches * passes, layer.state * passes, layer.is_mtp) if i in looped else layer
        for i, layer in enumerate(layers)
    )
