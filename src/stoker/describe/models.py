"""A model's entry in a listing, and all that `show` tells of it. These read files."""

import functools
import json
from datetime import datetime
from pathlib import Path

from stoker.describe.metadata import metadata_of, tensors_of
from stoker.describe.templates import template_in_use
from stoker.describe.wire import Details, Listed, Shown
from stoker.errors import StokerError
from stoker.facts.instructions import Options
from stoker.facts.model import Model, ModelFacts
from stoker.gguf import model_facts
from stoker.launch.config import ModelConfig
from stoker.launch.sources import NO_CONFIG, resolve
from stoker.prompt.choice import capabilities
from stoker.prompt.modelfile.writing import render_modelfile, single_values, spelled
from stoker.prompt.template import BARE_TEMPLATE
from stoker.store.instructions import parameter_size

_PROJECTOR_FAMILY = "clip"


def listed(model: Model, go_template: bool | None, server: ModelConfig = NO_CONFIG) -> Listed:
    """A model that cannot be read is listed all the same, so that it can be removed."""
    details, abilities = unknown_details(), tuple[str, ...]()
    try:
        facts = cached_facts(model.identity, model.weights)
        details = _details(model, facts)
        details.context_length = facts.context_length
        width = facts.hparams.get("embedding_length")
        details.embedding_length = width if isinstance(width, int) else 0
        choice = template_in_use(model, facts, go_template, resolve(server, model))
        abilities = capabilities(choice, facts, bool(model.projector))
    except (StokerError, OSError):
        pass
    modified_at = moment(model.modified_at)
    return Listed(model.name, model.name, modified_at, model.size, model.id, details, abilities)


def shown(
    model: Model,
    go_template: bool | None,
    server: ModelConfig = NO_CONFIG,
    *,
    verbose: bool = False,
) -> Shown:
    facts, given = cached_facts(model.identity, model.weights), model.instructions
    info = metadata_of(model.identity, model.weights, verbose)
    info.pop("general.name", None)
    info.pop("tokenizer.chat_template", None)
    projector = (model.projector,) if model.projector else ()
    choice = template_in_use(model, facts, go_template, resolve(server, model))
    return Shown(
        license="\n".join(given.licenses),
        modelfile=render_modelfile(model),
        parameters=parameter_lines(given.parameters),
        template=choice.source or given.template or BARE_TEMPLATE,
        system=given.system,
        details=_details(model, facts),
        messages=tuple(
            {"role": message.get("role", ""), "content": message.get("content", "")}
            for message in given.messages
        ),
        model_info=info,
        projector_info=metadata_of(model.identity, projector, verbose) if projector else None,
        tensors=tensors_of(model.identity, model.weights),
        capabilities=capabilities(choice, facts, bool(projector)),
        modified_at=moment(model.modified_at),
        requires=given.requires,
    )


def parameter_lines(parameters: Options) -> str:
    def literal(value: bool | float | str) -> str:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else spelled(value)

    return "\n".join(f"{name:<30} {literal(value)}" for name, value in single_values(parameters))


def unknown_details() -> Details:
    return Details("", "gguf", "", None, "", "")


def moment(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp).astimezone()


@functools.lru_cache(maxsize=1024)
def cached_facts(identity: str, weights: tuple[Path, ...]) -> ModelFacts:
    """`identity` changes with the files' contents."""
    return model_facts(weights)


def _details(model: Model, facts: ModelFacts) -> Details:
    return Details(
        parent_model=model.parent,
        format="gguf",
        family=facts.architecture,
        families=[facts.architecture, *([_PROJECTOR_FAMILY] if model.projector else [])],
        parameter_size=parameter_size(facts.parameters),
        quantization_level=facts.quantization,
    )
