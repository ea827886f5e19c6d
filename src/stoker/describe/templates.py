"""The template in use for a model, with the files that this takes."""

import contextlib
import functools
import hashlib
from pathlib import Path

from stoker.engine.source import published_templates
from stoker.errors import StokerError
from stoker.facts.model import Model, ModelFacts
from stoker.facts.reports import OnProgress
from stoker.files import read_text, write_atomically
from stoker.gguf import model_facts
from stoker.launch.config import ModelConfig
from stoker.prompt.choice import Choice, choose
from stoker.prompt.renderers import Published, published_for, renderer_of
from stoker.settings.paths import Paths


def template_in_use(
    model: Model, header: ModelFacts, go_template: bool | None, config: ModelConfig
) -> Choice:
    """Listings, capability checks and chats all ask here, with the model's resolved config."""
    return choose(model.instructions, header, go_template, configured_template(config))


def configured_template(config: ModelConfig) -> str | None:
    """Returns the template that a config gives the engine, if it gives one."""
    given = config.only(
        lambda c: c.setting in (ModelConfig.chat_template, ModelConfig.chat_template_file)
    )
    if not given.choices or given.choices[-1].setting is ModelConfig.chat_template:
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
            published_file(published, paths, on_progress)


def published_file(published: Published, paths: Paths, on_progress: OnProgress) -> Path:
    """The first call fetches llama.cpp's templates into the cache."""
    path = published_templates(paths, on_progress) / f"{published.stem}.jinja"
    if not published.edits:
        return path
    data = published.edited(read_text(path)).encode()
    edited = path.with_stem(f"{published.stem}-{hashlib.sha256(data).hexdigest()[:8]}")
    if not edited.exists():
        write_atomically(edited, data)
    return edited
