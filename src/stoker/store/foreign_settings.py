"""The settings of models that are read in place, in Ollama's store or Hugging Face's cache.

They are kept apart from the model, so that its name goes on following the other program's pulls.
Each record is a manifest without layers.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from stoker.errors import StokerError
from stoker.facts.model import Model
from stoker.store.assembly import DamagedModelError
from stoker.store.manifests import Manifest, Manifests, Source
from stoker.store.names import Name, parse_name
from stoker.store.workspaces import locked


class ForeignSettings:
    def __init__(self, root: Path) -> None:
        self._records = Manifests(root / "settings")
        self._lock = root / "locks" / "settings"

    def record(self, name: Name) -> Manifest | None:
        return self._records.readable(name)

    def applied(self, model: Model) -> Model:
        try:
            record = self._records.read(parse_name(model.name))
        except (StokerError, OSError) as error:
            raise DamagedModelError(f"The model {model.name} cannot be used: {error}") from error
        return replace(model, settings=record.settings) if record else model

    def change(self, name: Name, changes: Mapping[str, str], *, reset: bool) -> None:
        with locked(self._lock):
            record = self._records.read(name) or Manifest(str(name), (), Source(""))
            self._records.write(name, record.configured(changes, reset=reset))

    def remove(self, name: Name) -> None:
        if (path := self._records.path(name)).exists():
            with locked(self._lock):
                path.unlink(missing_ok=True)
                self._records.tidy()
