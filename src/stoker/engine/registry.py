"""The engines that stoker knows, and which of them is in use."""

import contextlib
import itertools
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from stoker.engine.info import Engine, EngineKind
from stoker.engine.kernels import on_offer
from stoker.engine.probe import Probe, probe, probe_cached
from stoker.engine.programs import (
    Program,
    embedded_program,
    find_ollamas_server,
    is_ollamas,
    locate_server,
    server_program,
    with_gpu_backends,
)
from stoker.errors import EngineError, InputError, NotFoundError, StokerError
from stoker.files import load_record, save_record
from stoker.settings import Settings

EMBEDDED = "embedded"
_FORMAT = 1
_REMEMBERED = 20
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")
_RECORD = "engine.json"
_STAGING = ".staging-"
_ABANDONED_SECONDS = 86_400


@dataclass(frozen=True)
class _Selection:
    """The engine that was chosen, with those chosen before it."""

    name: str = EMBEDDED
    earlier: tuple[str, ...] = ()
    """The earlier choices, the latest first."""
    is_automatic: bool = False
    """Whether stoker chose it, and not the user."""


@dataclass(frozen=True)
class _Record:
    kind: EngineKind
    program: str
    """The path is absolute, or relative to the engine's folder so that STOKER_HOME can move."""


@dataclass(frozen=True)
class EngineListing:
    name: str
    in_use: bool
    engine: Engine | None
    error: str | None = None


class Engines:
    """Finds, adds, chooses and removes engines.

    Each has a folder with a record and, unless it was added in place, its files. The folder is
    prepared under a hidden name and then renamed, so another process sees all of it or nothing.
    """

    def __init__(self, settings: Settings) -> None:
        self._override = settings.engine
        self._root = settings.paths.data / "engines"
        self._selection_path = settings.paths.data / "engine-in-use.json"
        self._probes = settings.paths.cache / "engine-probes"
        self._offered = on_offer(settings.uses_kernels)

    def names(self) -> list[str]:
        names = (record.parent.name for record in self._root.glob(f"*/{_RECORD}"))
        return [EMBEDDED, *sorted(filter(_NAME.fullmatch, names))]

    def current(self) -> Engine:
        """Returns STOKER_ENGINE, else the engine chosen with `use`, else the embedded one."""
        name = self._override or self._selection().name
        try:
            return self.get(name)
        except StokerError as error:
            if self._override:
                raise type(error)(f"STOKER_ENGINE: {error}") from error
            if name == EMBEDDED:
                raise
            if not self.has_users_choice():  # As when Ollama has been uninstalled.
                return self.get(EMBEDDED)
            raise EngineError(
                f"The engine in use, {name}, does not work. {error} "
                f"`stoker engine use {EMBEDDED}` goes back to the one that comes with stoker."
            ) from error

    def has_users_choice(self) -> bool:
        stored = load_record(self._selection_path, _Selection, _FORMAT)
        return bool(self._override or (stored and not stored.is_automatic))

    def get(self, name_or_path: str, *, refresh: bool = False) -> Engine:
        """Returns an engine. Without `refresh`, its devices' free memory is an earlier probe's."""
        name = name_or_path.lower()
        if name == EMBEDDED:
            program = embedded_program()
            return self._probe(program, refresh).engine(name, "embedded", program)
        if record := self._record(name):
            if not (path := Path(record.program)).is_file():
                raise EngineError(f"{path} is gone. Put it back, or remove the engine.")
            return self._describe(name, record.kind, path, refresh)
        if _NAME.fullmatch(name) and not Path(name_or_path).exists():
            raise self._unknown(name_or_path)
        path = locate_server(name_or_path)
        return self._describe(str(path), "added", path, refresh)

    def working(self, name: str) -> Engine | None:
        return self._listing(name).engine if name in self.names() else None

    def ollamas(self) -> Engine | None:
        """Returns Ollama's patched engine: one that was added, or else an installed Ollama's."""
        records = filter(None, map(self._record, self.names()))
        added = (path for record in records if is_ollamas(path := Path(record.program)))
        server = next(filter(Path.is_file, added), None) or find_ollamas_server()
        return self._describe("ollama", "added", server, False) if server else None

    def listings(self) -> list[EngineListing]:
        """Probes every engine afresh."""
        names = self.names()
        current = self._override or self._selection().name
        if current.lower() in names:
            current = current.lower()
        else:
            names.append(current)
        return [self._listing(name, in_use=name == current) for name in names]

    def chosen(self) -> Engine | None:
        """Returns the stored choice whatever STOKER_ENGINE says, if that engine works."""
        return self.working(self._readable_selection().name)

    def register(self, name_or_path: str) -> Engine:
        """Returns a known engine, and first adds it if it is given as a path."""
        engine = self.get(name_or_path, refresh=True)
        return engine if engine.name in self.names() else self.add(name_or_path)

    def use(self, name_or_path: str, *, is_automatic: bool = False) -> Engine:
        engine = self.register(name_or_path)
        last = self._readable_selection()
        earlier = last.earlier if engine.name == last.name else (last.name, *last.earlier)
        self._select(_Selection(engine.name, earlier[:_REMEMBERED], is_automatic))
        return engine

    def rollback(self) -> tuple[Engine, list[str]]:
        """Goes back to the latest earlier engine that works. Also returns the names passed over."""
        selection, skipped = self._selection(), list[str]()
        for steps, name in enumerate(selection.earlier, 1):
            if name == selection.name:
                continue
            if engine := self.working(name):
                self._select(_Selection(name, selection.earlier[steps:]))
                return engine, skipped
            skipped.append(name)
        raise EngineError(
            f"No engine that works was in use before {selection.name}. "
            "`stoker engine list` shows those that `stoker engine use` can choose."
        )

    def add(self, path: str, name: str | None = None) -> Engine:
        """Records where a llama-server is. Its files stay there."""
        if name is not None and (not _NAME.fullmatch(name := name.lower()) or name == EMBEDDED):
            raise InputError(
                f"{name!r} cannot name an engine. Use up to 64 letters, digits, dots, dashes and "
                f"underscores, and not `{EMBEDDED}`."
            )
        server = locate_server(path)
        engine = self._describe(str(server), "added", server, True)
        record = _Record("added", str(server))
        known = [n for n in self.names() if not name and self._has_record(n, record)]
        default = "ollama" if is_ollamas(server) else f"added-{version_label(engine)}"
        candidates = [name] if name else known or _numbered(default)
        with self.staging() as staged:
            for candidate in candidates:
                if self._publish(staged, record, candidate) or self._has_record(candidate, record):
                    return replace(engine, name=candidate)
        raise InputError(
            f"An engine is already named {name}. Choose another name, or remove that one with "
            f"`stoker engine rm {name}`."
        )

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """Yields an empty folder in which to prepare an engine for `examine` and `adopt`."""
        self._root.mkdir(parents=True, exist_ok=True)
        for folder in self._root.glob(f"{_STAGING}*"):  # A killed process leaves its folder.
            with contextlib.suppress(OSError):
                if time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                    shutil.rmtree(folder)
        with tempfile.TemporaryDirectory(dir=self._root, prefix=_STAGING) as scratch:
            (staged := Path(scratch, "engine")).mkdir()
            yield staged

    def examine(self, server: Path) -> Engine:
        """Probes a staged engine, whose path is not worth a place in the cache."""
        program = server_program(server)
        return probe(program, self._offered).engine(str(server), "added", program)

    def adopt(self, staged: Path, examined: Engine, kind: EngineKind, name: str) -> Engine:
        """Keeps a staged engine, under a number if another has the name."""
        record = _Record(kind, Path(examined.name).relative_to(staged).as_posix())
        candidates = _numbered(name)
        while not self._publish(staged, record, name := next(candidates)):
            if (twin := self.working(name)) and twin.identity == examined.identity:
                return twin
        return self.get(name, refresh=True)

    def remove(self, name: str) -> None:
        """Deletes the files of a built or installed engine, but only the record of an added one."""
        name = name.lower()
        if name == EMBEDDED:
            raise InputError("The embedded engine is part of stoker. Name another to remove.")
        if name not in self.names():
            raise self._unknown(name)
        if self._selection().name == name:
            raise EngineError(f"{name} is in use. First choose another with `stoker engine use`.")
        with self.staging() as discarded:
            (self._root / name).rename(discarded / name)

    def _describe(self, name: str, kind: EngineKind, server: Path, refresh: bool) -> Engine:
        """Describes a llama-server, and Ollama's with the first back end that can use a GPU."""
        for program in with_gpu_backends(server) if is_ollamas(server) else ():
            with contextlib.suppress(EngineError):
                probed = self._probe(program, refresh)
                if probed.findings.devices and not probed.findings.is_too_new:
                    return probed.engine(name, kind, program)
        program = server_program(server)
        return self._probe(program, refresh).engine(name, kind, program)

    def _probe(self, program: Program, refresh: bool) -> Probe:
        return probe_cached(program, self._offered, self._probes, refresh=refresh)

    def _selection(self) -> _Selection:
        return load_record(self._selection_path, _Selection, _FORMAT) or _Selection()

    def _readable_selection(self) -> _Selection:
        """A damaged record must not keep `use` from replacing it."""
        try:
            return self._selection()
        except StokerError:
            return _Selection()

    def _select(self, selection: _Selection) -> None:
        save_record(self._selection_path, selection, _FORMAT)

    def _record(self, name: str) -> _Record | None:
        """Returns an engine's record, with the program's path made absolute."""
        if not _NAME.fullmatch(name):
            return None
        record = load_record(self._root / name / _RECORD, _Record, _FORMAT)
        return record and _Record(record.kind, str(self._root / name / record.program))

    def _has_record(self, name: str, record: _Record) -> bool:
        try:
            return self._record(name) == record
        except StokerError:
            return False

    def _publish(self, staged: Path, record: _Record, name: str) -> bool:
        """Moves a staged engine into place. Returns False when the name is taken.

        No lock is needed: renaming onto a folder with content fails.
        """
        save_record(staged / _RECORD, record, _FORMAT)
        try:
            staged.rename(self._root / name)
        except OSError:
            if (self._root / name).exists():
                return False
            raise
        return True

    def _listing(self, name: str, *, in_use: bool = False) -> EngineListing:
        try:
            return EngineListing(name, in_use, self.get(name, refresh=True))
        except (StokerError, OSError) as error:
            return EngineListing(name, in_use, None, str(error))

    def _unknown(self, name: str) -> NotFoundError:
        return NotFoundError(
            f"No engine is named {name}. Name one of {', '.join(self.names())}, "
            "or give the path of a llama-server."
        )


def version_label(engine: Engine) -> str:
    """Returns `b1234`, or the commit: a shallow clone or an archive counts as build 0 or 1."""
    return f"b{engine.build}" if engine.build > 1 else engine.commit.lower()[:7]


def _numbered(name: str) -> Iterator[str]:
    name = re.sub(r"[^a-z0-9._-]", "-", name.lower())[:56]
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
