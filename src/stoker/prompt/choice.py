"""Which template renders a model's chats, and what the model can therefore be asked for."""

import hashlib
from dataclasses import dataclass

from stoker.facts.instructions import Instructions
from stoker.facts.model import ModelFacts
from stoker.prompt import jinja
from stoker.prompt.gotemplate.strings import valid
from stoker.prompt.renderers import HARMONY_ARCHITECTURES, published_for, renderer_of
from stoker.prompt.stand_ins import STAND_INS
from stoker.prompt.template import BARE_TEMPLATE, Template, TemplateError

_AUTODETECTED = frozenset(
    """
    144e31793e9e 1c4b2e51cf10 25183b8f5dc6 2a9a67ad51b4 34ed3812a77d 35360843d0c8 3d8766305b70
    3f74e056f96c 4ea0df93422f 60851c266b6f 61dc7b1a7715 680a6206c576 6811aaaa5e18 a212eb1556b1
    afb92aa3328d c502cd931388 cedc23829af0 d6bde791ae5d e3b2721cec51 e4ef0210ea1e
    """.split()  # noqa: SIM905
)
"""How the SHA-256 begins of each template that `ollama create` adds unasked."""


@dataclass(frozen=True)
class Choice:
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
    instructions: Instructions, header: ModelFacts, forced: bool | None, given: str | None = None
) -> Choice:
    """`forced` is OLLAMA_GO_TEMPLATE, and `given` the template that a flag gave the engine."""
    if given is not None:
        return Choice(given, capabilities=jinja.capabilities(given))
    source, own, renderer = instructions.template, header.chat_template, renderer_of(instructions)
    is_written = source.strip() not in ("", BARE_TEMPLATE) and "<|start|>" not in source
    is_built_in = bool(renderer) or (
        header.architecture in HARMONY_ARCHITECTURES and not is_written
    )
    if is_built_in and (published := published_for(renderer, header)):
        return Choice(capabilities=published.capabilities)
    if not own:
        if renderer:
            stand_in = STAND_INS.get(renderer)
            return _go(stand_in) if stand_in else Choice(unknown_renderer=renderer)
        return _go(source) if source else Choice(is_missing=True)
    tools = {"tools"} if header.has_tool_template else set()
    engines = Choice(own, capabilities=jinja.capabilities(own) | tools)
    if not source or is_built_in or forced is False or (instructions.parser and not forced):
        return engines
    ours = _go(source)
    is_unasked = hashlib.sha256(valid(source).encode()).hexdigest()[:12] in _AUTODETECTED
    is_outdone = is_unasked and engines.capabilities > ours.capabilities
    return engines if is_outdone and not forced else ours


def _go(source: str) -> Choice:
    try:
        return Choice(source, is_go=True, capabilities=Template(source).capabilities)
    except TemplateError:  # A chat reports it. A listing must not fail.
        return Choice(source, is_go=True)


def capabilities(choice: Choice, header: ModelFacts, has_projector: bool) -> tuple[str, ...]:
    """They are in Ollama's order."""
    if header.kind != "generation":
        return ("embedding",)
    built_in = [sense for sense in ("vision", "audio") if f"{sense}.block_count" in header.hparams]
    found = choice.capabilities
    if has_projector and "vision" not in built_in:
        found |= {"vision"}
    later = [name for name in ("tools", "insert", "vision", "thinking") if name in found]
    return ("completion", *built_in, *later)
