"""The fixed state that recurrent layers keep for each slot, in place of a growing cache."""

from collections.abc import Callable

from stoker.launch.memory.architectures import KNOWN, RECURRENCES, Recurrence
from stoker.launch.memory.hparams import Hparams


def recurrence(model: Hparams) -> Recurrence | None:
    if model.architecture in KNOWN or not _ssm(model):
        return RECURRENCES.get(model.architecture)
    has_interval = model.number("full_attention_interval")
    return Recurrence("interval" if has_interval else "headless", "ssm")


def recurrent_layers(model: Hparams, kind: Recurrence) -> list[bool]:
    if kind.layers == "headless":
        return [not heads for heads in model.kv_heads]
    if kind.layers != "interval":
        return [True] * model.blocks
    if listed := model.each("attention.recurrent_layers"):
        return list(map(bool, listed))
    interval = model.number("full_attention_interval") or kind.interval
    return [(index + 1) % interval != 0 for index in range(model.blocks)]


def state_elements(model: Hparams, kind: Recurrence, index: int) -> int:
    return _STATES[kind.state](model) + _ngram_state(model, index)


def _history(model: Hparams, key: str, default: int = 0) -> int:
    """A convolution remembers one input fewer than its kernel spans."""
    return max((model.number(key) or default) - 1, 0)


def _ssm(model: Hparams) -> int:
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
    """Of a layer with n-gram embeddings."""
    if index not in model.items("ple.layers"):
        return 0
    streams = model.number("ple.ngram_size") * model.number("hyper_connection.count")
    return _history(model, "ple.conv_kernel") * streams * model.width


_STATES: dict[str, Callable[[Hparams], int]] = {
    "ssm": _ssm,
    "rwkv": _rwkv,
    "shortconv": _shortconv,
    "kda": _kda,
    "lightning": _lightning,
    "cca": _cca,
    "channels": _channels,
}
