"""Imports models from the user's own files, and converts safetensors once for the same inputs.

The converter is imported where it is used: it brings numpy, which a server should not carry.
"""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from stoker import __version__
from stoker.errors import InputError
from stoker.files import file_signature, identity_of, storable
from stoker.gguf.model import model_facts
from stoker.models.in_place import has_safetensors, list_files, open_file, open_folder
from stoker.models.manifests import Provenance, with_kinds
from stoker.models.model import Model
from stoker.models.names import Name, parse_name
from stoker.models.staging import Staged, Workspace
from stoker.models.store import Store
from stoker.notes import OnProgress
from stoker.settings import Paths, Settings

_SOURCE_SUFFIXES = (".safetensors", ".json", ".txt", ".jinja", ".model")


def import_model(
    path: Path,
    name: str,
    settings: Settings,
    on_progress: OnProgress,
    *,
    quantization: str | None = None,
    projector: Path | None = None,
) -> Model:
    """Stores a GGUF file, the model of any shard, or a folder of GGUFs or safetensors."""
    store, parsed, path = Store(settings.paths), parse_name(name), path.absolute()
    if path.suffix == ".safetensors" and path.is_file():
        path = path.parent
    if not path.is_dir():
        model = open_file(path, projector)
        _check_same_quantization(model, quantization)
    elif not has_safetensors(list_files(path)):
        model = open_folder(path, quantization, projector)
    elif projector:
        raise InputError("A conversion makes its own projector. Leave out --mmproj.")
    else:
        return convert_folder(store, path, parsed, quantization, on_progress)
    with store.workspace(f"import {model.identity}", on_progress) as workspace:
        parts = with_kinds(model.weights, model.projector)
        files = [workspace.stage_foreign(kind, file) for kind, file in parts]
        return store.commit(workspace, parsed, files, Provenance(storable(path)))


def convert_folder(
    store: Store, folder: Path, name: Name, quantization: str | None, on_progress: OnProgress
) -> Model:
    """Converts only if no stored model was made from the folder as it is now."""
    # Other files, such as a GGUF written into the folder, do not affect the result.
    sources = (file for file in list_files(folder) if file.endswith(_SOURCE_SUFFIXES))
    inputs = identity_of(file_signature(folder / file) for file in sources)
    quantization = check_quantization(quantization, folder)
    conversion = Conversion(store, name, Provenance(storable(folder)), inputs, quantization)
    with store.workspace(f"convert {inputs}", on_progress) as workspace:
        return conversion.reuse(workspace) or conversion.run(workspace, folder)


def check_quantization(quantization: str | None, origin: object) -> str | None:
    """Returns the converter's spelling of the quantisation. None stands for its default."""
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
    """Stores a checkpoint's GGUF under a name, with the recipe by which it can be found again."""

    store: Store
    name: Name
    source: Provenance
    inputs: str
    """A hash that changes whenever the source's files do."""
    quantization: str | None

    def reuse(self, workspace: Workspace) -> Model | None:
        """Gives the name to an earlier result of the same conversion, if one is stored."""
        manifests = self.store.own.manifests
        for earlier in filter(None, map(manifests.readable, manifests.names())):
            if self._recipe(self.quantization) in earlier.source.recipes:
                files = list(filter(None, map(workspace.reuse, earlier.layers)))
                if len(files) == len(earlier.layers):
                    source = replace(self.source, recipes=earlier.source.recipes)
                    return self.store.commit(workspace, self.name, files, source)
        return None

    def run(self, workspace: Workspace, folder: Path) -> Model:
        output = workspace.folder / "converted"
        shutil.rmtree(output, ignore_errors=True)
        try:
            files, chosen = convert(workspace, folder, output, self.quantization, self.store.paths)
            recipes = {self._recipe(self.quantization), self._recipe(chosen)}
            source = replace(self.source, recipes=tuple(sorted(recipes)))
            return self.store.commit(workspace, self.name, files, source)
        finally:
            shutil.rmtree(output, ignore_errors=True)

    def _recipe(self, quantization: str | None) -> str:
        """Hashes the inputs with stoker's version, since a later converter may do better."""
        return identity_of([self.inputs, quantization or "default", __version__])[:32]


def convert(
    workspace: Workspace, folder: Path, output: Path, quantization: str | None, paths: Paths
) -> tuple[list[Staged], str]:
    """Converts into a new folder of the workspace. Returns the layers and their quantisation."""
    from stoker.convert.llama_cpp import convert_any

    output.mkdir()
    result = convert_any(folder, output, quantization, paths, workspace.on_progress)
    made = with_kinds((result.weights,), result.projector)
    return [workspace.stage_own(kind, file) for kind, file in made], result.quantization


def _check_same_quantization(model: Model, quantization: str | None) -> None:
    if quantization and quantization.upper() != (actual := model_facts(model.weights).quantization):
        raise InputError(
            f"{model.weights[0]} is already a GGUF ({actual}), which `import` takes as it is. "
            "Leave out --quantize, or quantise it with `stoker create -q` and a Modelfile."
        )
