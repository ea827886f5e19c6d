"""Imports models from the user's own files."""

from pathlib import Path

from stoker.errors import InputError
from stoker.fetch.staging import (
    Conversion,
    check_quantization,
    has_safetensors,
    stage_foreign,
    with_kinds,
)
from stoker.gguf.model import model_facts
from stoker.models.hub_cache import choose_variant, find_variants
from stoker.models.in_place import file_signature, identity_of, list_files, open_file, storable
from stoker.models.manifests import Source
from stoker.models.model import Model
from stoker.models.names import Name, parse_name
from stoker.models.store import Store
from stoker.notes import OnProgress
from stoker.settings import Settings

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
        files = [
            stage_foreign(store, workspace, kind, file, on_progress)
            for kind, file in with_kinds(model.weights, model.projector)
        ]
        return store.commit(parsed, files, Source(storable(path)))


def open_folder(folder: Path, quantization: str | None, projector: Path | None = None) -> Model:
    """Opens a folder's only GGUF model, or the one of that quantisation, with its projector."""
    variants = find_variants(list_files(folder))
    if not variants:
        raise InputError(
            f"{folder} holds no GGUF model and no safetensors. Give a GGUF file, or the folder "
            "that has the model's files."
        )
    variant = choose_variant(variants, quantization)
    if variant is None or (quantization is None and len(variants) > 1):
        found = ", ".join(sorted(variant.tag for variant in variants))
        lack = f"no {quantization}" if quantization else "several models"
        raise InputError(f"{folder} holds {lack}: it has {found}. Give the path of one file.")
    present = next(shard for shard in variant.weights if shard not in variant.missing)
    beside = folder / variant.projector if variant.projector else None
    return open_file(folder / present, projector or beside)


def convert_folder(
    store: Store, folder: Path, name: Name, quantization: str | None, on_progress: OnProgress
) -> Model:
    """Converts only if no stored model was made from the folder as it is now."""
    # Other files, such as a GGUF written into the folder, do not affect the result.
    sources = (file for file in list_files(folder) if file.endswith(_SOURCE_SUFFIXES))
    inputs = identity_of(file_signature(folder / file) for file in sources)
    quantization = check_quantization(quantization, folder)
    conversion = Conversion(store, name, storable(folder), None, inputs, quantization)
    with store.workspace(f"convert {inputs}", on_progress) as workspace:
        return conversion.reuse(workspace) or conversion.run(folder, workspace, on_progress)


def _check_same_quantization(model: Model, quantization: str | None) -> None:
    if quantization and quantization.upper() != (actual := model_facts(model.weights).quantization):
        raise InputError(
            f"{model.weights[0]} is already a GGUF ({actual}), which `import` takes as it is. "
            "Leave out --quantize, or quantise it with `stoker create -q` and a Modelfile."
        )
