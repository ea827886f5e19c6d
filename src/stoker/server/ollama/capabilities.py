"""What a model can be asked for, known before it is loaded, and Ollama's words when it cannot."""

import asyncio
from dataclasses import dataclass

from stoker.describe import cached_facts
from stoker.gguf.header import ModelFacts
from stoker.models.names import parse_name
from stoker.scheduler.catalog import OneModel
from stoker.server.errors import ApiError
from stoker.server.ollama.requests import quoted
from stoker.server.prompting.forms import template_of
from stoker.server.services import Call
from stoker.templates.choice import capabilities


@dataclass(frozen=True)
class Capabilities:
    names: frozenset[str]
    is_jinja: bool
    """Whether the engine renders the prompt."""


async def header_of(call: Call) -> ModelFacts:
    if instance := call.services.runtime.running(call.model):
        return instance.launch.plan.facts
    return await asyncio.to_thread(cached_facts, call.model.identity, call.model.weights)


async def capabilities_of(call: Call) -> Capabilities:
    header = await header_of(call)
    choice = template_of(call, header)
    names = capabilities(choice, header, call.model.projector is not None)
    return Capabilities(frozenset(names), is_jinja=not choice.is_go)


def require(call: Call, has: Capabilities, *, action: str, thinks: bool, needs: str) -> None:
    """In Ollama's order. Clients match these texts, and try again without the feature."""
    name = call.model.name
    if thinks and "thinking" not in has.names:
        raise ApiError(400, f"{quoted(name)} does not support thinking")
    if "completion" not in has.names:
        raise ApiError(400, f"{quoted(name)} does not support {action}")
    if needs and needs not in has.names:
        if not isinstance(call.services.catalog, OneModel):
            full = parse_name(name)
            name = f"{full.host}/{full.repository}:{full.tag}"
        raise ApiError(400, f"{name} does not support {needs}")
