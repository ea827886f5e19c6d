"""The template in use for a model, with the files that this takes."""

import contextlib
import functools
import hashlib
from pathlib import Path

from stoker.engine.source import published_templates
from stoker.errors import StokerError
from stoker.facts.launch import Wishes
from stoker.facts.model import Model, ModelFacts
from stoker.facts.reports import OnProgress
from stoker.files import read_text, write_atomically
from stoker.gguf import model_facts
from stoker.plan.arguments import render
from stoker.plan.preset.words import Words, split_words
from stoker.prompt.choice import Choice, choose
from stoker.prompt.renderers import Published, published_for, renderer_of
from stoker.settings.paths import Paths

NO_WISHES = Wishes()
TEMPLATE_FILE = "--chat-template-file"
_FLAGS = ("--chat-template", TEMPLATE_FILE)


def template_in_use(
    model: Model, header: ModelFacts, go_template: bool | None, wishes: Wishes = NO_WISHES
) -> Choice:
    """Listings, capability checks and chats all ask here. `wishes` are the server's."""
    inherited = render(option for option in wishes.options if option.source == "environment")
    flags = render(option for option in wishes.options if option.source != "environment")
    extra = split_words({**model.settings, **wishes.preset}.get("EXTRA_ARGS", ""))
    given = flagged_template([*inherited, *extra, *flags])
    return choose(model.instructions, header, go_template, given)


def flagged_template(arguments: list[str]) -> str | None:
    """Returns the template that the engine's arguments give it, if they give one."""
    words = Words(arguments)
    if words.last(*_FLAGS) != TEMPLATE_FILE:
        return words.value(*_FLAGS) or None
    path = Path(words.value(TEMPLATE_FILE))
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
