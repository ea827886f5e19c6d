"""What is allowed in a model's instructions, but probably not meant."""

from collections.abc import Iterator

from stoker.facts.instructions import Instructions
from stoker.facts.options import range_fault
from stoker.facts.reports import Note
from stoker.prompt.renderers import is_known
from stoker.prompt.template import Template


def cautions(instructions: Instructions) -> Iterator[tuple[str, Note]]:
    """Each with the parameter or the instruction that it is about."""
    for name, value in instructions.parameters.items():
        if fault := range_fault(name, value):
            yield name, Note("parameter-out-of-range", fault, "warning")
    if (
        instructions.template
        and not instructions.renderer
        and not Template(instructions.template).keeps_system
    ):
        text = (
            "the template drops the system prompt, so SYSTEM and system messages will have no "
            "effect. Put {{ .System }} in it."
        )
        yield "TEMPLATE", Note("template-drops-system", text, "warning")
    if instructions.renderer and not is_known(instructions.renderer):
        text = (
            f"RENDERER {instructions.renderer[:80]} names code inside Ollama, for which stoker has "
            "no template. The GGUF's own is used, and without one chats are refused."
        )
        yield "RENDERER", Note("built-in-missing", text, "warning")


def retirement(name: str) -> str:
    return f"the parameter {name} is retired, and is left out as in Ollama."
