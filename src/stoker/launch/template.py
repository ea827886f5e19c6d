"""The chat template in use for a model, and llama.cpp's published ones for Ollama's renderers."""

import contextlib
import functools
import hashlib
import logging
from dataclasses import replace
from pathlib import Path

from stoker.engine.source import published_templates
from stoker.errors import EngineError, StokerError
from stoker.files import read_text, write_atomically
from stoker.gguf.header import ModelFacts
from stoker.gguf.model import model_facts
from stoker.launch.config import Choice, ModelConfig, Source
from stoker.launch.plan import LaunchPlan
from stoker.models.model import Model
from stoker.notes import Note, OnProgress
from stoker.settings import Paths
from stoker.templates.choice import Published, TemplateChoice, choose, published_for, renderer_of

log = logging.getLogger("stoker")

# It goes before a template, and writes each earlier call into its message's text. The engine would
# insist on any line break after the tag, and SmolLM3 writes none.
_CALLS_AS_TEXT = r"""
{%- set with_calls = namespace(messages=[], text="") -%}
{%- for message in messages -%}
  {%- if message.tool_calls -%}
    {%- set with_calls.text = message.content if message.content is string else "" -%}
    {%- for call in message.tool_calls -%}
      {%- set with_calls.text = with_calls.text ~ ("\n" if with_calls.text else "")
        ~ '<tool_call>{"name": "' ~ call.function.name ~ '", "arguments": '
        ~ (call.function.arguments | tojson) ~ '}</tool_call>' -%}
    {%- endfor -%}
    {%- set turn = {"role": message.role, "content": with_calls.text} -%}
    {%- set with_calls.messages = with_calls.messages + [turn] -%}
  {%- else -%}
    {%- set with_calls.messages = with_calls.messages + [message] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = with_calls.messages -%}
"""


def template_in_use(
    model: Model, header: ModelFacts, go_template: bool | None, config: ModelConfig
) -> TemplateChoice:
    """Listings, capability checks and chats all ask here, with the model's resolved config."""
    choice = choose(model.instructions, header, go_template, configured_template(config))
    if not choice.is_go and config.unread("--no-jinja"):  # The engine then refuses tools.
        return replace(choice, capabilities=choice.capabilities - {"tools"})
    return choice


def configured_template(config: ModelConfig) -> str | None:
    """Returns the template that a config gives the engine, if it gives one."""
    text, file = ModelConfig.chat_template, ModelConfig.chat_template_file
    latest_first = (c.setting for c in reversed(config.choices) if c.setting in (text, file))
    if not config.has(file) or next(latest_first) is text:
        return config.chat_template or None
    path = Path(config.chat_template_file)
    try:
        return _read(path, path.stat().st_mtime_ns)
    except (OSError, StokerError):  # The launch reports it. A listing must not fail.
        return ""


@functools.lru_cache(maxsize=32)
def _read(path: Path, _modified: int) -> str:
    return read_text(path)


def fetch_ahead(model: Model, paths: Paths, on_progress: OnProgress) -> None:
    """A pulled model should run offline. If this fails, its first load tries again and says why."""
    with contextlib.suppress(StokerError):
        if published := published_for(renderer_of(model.instructions), model_facts(model.weights)):
            _published_file(published, paths, on_progress)


def _published_file(published: Published, paths: Paths, on_progress: OnProgress) -> Path:
    """The first call fetches llama.cpp's templates into the cache."""
    path = published_templates(paths, on_progress) / f"{published.stem}.jinja"
    if not published.edits:
        return path
    data = published.edited(read_text(path)).encode()
    edited = path.with_stem(f"{published.stem}-{hashlib.sha256(data).hexdigest()[:8]}")
    if not edited.exists():
        write_atomically(edited, data)
    return edited


def with_template(plan: LaunchPlan, model: Model, paths: Paths) -> LaunchPlan:
    """Gives the engine a published template, or a completed one, where the model needs that.

    Offline, the GGUF's own template serves. Without one the launch is refused.
    """
    config = plan.config
    published = published_for(renderer_of(model.instructions), plan.facts)
    if config.unread("--no-jinja") or configured_template(config) is not None:
        return plan
    if not published:
        return _with_calls_rendered(plan, paths)
    try:
        path = _published_file(published, paths, lambda progress: log.info("%s", progress.task))
    except EngineError as error:
        if not plan.facts.chat_template:
            raise EngineError(
                f"{model.name} has no chat template, and needs llama.cpp's {published.stem}.jinja. "
                f"{error} Offline, pass a copy of that file with --chat-template-file, as a flag "
                "or under FLAGS in a Modelfile."
            ) from error
        text = (
            f"llama.cpp's {published.stem}.jinja, which stands for the model's RENDERER, could "
            "not be fetched. The GGUF's own template is used. Check the network and pip's index."
        )
        return plan.noting(Note("template-not-fetched", text, "warning"))
    reason = "the format that Ollama has built in"
    return plan.putting(Choice(ModelConfig.chat_template_file, str(path), Source.STOKER, reason))


def _with_calls_rendered(plan: LaunchPlan, paths: Paths) -> LaunchPlan:
    """Completes a template that asks for `<tool_call>` and renders none, as SmolLM3's does.

    The engine learns to parse calls from how they are rendered, so it would return them as text.
    """
    source = plan.facts.chat_template or ""
    if "<tool_call>" not in source or "tool_calls" in source or plan.facts.has_tool_template:
        return plan
    data = (_CALLS_AS_TEXT + source).encode()
    path = paths.cache / "templates" / f"{hashlib.sha256(data).hexdigest()[:16]}.jinja"
    if not path.exists():
        write_atomically(path, data)
    reason = "the model's own, which lacks earlier tool calls"
    return plan.putting(Choice(ModelConfig.chat_template_file, str(path), Source.STOKER, reason))
