"""What llama.cpp knows about an architecture that the GGUF file does not say.

Read from `create_memory` and each model's `load_arch_hparams` at the commit that stoker builds.
"""

from typing import Literal, NamedTuple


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
