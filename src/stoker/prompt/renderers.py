"""Ollama's renderers are code. These are llama.cpp's Jinja templates for the same formats."""

from dataclasses import dataclass, replace

from stoker.facts.instructions import Instructions
from stoker.facts.model import ModelFacts
from stoker.prompt.stand_ins import STAND_INS

HARMONY = "harmony"
HARMONY_ARCHITECTURES = ("gptoss", "gpt-oss")
_TOOLS = frozenset({"tools"})
_THINKING = frozenset({"thinking"})
_LARGE_GEMMA = 10**10  # E4B has 8 billion parameters, and the next size has 12.


@dataclass(frozen=True)
class Published:
    """A file in `models/templates` of the pinned llama.cpp."""

    stem: str
    capabilities: frozenset[str] = _TOOLS | _THINKING
    """They are listed here so that a listing needs no download."""
    edits: tuple[tuple[str, str], ...] = ()
    """These replacements turn it into the template of a sibling model."""
    is_exact: bool = True
    """A relative's template only stands in where the GGUF has none."""

    def edited(self, source: str) -> str:
        for old, new in self.edits:
            source = source.replace(old, new)
        return source


_GEMMA = Published("google-gemma-4-31B-it")
_QWEN = Published("Qwen3.5-4B")
_NEMOTRON = Published("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16")
_QWEN_KEEPING_THOUGHTS = replace(
    _QWEN, edits=(("loop.index0 > ns.last_query_index", "true"),), is_exact=False
)
_QWEN_GREETING = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
_QWEN_UNGREETED = (
    (f"<|im_start|>system\\n{_QWEN_GREETING}<|im_end|>\\n", ""),
    (_QWEN_GREETING, ""),
)
_NO_THOUGHT = "{{- '<think>\\n\\n</think>\\n\\n' }}"
_OPEN_THOUGHT = ((_NO_THOUGHT, _NO_THOUGHT + "{%- else %}{{- '<think>\\n' }}"),)

# The names are those of Ollama 0.33.
PUBLISHED = {
    "cohere": Published("Cohere2MoE"),
    "deepseek3.1": Published("deepseek-ai-DeepSeek-V3.1", _THINKING, is_exact=False),
    "gemma4-large": _GEMMA,
    "gemma4-small": replace(_GEMMA, edits=(("{{- '<|channel>thought\\n<channel|>' -}}", ""),)),
    "glimmer": Published("muse-glimmer"),
    "glm-4.7": Published("GLM-4.7-Flash"),
    "glm-ocr": Published("GLM-4.6", is_exact=False),
    HARMONY: Published("openai-gpt-oss-120b", is_exact=False),
    "laguna": Published("poolside-Laguna-XS.2"),
    "lfm2": Published("LFM2.5-8B-A1B", is_exact=False),
    "lfm2-thinking": Published("LFM2.5-8B-A1B", is_exact=False),
    "nemotron-3-nano": _NEMOTRON,
    "nemotron-3.5-nano": replace(_NEMOTRON, is_exact=False),
    "ornith": _QWEN_KEEPING_THOUGHTS,
    "poolside-v1": Published("poolside-Laguna-S-2.1"),
    "qwen3-coder": Published("Qwen3-Coder", _TOOLS),
    "qwen3-vl-instruct": Published("Qwen-Qwen2.5-7B-Instruct", _TOOLS, _QWEN_UNGREETED, False),
    "qwen3-vl-thinking": Published("Qwen-Qwen3-0.6B", edits=_OPEN_THOUGHT, is_exact=False),
    "qwen3.5": _QWEN,
    "qwen3.8": _QWEN_KEEPING_THOUGHTS,
}


def renderer_of(instructions: Instructions) -> str:
    """Ollama renders Harmony with a Go template, but reads the reply with code."""
    is_harmony = instructions.parser == HARMONY or "<|channel|>" in instructions.template
    return instructions.renderer or (HARMONY if is_harmony else "")


def is_known(renderer: str) -> bool:
    return renderer == "gemma4" or renderer in PUBLISHED or renderer in STAND_INS


def published_for(renderer: str, header: ModelFacts) -> Published | None:
    """Returns the template that the engine gets in place of the GGUF's, if there is one."""
    if not renderer and header.architecture in HARMONY_ARCHITECTURES:
        renderer = HARMONY
    if renderer == "gemma4":
        renderer += "-large" if header.parameters >= _LARGE_GEMMA else "-small"
    found = PUBLISHED.get(renderer) if header.kind == "generation" else None
    return found if found and (found.is_exact or not header.chat_template) else None
