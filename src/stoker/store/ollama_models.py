"""The models of all of Ollama's stores, less those that the user has removed from stoker."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stoker.errors import StokerError
from stoker.files import load_record, save_record
from stoker.store.assembly import Assembler, DamagedModelError, Stored
from stoker.store.in_place import file_size
from stoker.store.manifests import record_path
from stoker.store.names import Name
from stoker.store.ollama_store import Entry, OllamaStore

_FORMAT = 1


@dataclass(frozen=True)
class _Hidden:
    fingerprint: str


class OllamaModels:
    def __init__(self, roots: Sequence[Path], own: Path, assembler: Assembler) -> None:
        """What stoker notes about them goes under `own`."""
        self._stores = [OllamaStore(root, own / "links") for root in roots]
        self._hidden = own / "hidden"
        self._assembler = assembler

    def entry(self, name: Name) -> Entry | None:
        entry = self._entry(name)
        return entry if entry and not self._is_hidden(entry) else None

    def entries(self) -> list[Entry]:
        first: dict[str, Entry] = {}
        for entry in self._entries(()):
            first.setdefault(str(entry.name).lower(), entry)
        return [entry for entry in first.values() if not self._is_hidden(entry)]

    def tags(self, name: Name) -> list[str]:
        siblings = self._entries((name.host, name.namespace, name.model))
        return [entry.name.tag for entry in siblings if not self._is_hidden(entry)]

    def refusals(self) -> list[str]:
        return list(filter(None, (store.refusal() for store in self._stores)))

    def open(self, entry: Entry) -> Stored:
        try:
            manifest, modified_at = entry.manifest(), entry.path.lstat().st_mtime
            return self._assembler.assemble(manifest, entry.store, "ollama", modified_at)
        except (StokerError, OSError) as error:
            raise DamagedModelError(
                f"Ollama's model {entry.name} cannot be used: {str(error).rstrip('.')}. "
                f"`stoker rm {entry.name}` hides it."
            ) from error

    def blob_paths(self, sha256: str) -> list[Path]:
        """Ollama gives a blob its name only once it is complete."""
        paths = (store.blob(sha256) for store in self._stores)
        return [path for path in paths if file_size(path) is not None and os.access(path, os.R_OK)]

    def hide(self, entry: Entry) -> None:
        save_record(record_path(self._hidden, entry.name), _Hidden(entry.fingerprint()), _FORMAT)

    def hiding_record(self, name: Name) -> Path | None:
        entry = self._entry(name)
        return record_path(self._hidden, entry.name) if entry and self._is_hidden(entry) else None

    def _entry(self, name: Name) -> Entry | None:
        return next(self._entries((name.host, name.namespace, name.model, name.tag)), None)

    def _entries(self, wanted: Sequence[str]) -> Iterator[Entry]:
        for store in self._stores:
            yield from store.entries(wanted)

    def _is_hidden(self, entry: Entry) -> bool:
        with suppress(StokerError, OSError):
            hidden = load_record(record_path(self._hidden, entry.name), _Hidden, _FORMAT)
            return hidden is not None and hidden.fingerprint == entry.fingerprint()
        return False
