"""`create`: a model from a base or from files, with what its Modelfile adds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from stoker.errors import InputError, NotFoundError
from stoker.facts.instructions import Instructions
from stoker.facts.model import Model, ModelFacts
from stoker.facts.reports import OnProgress, Progress
from stoker.pull.ingredients import Files, Ingredients, check_files
from stoker.pull.pulling import pull_model
from stoker.settings import Settings
from stoker.store import Store
from stoker.store.blobs import Staged
from stoker.store.duplicates import stage_bytes
from stoker.store.instructions import encode_config, encode_instructions
from stoker.store.manifests import ADAPTER, CONFIG, GGUF_KINDS, LICENSE, Source
from stoker.store.names import parse_name

_ACCUMULATING_KINDS = (ADAPTER, LICENSE)


@dataclass(frozen=True)
class Creation:
    base: str | None = None
    """A model's name."""
    files: Files = field(default_factory=dict)
    """GGUF or safetensors. Beside a base, they take the place of its files of the same kind."""
    adapters: Files = field(default_factory=dict)
    draft_files: Files = field(default_factory=dict)
    instructions: Instructions = field(default_factory=Instructions)
    quantization: str | None = None
    draft_quantization: str | None = None
    settings: Mapping[str, str] = field(default_factory=dict)
    """Preset keys, which only the local user may give."""


def create_model(
    name: str, creation: Creation, settings: Settings, on_progress: OnProgress
) -> Model:
    """Reports Ollama's statuses up to `writing manifest`. A failure leaves the name as it was."""
    parsed, store = parse_name(name), Store(settings.paths)
    _check(creation)
    base = _base(store, creation.base, settings, on_progress) if creation.base else None
    with store.workspace(f"create {str(parsed).lower()}", on_progress) as workspace:
        ingredients = Ingredients(store, workspace, on_progress)
        files = store.take(workspace, base.name)[1] if base else []
        files = _overlay(files, ingredients.model(creation.files, creation.quantization))
        files = _overlay(files, ingredients.quantized(files, creation.quantization))
        facts = ingredients.facts(files)
        files = _overlay(files, ingredients.adapters(creation.adapters, facts))
        files = _overlay(
            files, ingredients.draft(creation.draft_files, creation.draft_quantization)
        )
        inherited = base.instructions if base else Instructions()
        files = _overlay(files, _texts(workspace, facts, inherited, creation.instructions))
        files.sort(key=lambda file: (file.layer.kind not in GGUF_KINDS, file.layer.kind == CONFIG))
        _report_layers(store, files, on_progress)
        files = store.copied(workspace, files, on_progress)
        on_progress(Progress("writing manifest"))
        return store.commit(
            parsed,
            files,
            Source(base.name if base else "a Modelfile"),
            parent=base.name if base else "",
            settings={**(base.settings if base else {}), **creation.settings},
        )


def _check(creation: Creation) -> None:
    """What can be refused before any download or conversion."""
    from stoker.prompt.template import Template

    if not creation.base and not creation.files:
        raise InputError("neither 'from' or 'files' was specified")
    if creation.draft_quantization and not creation.draft_files:
        raise InputError("--draft-quantize requires a DRAFT model")
    for files in (creation.files, creation.adapters, creation.draft_files):
        check_files(files)
    if creation.instructions.template:
        Template(creation.instructions.template)
    for quantization in filter(None, (creation.quantization, creation.draft_quantization)):
        from stoker.convert.quantize import parse_quantization

        parse_quantization(quantization)


def _base(store: Store, name: str, settings: Settings, on_progress: OnProgress) -> Model:
    parse_name(name)
    try:
        return store.find(name)
    except NotFoundError:
        return pull_model(name, settings, on_progress)


def _overlay(files: Sequence[Staged], added: Sequence[Staged]) -> list[Staged]:
    """New layers take the place of those of their kind, except adapters and licences."""
    replaced = {file.layer.kind for file in added}.difference(_ACCUMULATING_KINDS)
    kept = [file for file in files if file.layer.kind not in replaced]
    return list({file.layer: file for file in (*kept, *added)}.values())


def _texts(
    workspace: Path, facts: ModelFacts, inherited: Instructions, given: Instructions
) -> list[Staged]:
    """Parameters merge name by name, so that a new `stop` list replaces the base's."""
    merged = replace(
        given,
        parameters={**inherited.parameters, **given.parameters} if given.parameters else {},
        renderer=given.renderer or inherited.renderer,
        parser=given.parser or inherited.parser,
        requires=given.requires or inherited.requires,
    )
    layers = [*encode_instructions(merged), (CONFIG, encode_config(facts, merged))]
    return [stage_bytes(workspace, kind, data) for kind, data in layers]


def _report_layers(store: Store, files: Sequence[Staged], on_progress: OnProgress) -> None:
    for layer in (file.layer for file in files if file.layer.kind != CONFIG):
        action = "using existing" if store.blob_paths(layer.sha256) else "creating new"
        on_progress(Progress(f"{action} layer {layer.digest}"))
