"""Changes a stored model's own preset keys. Nothing is stored unless all of it is valid."""

import re
import shlex
from collections.abc import Sequence

from stoker.engine.registry import Engines
from stoker.errors import InputError, StokerError
from stoker.fetch.pull import find_local
from stoker.gguf.model import is_projector, model_facts
from stoker.launch.config import Source
from stoker.launch.flags import OWN_FLAGS, last, read_flags, words_of
from stoker.launch.plan import checked
from stoker.launch.preset.file import find_projector, locate_files, parse_assignments, read_preset
from stoker.launch.preset.keys import KEYS, SERVER_KEYS, Preset, unknown_key
from stoker.launch.sources import from_flags, parse_extra_args
from stoker.models.model import Model
from stoker.models.store import Store
from stoker.notes import Note
from stoker.settings import Settings

_UNSTORABLE = re.compile(r"[\r\n\ud800-\udfff]")


def change_settings(
    model: Model,
    settings: Settings,
    *,
    assignments: Sequence[str],
    unset: Sequence[str],
    preset_path: str | None,
    reset: bool,
) -> tuple[Model, list[Note]]:
    """Applies `reset`, then the file, then `assignments`, then `unset`."""
    if model.origin == "file":
        raise InputError(
            f"{model.name} is used in place, and only a model with a name has settings. Run "
            f"`stoker import {model.weights[0]} NAME` first."
        )
    preset = read_preset(preset_path)
    changes = {**preset.keys, **locate_files(parse_assignments(assignments))}
    for name in (name.strip().upper() for name in unset):
        if name not in KEYS and name not in model.settings:
            raise InputError(unknown_key(name))
        changes[name] = ""
    changes, notes = checked_settings(changes, settings)
    changed = Store(settings.paths).change_settings(model.name, changes, reset=reset)
    return changed, [*preset.notes, *notes]


def checked_settings(keys: Preset, settings: Settings) -> tuple[dict[str, str], list[Note]]:
    """Returns those of `keys` that a model can store, and a note on the rest."""
    changes = dict(keys)
    for_server = [name for name in SERVER_KEYS if changes.pop(name, "")]
    if changes.get("EXTRA_ARGS"):
        for_server += _remove_server_flags(changes, settings)
    for name, value in changes.items():
        if _UNSTORABLE.search(value):
            raise InputError(f"{name} is not one line of Unicode text. Write it as one.")
    _check_files(changes, settings)
    notes = []
    if for_server:
        text = (
            f"Not stored, as a model's settings do not reach the server: {', '.join(for_server)}. "
            "Use `stoker serve` with its flags or with --preset."
        )
        notes.append(Note("setting-not-stored", text, "warning"))
    return changes, notes


def _remove_server_flags(changes: dict[str, str], settings: Settings) -> list[str]:
    engine = Engines(settings).current()
    flags = read_flags(engine.help)
    options = parse_extra_args(changes, flags)
    checked(from_flags(options, Source.EXTRA_ARGS, flags), engine)
    own = [option for option in options if option.flag in OWN_FLAGS]
    changes["EXTRA_ARGS"] = shlex.join(words_of(o for o in options if o not in own))
    if projector := last(own, "-mm", "--mmproj"):
        changes |= locate_files({"MMPROJ": projector.values[0]})
    return [option.flag for option in own if option.flag not in ("-mm", "--mmproj")]


def _check_files(changes: dict[str, str], settings: Settings) -> None:
    projector, draft = changes.get("MMPROJ"), changes.get("MODEL_DRAFT")
    if projector and not is_projector(model_facts([find_projector(projector, settings)])):
        raise InputError(f"MMPROJ={projector} is not a projector. Give the model's mmproj file.")
    if draft:
        try:
            find_local(draft, settings)
        except StokerError as error:
            raise InputError(f"MODEL_DRAFT: {error}") from error
