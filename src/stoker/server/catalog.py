"""Which models a server offers, and under which names."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

from stoker.engine.protocol import Json
from stoker.errors import InputError, NotFoundError, StokerError
from stoker.files import file_signature, identity_of, read_text
from stoker.launch.flags import Option
from stoker.launch.sections import (
    EVERY_MODEL,
    HIDES_CACHED,
    LOAD_ON_STARTUP,
    Section,
    folder_sections,
    for_engine,
    parse_sections,
)
from stoker.models.model import Model
from stoker.models.names import HUB_HOST, plain_name
from stoker.models.store import Store
from stoker.server.config import ServeConfig, find_model, model_request
from stoker.settings import parse_list
from stoker.units import MIB

log = logging.getLogger("stoker")

_HUB_PREFIX = f"{HUB_HOST}/"
_NO_PROJECTOR: Section = {"--mmproj-auto": Option("--no-mmproj")}


class UnservableError(NotFoundError):
    """A section's model cannot be opened. The cause names the server's files."""


@dataclass(frozen=True)
class OneModel:
    """The catalog of `serve -m`. As in llama-server, the name selects nothing."""

    model: Model
    aliases: tuple[str, ...] = ()

    @property
    def pinned(self) -> Model:
        """The model that stays loaded. A `Router` has None."""
        return self.model

    def details(self, model: Model) -> Json:
        return {"aliases": self.aliases}

    def find_listed(self, name: str) -> Model:
        return self.model

    def find(self, name: str | None) -> Model:
        return self.model

    def models(self) -> list[Model]:
        return [self.model]


@dataclass
class _Entry:
    """A model that a section or a file in the folder names, with the flags that it gets."""

    name: str
    section: Section
    source: str = "cache"
    stored_name: str = ""
    """The stored model that it configures, if it names no file or repository of its own."""
    opened: tuple[list[str], Model] | None = None
    """The model as last opened, after its files' signatures. It spares each request a header."""

    def items(self, flag: str) -> tuple[str, ...]:
        return parse_list(option.values[0]) if (option := self.section.get(flag)) else ()

    @property
    def aliases(self) -> tuple[str, ...]:
        return self.items("--alias")


class Router:
    """The catalog without -m: the stored models, --models-dir's and --models-preset's.

    A section or a file hides a stored model of the same name.
    """

    pinned = None

    def __init__(self, config: ServeConfig) -> None:
        self._config = config
        self._store = Store(config.settings.paths)
        self.has_sources = bool(config.models_preset or config.models_folder)
        self._shared, self._entries = self._read()

    def reload(self) -> list[Model]:
        """Reads the file and the folder again, and returns the models that have changed or gone."""
        before = self.models()
        self._shared, self._entries = self._read()
        after = self.models()
        return [model for model in before if model not in after]

    def find_listed(self, name: str) -> Model:
        """Returns the model under the name that listings give it."""
        if entry := self._entry(name):
            return self._open(entry)
        stored = self._find_stored(name)
        entry = next((e for e in self._entries.values() if e.stored_name == stored.name), None)
        return self._open(entry) if entry else self._with_shared(stored)

    def find(self, name: str | None) -> Model:
        """Returns the model for a caller's name, under the name that replies should carry."""
        if not name:
            raise InputError("`model` is required. GET /v1/models lists the names.")
        model = self.find_listed(name)
        return replace(model, name=name, stored_name=model.name)

    def models(self) -> list[Model]:
        models, hidden = [], set[str]()
        for entry in self._entries.values():
            with contextlib.suppress(StokerError):
                models.append(self._open(entry))
                hidden.update([entry.stored_name], self._cached_behind(entry))
        for stored in self._store.models():
            if not (stored.name in hidden or self._entry(stored.name)):
                with contextlib.suppress(StokerError):
                    models.append(self._with_shared(stored))
        return models

    def startup_models(self) -> list[Model]:
        sections = {name: entry.section for name, entry in self._entries.items()}
        if not any(each.get(LOAD_ON_STARTUP) for each in (self._shared, *sections.values())):
            return []
        return [m for m in self.models() if sections.get(m.name, self._shared).get(LOAD_ON_STARTUP)]

    def details(self, model: Model) -> Json:
        """Returns what llama-server's listing says of a model's names and source."""
        entry = self._entries.get(model.listed_name) or _Entry(model.name, self._shared)
        return {"aliases": entry.aliases, "tags": entry.items("--tags"), "source": entry.source}

    def _read(self) -> tuple[Section, dict[str, _Entry]]:
        """Returns the section for every model, and the entries. One without its files is logged."""
        config, file = self._config, self._config.models_preset
        in_folder = folder_sections(config.models_folder) if config.models_folder else {}
        text = read_text(file, MIB) if file else ""
        sections, notes = parse_sections(text, str(file), config.engine) if file else ({}, [])
        for note in notes:
            log.warning("%s", note.text)
        shared, entries = sections.pop(EVERY_MODEL, {}), {}
        typed = {} if config.uses_projectors else _NO_PROJECTOR
        for name in in_folder | sections:
            section = {**shared, **in_folder.get(name, {}), **sections.get(name, {}), **typed}
            entries[name] = _Entry(name, section, "preset" if name in sections else "models_dir")
            try:
                self._open(entries[name])
            except StokerError as error:
                log.warning("%s", error)
        _refuse_clashes(list(entries.values()))
        return {**shared, **typed}, entries

    def _entry(self, name: str) -> _Entry | None:
        """Ollama's clients add `:latest` to a name, and take any letter case."""
        if not self._entries or name in self._entries:
            return self._entries.get(name)
        wanted, entries = plain_name(name), self._entries.values()
        return next((e for e in entries if wanted in map(plain_name, (e.name, *e.aliases))), None)

    def _find_stored(self, name: str) -> Model:
        """llama-server names a model of Hugging Face's without the host."""
        try:
            return self._store.find(name)
        except NotFoundError:
            if name.count("/") == 1 and self._store.has(_HUB_PREFIX + name):
                return self._store.find(_HUB_PREFIX + name)
            raise

    def _with_shared(self, stored: Model) -> Model:
        return self._open(_Entry(stored.name, self._shared)) if self._shared else stored

    def _cached_behind(self, entry: _Entry) -> Iterator[str]:
        for flag, option in entry.section.items():
            if option and flag.startswith("--hf-repo") and entry.section.get(HIDES_CACHED):
                yield self._store.find(_HUB_PREFIX + option.values[0]).name

    def _open(self, entry: _Entry) -> Model:
        with contextlib.suppress(OSError):
            if entry.opened and entry.opened[0] == _signatures(entry.opened[1]):
                return entry.opened[1]
        try:
            model = self._find_files(entry)
            entry.opened = (_signatures(model), model) if model.origin == "file" else None
        except (StokerError, OSError) as error:
            raise UnservableError(f"The model [{entry.name}] cannot be served. {error}") from error
        return model

    def _find_files(self, entry: _Entry) -> Model:
        options, settings = list(filter(None, entry.section.values())), self._config.settings
        if entry.section.keys().isdisjoint(("--model", "--hf-repo")):
            entry.stored_name = self._find_stored(entry.name).name
            options.append(Option("--model", (entry.stored_name,)))
        request = model_request(options, settings)
        assert request is not None
        if not request.uses_projector:  # It may come from the folder, which cannot leave it out.
            request = replace(request, projector=None)
        model = find_model(request, settings)
        if request.projector or not request.uses_projector:
            # Or sections that differ only in their projector would share an engine.
            model = replace(model, identity=identity_of([model.identity, *_signatures(model)]))
        flags = tuple(option.words for option in for_engine(entry.section))
        return replace(model, name=entry.name, section=flags)


Catalog = OneModel | Router


def router_name(name: str) -> str:
    """Returns a listed name as llama-server spells it."""
    return name.removeprefix(_HUB_PREFIX)


def _signatures(model: Model) -> list[str]:
    return [file_signature(path) for path in (*model.weights, model.projector) if path]


def _refuse_clashes(entries: list[_Entry]) -> None:
    owners = {plain_name(entry.name): entry.name for entry in entries}
    for entry in entries:
        for alias in entry.aliases:
            if (owner := owners.setdefault(plain_name(alias), entry.name)) != entry.name:
                raise InputError(
                    f"The alias {alias} of [{entry.name}] names [{owner}] too. Change one of them."
                )
