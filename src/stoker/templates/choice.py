"""Chooses the template that renders a model's chats, which decides the model's capabilities.

Some of Ollama's models name a renderer, which is code inside Ollama. For most of those, llama.cpp
publishes a Jinja template of the same format (`PUBLISHED`). The rest have a Go one (`STAND_INS`).
"""

import hashlib
import re
from dataclasses import dataclass, replace

from stoker.gguf.header import ModelFacts
from stoker.models.model import ModelfileInstructions
from stoker.templates.go.values import valid_utf8
from stoker.templates.template import BARE_TEMPLATE, Template, TemplateError

# ruff: noqa: RUF001 - DeepSeek's tokens are spelled with full-width bars.

HARMONY = "harmony"
HARMONY_ARCHITECTURES = ("gptoss", "gpt-oss")
_TOOLS = frozenset({"tools"})
_THINKING = frozenset({"thinking"})
_LARGE_GEMMA = 10**10  # E4B has 8 billion parameters, and the next size has 12.
_THINKS = re.compile(
    r"<[/|]?[\w:]*think(ing)?\|?>|\[/THINK\]|END_THINKING|<\|channel\|>|BEGIN FINAL RESPONSE"
    r"|enable_thinking|thinking_budget|\.thinking\b|reasoning_(content|effort)"
)
_AUTODETECTED = frozenset(
    """
    144e31793e9e 1c4b2e51cf10 25183b8f5dc6 2a9a67ad51b4 34ed3812a77d 35360843d0c8 3d8766305b70
    3f74e056f96c 4ea0df93422f 60851c266b6f 61dc7b1a7715 680a6206c576 6811aaaa5e18 a212eb1556b1
    afb92aa3328d c502cd931388 cedc23829af0 d6bde791ae5d e3b2721cec51 e4ef0210ea1e
    """.split()  # noqa: SIM905
)
"""The start of the SHA-256 of each template that `ollama create` adds unasked."""

_EACH = "{{ range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
_HAS_NO_SYSTEM = '{{ if ne (index .Messages 0).Role "system" }}'
_BEGUN_THOUGHT = "{{ if and $last .Thinking }}<think>{{ .Thinking }}</think>{{ end }}"
_NO_FUNCTIONS = "You do not currently have access to any functions. <functions></functions>"
_OLMO = "You are Olmo, a helpful AI assistant built by Ai2."


def _olmo(default_system: str, thinks: bool) -> str:
    """Returns a template without tools: Olmo calls them in Python, which stoker cannot parse."""
    notice = f'{{{{ if and (eq $i 0) (eq .Role "system") }}}} {_NO_FUNCTIONS}{{{{ end }}}}'
    opening = "<think>{{ if and $.IsThinkSet (not $.Think) }}</think>{{ end }}"
    return (
        f"{_HAS_NO_SYSTEM}<|im_start|>system\n{default_system}<|im_end|>\n{{{{ end }}}}{_EACH}"
        '<|im_start|>{{ if eq .Role "tool" }}environment{{ else }}{{ .Role }}{{ end }}\n'
        + (_BEGUN_THOUGHT + "{{ .Content }}" + notice if thinks else "{{ .Content }}")
        + '{{ if not $last }}<|im_end|>\n{{ else if ne .Role "assistant" }}<|im_end|>\n'
        + f"<|im_start|>assistant\n{opening if thinks else ''}{{{{ end }}}}{{{{ end }}}}"
    )


_COGITO = (
    "<｜begin▁of▁sentence｜>{{ if .Think }}Enable deep thinking subroutine.\n\n{{ end }}"
    "You are Cogito, an AI assistant created by Deep Cogito, which is an AI research lab based in "
    'San Francisco.{{ with index .Messages 0 }}{{ if eq .Role "system" }}\n\n{{ .Content }}'
    "{{ end }}{{ end }}{{ if .Tools }}\nYou have the following functions available:\n"
    "{{ range .Tools }}```json\n{{ . }}\n```\n{{ end }}{{ end }}"
    '{{ $before := "" }}' + _EACH + '{{ if eq .Role "tool" }}'
    '{{ if eq $before "tool" }}\n{{ else }}<｜tool▁outputs▁begin｜>{{ end }}'
    "<｜tool▁output▁begin｜>{{ .Content }}<｜tool▁output▁end｜>"
    "{{ if $last }}<｜tool▁outputs▁end｜>{{ end }}"
    '{{ else }}{{ if eq $before "tool" }}<｜tool▁outputs▁end｜>{{ end }}'
    '{{ if eq .Role "assistant" }}{{ if ne $before "tool" }}<｜Assistant｜>{{ end }}'
    + _BEGUN_THOUGHT
    + "{{ .Content }}{{ if .ToolCalls }}<｜tool▁calls▁begin｜>{{ range $n, $call := .ToolCalls }}"
    "{{ if $n }}\n{{ end }}<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ .Function.Name }}\n"
    "```json\n{{ .Function.Arguments }}\n```<｜tool▁call▁end｜>{{ end }}"
    "<｜tool▁calls▁end｜>{{ end }}{{ if not $last }}<｜end▁of▁sentence｜>{{ end }}"
    '{{ else if or $i (eq .Role "user") }}<｜User｜>{{ .Content }}{{ end }}{{ end }}'
    '{{ if and $last (ne .Role "assistant") }}<｜Assistant｜>{{ if $.Think }}<think>\n{{ end }}'
    "{{ end }}{{ $before = .Role }}{{ end }}"
)

# These Go templates stand in for the renderers that llama.cpp has no template for.
STAND_INS = {
    "cogito": _COGITO,
    "olmo3": _olmo(f"You are a helpful function-calling AI assistant. {_NO_FUNCTIONS}", False),
    "olmo3.1": _olmo(f"{_OLMO} {_NO_FUNCTIONS}", thinks=False),
    "olmo3-think": _olmo(_OLMO, thinks=True),
    "olmo3-32b-think": _olmo("You are a helpful AI assistant.", thinks=True),
}


@dataclass(frozen=True)
class Published:
    """A file in `models/templates` of the pinned llama.cpp."""

    stem: str
    capabilities: frozenset[str] = _TOOLS | _THINKING
    """They are the renderer's, and are listed here so that a listing needs no download."""
    edits: tuple[tuple[str, str], ...] = ()
    """These replacements turn it into the template of a sibling model."""
    is_exact: bool = True
    """If not, it is a relative's, and the GGUF's own is closer unless it can do less."""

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
    "glm-ocr": Published("GLM-4.6", _TOOLS, is_exact=False),
    HARMONY: Published("openai-gpt-oss-120b", is_exact=False),
    "laguna": Published("poolside-Laguna-XS.2"),
    "lfm2": Published("LFM2.5-8B-A1B", _TOOLS, is_exact=False),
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


@dataclass(frozen=True)
class TemplateChoice:
    source: str = ""
    """It is empty for a published template, and where the model has none."""
    is_go: bool = False
    """If not, the engine renders the prompt."""
    capabilities: frozenset[str] = frozenset()
    is_missing: bool = False
    """The model has no template of any kind, as a base model has none."""
    unknown_renderer: str = ""
    """The model needs this renderer of Ollama's, for which stoker has no template."""


def choose(
    instructions: ModelfileInstructions,
    header: ModelFacts,
    forced: bool | None,
    given: str | None = None,
) -> TemplateChoice:
    """Chooses between the Modelfile's Go template and a Jinja one.

    A template that a flag gave the engine (`given`) comes first, and then one published for the
    model's renderer. After those the Go template beats the GGUF's, unless Ollama added it unasked
    and it can do less. `forced` is OLLAMA_GO_TEMPLATE, which decides between these last two.
    """
    if given is not None:
        return TemplateChoice(given, capabilities=jinja_capabilities(given))
    source, own, renderer = instructions.template, header.chat_template, renderer_of(instructions)
    is_written = source.strip() not in ("", BARE_TEMPLATE) and "<|start|>" not in source
    is_built_in = bool(renderer) or (
        header.architecture in HARMONY_ARCHITECTURES and not is_written
    )
    if is_built_in and (published := published_for(renderer, header)):
        return TemplateChoice(capabilities=published.capabilities)
    if renderer in STAND_INS:
        stand_in = _go_choice(STAND_INS[renderer])
        if not _own_suffices(header, stand_in.capabilities):
            return stand_in
    if not own:
        if renderer:
            return TemplateChoice(unknown_renderer=renderer)
        return _go_choice(source) if source else TemplateChoice(is_missing=True)
    jinja = TemplateChoice(own, capabilities=_own_capabilities(header))
    if not source or is_built_in or forced is False or (instructions.parser and not forced):
        return jinja
    ours = _go_choice(source)
    is_autodetected = hashlib.sha256(valid_utf8(source).encode()).hexdigest()[:12] in _AUTODETECTED
    is_inferior = is_autodetected and jinja.capabilities > ours.capabilities
    return jinja if is_inferior and not forced else ours


def capabilities(
    choice: TemplateChoice, header: ModelFacts, has_projector: bool
) -> tuple[str, ...]:
    """Returns the model's capabilities in Ollama's order."""
    if header.kind != "generation":
        return ("embedding",)
    built_in = [sense for sense in ("vision", "audio") if f"{sense}.block_count" in header.hparams]
    found = choice.capabilities
    if has_projector and "vision" not in built_in:
        found |= {"vision"}
    later = [name for name in ("tools", "insert", "vision", "thinking") if name in found]
    return ("completion", *built_in, *later)


def renderer_of(instructions: ModelfileInstructions) -> str:
    """Returns the renderer's name. Harmony counts as one, since Ollama parses it with code."""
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
    if found and not found.is_exact and _own_suffices(header, found.capabilities):
        return None
    return found


def jinja_capabilities(source: str) -> frozenset[str]:
    shown = {"tools": "tools" in source, "thinking": _THINKS.search(source)}
    return frozenset(name for name, found in shown.items() if found)


def _own_capabilities(header: ModelFacts) -> frozenset[str]:
    found = jinja_capabilities(header.chat_template or "")
    return found | _TOOLS if header.has_tool_template else found


def _own_suffices(header: ModelFacts, needed: frozenset[str]) -> bool:
    return bool(header.chat_template) and needed <= _own_capabilities(header)


def _go_choice(source: str) -> TemplateChoice:
    try:
        return TemplateChoice(source, is_go=True, capabilities=Template(source).capabilities)
    except TemplateError:  # A chat reports it. A listing must not fail.
        return TemplateChoice(source, is_go=True)
