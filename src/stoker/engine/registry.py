"""The engines that stoker knows, and which of them is in use.

Each has a folder with a record and, unless it was added in place, its files. The folder is
prepared under a hidden name and then renamed, so another process sees all of it or nothing.
"""

import contextlib
import dataclasses
import itertools
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stoker.engine.cache import probe_cached
from stoker.engine.programs import SERVER, Program, embedded_program, find_server, server_program
from stoker.errors import EngineError, InputError, NotFoundError, StokerError
from stoker.facts.engine import Engine, EngineKind
from stoker.files import load_record, save_record
from stoker.settings import Settings

EMBEDDED = "embedded"
_FORMAT = 1
_RECORD = "engine.json"
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")


@dataclass(frozen=True)
class _Record:
    kind: EngineKind
    program: str
    """Absolute, or relative to the engine's folder so that STOKER_HOME can be moved."""


@dataclass(frozen=True)
class _Choice:
    name: str


@dataclass(frozen=True)
class Listing:
    name: str
    in_use: bool
    engine: Engine | None
    error: str | None = None


class Engines:
    def __init__(self, settings: Settings) -> None:
        self._override = settings.engine
        self._folder = settings.paths.data / "engines"
        self._choice = settings.paths.data / "engine-in-use.json"
        self._probes = settings.paths.cache / "engine-probes"

    def current(self) -> Engine:
        """STOKER_ENGINE, else the one chosen with `use`, else the embedded one."""
        name = self._current_name()
        try:
            return self.get(name)
        except StokerError as error:
            if self._override:
                raise type(error)(f"STOKER_ENGINE: {error}") from error
            if name == EMBEDDED:
                raise
            raise EngineError(
                f"The engine in use, {name}, does not work. {error} "
                f"`stoker engine use {EMBEDDED}` goes back to the one that comes with stoker."
            ) from error

    def get(self, name_or_path: str, *, refresh: bool = False) -> Engine:
        name = name_or_path.lower()
        if name == EMBEDDED:
            return self._describe(name, "embedded", embedded_program(), refresh)
        if record := self._record(name):
            path = self._folder / name / record.program
            if not path.is_file():
                raise EngineError(f"{path} is gone. Put it back, or `stoker engine rm {name}`.")
            return self._describe(name, record.kind, server_program(path), refresh)
        if _NAME.fullmatch(name) and not Path(name_or_path).exists():
            raise self._unknown(name_or_path)
        path = _locate(name_or_path)
        return self._describe(str(path), "added", server_program(path), refresh)

    def listings(self) -> list[Listing]:
        """Every engine, probed afresh."""
        names = self._names()
        try:
            current = self._current_name()
        except StokerError:
            current = ""  # The record of the choice is damaged; `use` writes it anew.
        if current.lower() in names:
            current = current.lower()
        elif current:
            names.append(current)
        return [self._listing(name, name == current) for name in names]

    def use(self, name_or_path: str) -> Engine:
        """A path is added first."""
        engine = self.get(name_or_path, refresh=True)
        if engine.name not in self._names():
            engine = self.add(name_or_path)
        save_record(self._choice, _Choice(engine.name), _FORMAT)
        return engine

    def add(self, path: str, name: str | None = None) -> Engine:
        """Records where a llama-server is. Its files stay there."""
        if name is not None and not _NAME.fullmatch(name := name.lower()):
            raise InputError(
                f"{name!r} cannot name an engine. "
                "Use up to 64 letters, digits, dots, dashes and underscores."
            )
        server = _locate(path)
        engine = self._describe(str(server), "added", server_program(server), refresh=True)
        record = _Record("added", str(server))
        if known := next(
            (n for n in self._names() if name in (n, None) and self._is(n, record)), None
        ):
            return dataclasses.replace(engine, name=known)
        with self.staging() as staged:
            save_record(staged / _RECORD, record, _FORMAT)
            for candidate in [name] if name else _numbered(f"added-{version_label(engine)}"):
                if self._publish(staged, candidate):
                    return dataclasses.replace(engine, name=candidate)
        raise InputError(
            f"An engine is already named {name}. Choose another name, or remove that one with "
            f"`stoker engine rm {name}`."
        )

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder in which to prepare an engine for `adopt`."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._folder, prefix=".staging-") as scratch:
            staged = Path(scratch, "engine")
            staged.mkdir()
            yield staged

    def examine(self, server: Path) -> Engine:
        """Probes a staged engine, of which nothing is worth remembering by its path."""
        with tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
            return _engine(str(server), "added", server_program(server), Path(scratch), False)

    def adopt(self, staged: Path, examined: Engine, kind: EngineKind, name: str) -> Engine:
        """Keeps a staged engine. One of the same name stays, and is the result if it is equal."""
        program = Path(examined.command[0]).relative_to(staged).as_posix()
        save_record(staged / _RECORD, _Record(kind, program), _FORMAT)
        name = re.sub(r"[^a-z0-9._-]", "-", name.lower())[:60]
        candidates = _numbered(name)
        while not self._publish(staged, candidate := next(candidates)):
            twin = self._listing(candidate, in_use=False).engine
            if twin and twin.identity == examined.identity:
                return twin
        return self.get(candidate)

    def remove(self, name: str) -> None:
        """Deletes the files of a built or installed engine, but only the record of an added one."""
        name = name.lower()
        if name == EMBEDDED:
            raise InputError("The embedded engine is part of stoker. Name another to remove.")
        if name not in self._names():
            raise self._unknown(name)
        if self._chosen_name() == name:
            raise EngineError(f"{name} is in use. First choose another with `stoker engine use`.")
        with self.staging() as discarded:
            (self._folder / name).rename(discarded / name)

    def _current_name(self) -> str:
        return self._override or self._chosen_name()

    def _chosen_name(self) -> str:
        choice = load_record(self._choice, _Choice, _FORMAT)
        return choice.name if choice else EMBEDDED

    def _names(self) -> list[str]:
        folders = (record.parent.name for record in self._folder.glob(f"*/{_RECORD}"))
        return [EMBEDDED, *sorted(filter(_NAME.fullmatch, folders))]

    def _record(self, name: str) -> _Record | None:
        if not _NAME.fullmatch(name):
            return None
        return load_record(self._folder / name / _RECORD, _Record, _FORMAT)

    def _is(self, name: str, record: _Record) -> bool:
        try:
            return self._record(name) == record
        except StokerError:
            return False

    def _listing(self, name: str, in_use: bool) -> Listing:
        try:
            return Listing(name, in_use, self.get(name, refresh=True))
        except (StokerError, OSError) as error:
            return Listing(name, in_use, None, str(error))

    def _publish(self, staged: Path, name: str) -> bool:
        """False when the name is taken: renaming onto a folder with content fails."""
        if name == EMBEDDED:
            return False
        try:
            staged.rename(self._folder / name)
        except OSError:
            if (self._folder / name).exists():
                return False
            raise
        return True

    def _describe(self, name: str, kind: EngineKind, program: Program, refresh: bool) -> Engine:
        return _engine(name, kind, program, self._probes, refresh)

    def _unknown(self, name: str) -> NotFoundError:
        return NotFoundError(
            f"No engine is named {name}. Name one of {', '.join(self._names())}, "
            "or give the path of a llama-server."
        )


def version_label(engine: Engine) -> str:
    """A build from a shallow clone or an archive counts itself as build 0 or 1."""
    return f"b{engine.build}" if engine.build > 1 else engine.commit.lower()[:7]


def _engine(name: str, kind: EngineKind, program: Program, probes: Path, refresh: bool) -> Engine:
    probed = probe_cached(program, probes, refresh=refresh)
    found = probed.findings
    return Engine(
        name=name,
        kind=kind,
        command=program.command,
        identity=probed.identity,
        build=found.build,
        commit=found.commit,
        backends=found.backends,
        simd=found.simd,
        devices=found.devices,
        help=found.help,
    )


def _locate(text: str) -> Path:
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111
    if path.is_dir():
        if server := find_server(path):
            return server
        raise InputError(f"{path} holds no {SERVER}. Give the path of the program itself.")
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give the path of a {SERVER}, or of its folder.")
    return path


def _numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
