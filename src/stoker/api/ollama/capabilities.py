"""What a model can be asked for, known before it is loaded, and Ollama's words when it cannot."""

import asyncio
from dataclasses import dataclass, replace

from stoker.api.errors import ApiError
from stoker.api.ollama.requests import quoted
from stoker.api.prompting.forms import JinjaForm, choose_form
from stoker.api.prompting.request import Chat
from stoker.api.services import Call
from stoker.describe.models import cached_facts
from stoker.facts.model import ModelFacts
from stoker.prompt.template import capabilities, chosen_template
from stoker.runtime.catalog import OneModel
from stoker.runtime.instance import Instance
from stoker.store.names import parse_name


@dataclass(frozen=True)
class Capabilities:
    names: frozenset[str]
    is_jinja: bool
    """Whether the engine renders the prompt."""


async def header_of(call: Call) -> ModelFacts:
    if instance := call.services.runtime.running(call.model):
        return instance.launch.planned.facts
    return await asyncio.to_thread(cached_facts, call.model.identity, call.model.weights)


async def capabilities_of(call: Call) -> Capabilities:
    model, header, forced = call.model, await header_of(call), call.services.settings.go_template
    names = set(capabilities(model.instructions, header, model.projector is not None, forced))
    is_jinja = chosen_template(model.instructions, header.chat_template, forced) is None
    if "completion" in names and _may_replace_template(call):
        form = choose_form(call, Chat({}), await _instance(call), {})
        found = {"tools": form.abilities.describes_tools, "thinking": form.abilities.thinks}
        names = (names - found.keys()) | {name for name, has in found.items() if has}
        is_jinja = isinstance(form, JinjaForm)
    return Capabilities(frozenset(names), is_jinja)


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


def _may_replace_template(call: Call) -> bool:
    """A flag can give the engine another template than the model's own."""
    flags = call.model.settings.get("EXTRA_ARGS", "")
    return isinstance(call.services.catalog, OneModel) or "--chat-template" in flags


async def _instance(call: Call) -> Instance:
    if instance := call.services.runtime.running(call.model):
        return instance
    async with replace(call, terms=replace(call.terms, keep_alive=None)).lease(0) as instance:
        return instance
