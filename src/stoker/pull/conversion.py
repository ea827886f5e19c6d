"""Converting safetensors into the store, once for the same inputs.

The converter is imported where it is used: it brings numpy, which a server should not carry.
"""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from stoker import __version__
from stoker.errors import InputError
from stoker.facts.model import Model
from stoker.facts.reports import OnProgress
from stoker.pull.staging import stage_own, with_kinds
from stoker.store import Store
from stoker.store.in_place import identity_of
from stoker.store.manifests import Source
from stoker.store.names import Name


def has_safetensors(files: Iterable[str]) -> bool:
    return any("/" not in file and file.endswith(".safetensors") for file in files)


def check_quantization(quantization: str | None, origin: object) -> str | None:
    """In the converter's spelling. None stands for its default."""
    if quantization is None:
        return None
    from stoker.convert import QUANTIZATIONS

    if quantization.upper() not in QUANTIZATIONS:
        raise InputError(
            f"{origin} holds safetensors, which stoker converts to {', '.join(QUANTIZATIONS)}, "
            f"not to {quantization}. Choose one of those, or pull a GGUF of the model."
        )
    return quantization.upper()


@dataclass(frozen=True)
class Conversion:
    store: Store
    name: Name
    location: str
    revision: str | None
    inputs: str
    """A hash that changes whenever the source's files do."""
    quantization: str | None

    def reuse(self, workspace: Path) -> Model | None:
        """Gives the name to an earlier result of the same conversion, if one is stored."""
        for earlier in self.store.made_by(self._recipe(self.quantization)):
            files = list(filter(None, (self.store.reuse(workspace, x) for x in earlier.layers)))
            if len(files) == len(earlier.layers):
                source = Source(self.location, self.revision, earlier.source.recipes)
                return self.store.commit(self.name, files, source)
        return None

    def run(self, folder: Path, workspace: Path, on_progress: OnProgress) -> Model:
        from stoker.convert import convert

        output = workspace / "converted"
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir()
        try:
            result = convert(folder, output, self.quantization, on_progress)
            files = [
                stage_own(kind, file, on_progress)
                for kind, file in with_kinds((result.weights,), result.projector)
            ]
            recipes = {self._recipe(self.quantization), self._recipe(result.quantization)}
            source = Source(self.location, self.revision, tuple(sorted(recipes)))
            return self.store.commit(self.name, files, source)
        finally:
            shutil.rmtree(output, ignore_errors=True)

    def _recipe(self, quantization: str | None) -> str:
        """With stoker's version, since a later converter may do better."""
        return identity_of([self.inputs, quantization or "default", __version__])[:32]
