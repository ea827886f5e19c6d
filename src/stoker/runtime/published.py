"""Gives a launch the published template that stands for its model's renderer."""

import logging

from stoker.describe.templates import configured_template, published_file
from stoker.errors import EngineError
from stoker.facts.model import Model
from stoker.facts.reports import Note
from stoker.launch.config import Choice, ModelConfig, Source
from stoker.launch.plan import LaunchPlan
from stoker.prompt.renderers import published_for, renderer_of
from stoker.settings.paths import Paths

log = logging.getLogger("stoker")


def with_published_template(launch: LaunchPlan, model: Model, paths: Paths) -> LaunchPlan:
    """Offline, the GGUF's own template serves. Without one the launch is refused."""
    config = launch.config
    published = published_for(renderer_of(model.instructions), launch.facts)
    if not published or config.unread("--no-jinja") or configured_template(config) is not None:
        return launch
    try:
        path = published_file(published, paths, lambda progress: log.info("%s", progress.task))
    except EngineError as error:
        if not launch.facts.chat_template:
            raise EngineError(
                f"{model.name} has no chat template, and needs llama.cpp's {published.stem}.jinja. "
                f"{error} Offline, pass a copy of that file with --chat-template-file, as a flag "
                "or under FLAGS in a Modelfile."
            ) from error
        text = (
            f"llama.cpp's {published.stem}.jinja, which stands for the model's RENDERER, could "
            "not be fetched. The GGUF's own template is used. Check the network and pip's index."
        )
        return launch.noting(Note("template-not-fetched", text, "warning"))
    reason = "the format that Ollama has built in"
    return launch.putting(Choice(ModelConfig.chat_template_file, str(path), Source.STOKER, reason))
