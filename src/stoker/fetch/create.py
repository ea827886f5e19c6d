"""Creates a model from a base model or from files, with what its Modelfile adds."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from stoker.errors import InputError, NotFoundError
from stoker.fetch.importing import convert
from stoker.fetch.pull import pull_model
from stoker.gguf.header import Header, ModelFacts, read_header
from stoker.gguf.model import find_shards, model_facts
from stoker.models.in_place import has_safetensors
from stoker.models.layers import encode_config, encode_instructions, link
from stoker.models.manifests import (
    ADAPTER,
    CONFIG,
    DRAFT,
    GGUF_KINDS,
    LICENSE,
    PROJECTOR,
    WEIGHTS,
    Provenance,
    parse_digest,
)
from stoker.models.model import Model, ModelfileInstructions
from stoker.models.names import parse_name
from stoker.models.staging import Staged, Workspace, weights_of
from stoker.models.store import Store
from stoker.notes import OnProgress, Progress
from stoker.settings import Settings

Files = Mapping[str, Path | str]
"""By name, which is the caller's own text: a local file, or the digest of an uploaded one."""

_MAX_FILES = 1024
_UNQUANTIZED = "F16"
# No part is empty, `.` or `..`, or means more than a name on any system.
_RELATIVE_NAME = re.compile(
    r"(?!.*(?:^|/)\.{1,2}(?:/|$))(?:[^/\\:\0]{1,250}(?:/(?!$)|$)){1,8}", re.S
)
_ACCUMULATING_KINDS = (ADAPTER, LICENSE)


@dataclass(frozen=True)
class Creation:
    """What `create` is asked to make, from a Modelfile or from /api/create."""

    base: str | None = None
    """A model's name."""
    files: Files = field(default_factory=dict)
    """GGUF or safetensors. Beside a base, they take the place of its files of the same kind."""
    adapters: Files = field(default_factory=dict)
    draft_files: Files = field(default_factory=dict)
    instructions: ModelfileInstructions = field(default_factory=ModelfileInstructions)
    quantization: str | None = None
    draft_quantization: str | None = None
    settings: Mapping[str, str] = field(default_factory=dict)
    """Preset keys, which only the local user may give."""


def create_model(
    name: str, creation: Creation, settings: Settings, on_progress: OnProgress
) -> Model:
    """Lays the creation's files and instructions over the base's layers, and stores the result.

    It reports Ollama's statuses up to `writing manifest`. A failure leaves the name as it was.
    """
    parsed, store = parse_name(name), Store(settings.paths)
    _check(creation)
    base = _base(store, creation.base, settings, on_progress) if creation.base else None
    with store.workspace(f"create {str(parsed).lower()}", on_progress) as workspace:
        taken = store.take(workspace, base.name)[1] if base else []
        files, facts = _GgufStager(store, workspace).stage(creation, taken)
        inherited = base.instructions if base else ModelfileInstructions()
        files = _overlay(files, _texts(workspace, facts, inherited, creation.instructions))
        files.sort(key=lambda file: (file.layer.kind not in GGUF_KINDS, file.layer.kind == CONFIG))
        for layer in (file.layer for file in files if file.layer.kind != CONFIG):
            action = "using existing" if store.blob_paths(layer.sha256) else "creating new"
            on_progress(Progress(f"{action} layer {layer.digest}"))
        files = workspace.copied(files)
        on_progress(Progress("writing manifest"))
        return store.commit(
            workspace,
            parsed,
            files,
            Provenance(base.name if base else "a Modelfile"),
            parent=base.name if base else "",
            settings={**(base.settings if base else {}), **creation.settings},
        )


@dataclass(frozen=True)
class _Gguf:
    name: str
    path: Path
    header: Header

    @property
    def kind(self) -> str:
        declared = self.header.text("general.type")
        if declared == "adapter":
            return ADAPTER
        is_clip = self.header.text("general.architecture") == "clip"
        return PROJECTOR if is_clip or declared in ("projector", "mmproj") else WEIGHTS


@dataclass(frozen=True)
class _GgufStager:
    """Stages local or uploaded files as layers. Their headers say what kind each is."""

    store: Store
    workspace: Workspace
    _names: dict[Path, str] = field(default_factory=dict)
    """What the caller calls each path that it never saw."""

    def stage(self, creation: Creation, files: list[Staged]) -> tuple[list[Staged], ModelFacts]:
        """Lays the creation's GGUFs over the base's layers. Errors use the caller's file names."""
        try:
            files = _overlay(files, self._model(creation.files, creation.quantization))
            if not (weights := weights_of(files)):
                raise InputError(
                    "The files hold a projector or an adapter, and no model. Add the language "
                    "model."
                )
            files = _overlay(files, self._quantized(WEIGHTS, weights, creation.quantization))
            facts = model_facts(weights_of(files))
            files = _overlay(files, self._adapters(creation.adapters, facts))
            draft = self._draft(creation.draft_files, creation.draft_quantization)
            return _overlay(files, draft), facts
        except InputError as error:
            text = str(error)
            for path in sorted(self._names, reverse=True):
                text = text.replace(os.fspath(path), self._names[path])
            raise InputError(text) from error

    def _model(self, files: Files, quantization: str | None) -> list[Staged]:
        paths = self._paths(files)
        if has_safetensors(name.rpartition("/")[2] for name in paths):
            return self._convert(paths, quantization)
        ggufs = self._read(paths)
        weights = self._one_model([gguf for gguf in ggufs if gguf.kind == WEIGHTS])
        others = [gguf for gguf in ggufs if gguf.kind != WEIGHTS]
        others.sort(key=lambda gguf: gguf.kind == ADAPTER)
        return [self.workspace.stage_foreign(x.kind, x.path) for x in (*weights, *others)]

    def _adapters(self, files: Files, model: ModelFacts) -> list[Staged]:
        if any(name.endswith(".safetensors") for name in files):
            raise InputError(
                "stoker takes adapters as GGUF only. Convert this one with llama.cpp's "
                "convert_lora_to_gguf.py."
            )
        ggufs = self._read(self._paths(files))
        for gguf in ggufs:
            if gguf.kind != ADAPTER:
                raise InputError(f"{gguf.name} is not a LoRA adapter. Give it with FROM.")
            if (made_for := gguf.header.text("general.architecture")) != model.architecture:
                raise InputError(
                    f"{gguf.name} is an adapter for {made_for!r}, and the model is a "
                    f"{model.architecture!r}. Give the model that it was trained on."
                )
        return [self.workspace.stage_foreign(ADAPTER, gguf.path) for gguf in ggufs]

    def _draft(self, files: Files, quantization: str | None) -> list[Staged]:
        if len(files) > 1 or any(name.endswith(".safetensors") for name in files):
            raise InputError("A draft model is one GGUF file. Give DRAFT the path of that file.")
        for path in self._paths(files).values():
            model_facts([path])
            quantized = self._quantized(DRAFT, [path], quantization)
            return quantized or [self.workspace.stage_foreign(DRAFT, path)]
        return []

    def _quantized(self, kind: str, shards: list[Path], quantization: str | None) -> list[Staged]:
        """Returns the quantised layer, or nothing if the file needs no quantising."""
        if not quantization:
            return []
        from stoker.convert.conversion import quantize_gguf
        from stoker.convert.writer import parse_quantization

        if (wanted := parse_quantization(quantization)) == model_facts(shards).quantization:
            return []
        output = self.workspace.folder / f"{kind}-{wanted}.gguf"
        quantize_gguf(shards, output, wanted, self.workspace.on_progress)
        return [self.workspace.stage_own(kind, output)]

    def _paths(self, files: Files) -> dict[str, Path]:
        return {
            name: file.absolute() if isinstance(file, Path) else self._uploaded(name, file)
            for name, file in sorted(files.items())
        }

    def _uploaded(self, name: str, digest: str) -> Path:
        paths = self.store.has_blob(digest) and self.store.blob_paths(parse_digest(digest))
        if not paths:
            raise InputError(
                f"{name} ({digest}) has not been uploaded, or not in the last hour. Send it to "
                "/api/blobs first."
            )
        self._names[paths[0]] = name
        return paths[0]

    def _read(self, paths: Mapping[str, Path]) -> list[_Gguf]:
        ggufs = []
        for path, name in {path: name for name, path in paths.items()}.items():
            self.workspace.on_progress(Progress("parsing GGUF"))
            ggufs.append(_Gguf(name, path, read_header(path)))
        return ggufs

    def _one_model(self, ggufs: list[_Gguf]) -> list[_Gguf]:
        """Returns one model's shards in order. A local shard brings those that lie beside it."""
        if len(ggufs) == 1 and ggufs[0].path not in self._names:
            ggufs = [replace(ggufs[0], path=path) for path in find_shards(ggufs[0].path)]
        elif len({gguf.header.integer("split.no") for gguf in ggufs}) < len(ggufs):
            names = ", ".join(gguf.name for gguf in ggufs[:4])
            raise InputError(f"The files hold several models ({names}). Give those of one.")
        shards = sorted(ggufs, key=lambda gguf: gguf.header.integer("split.no"))
        if shards:
            model_facts([shard.path for shard in shards])
        return shards

    def _convert(self, paths: Mapping[str, Path], quantization: str | None) -> list[Staged]:
        """Converts safetensors, through a folder that holds links to just the given files."""
        from stoker.convert import wanted_files
        from stoker.convert.behaviour import MODULES
        from stoker.convert.llama_cpp import TOKENIZER_FILES

        if paths.get(MODULES) in self._names and not any("/" in name for name in paths):
            raise InputError(
                "This sentence-transformers model was sent without its subfolders, as `ollama "
                "create` sends it, so its pooling is unknown. Use `stoker create`, or a GGUF."
            )
        self.workspace.on_progress(Progress("converting model"))
        folder = self.workspace.folder / "source" / "model"
        folder.mkdir(parents=True)
        self._names[folder] = "the model"
        for name in wanted_files(filter(_RELATIVE_NAME.fullmatch, paths), TOKENIZER_FILES):
            link(folder / name, paths[name])
            self._names[folder / name] = name
        output, chosen = self.workspace.folder / "converted", quantization or _UNQUANTIZED
        return convert(self.workspace, folder, output, chosen, self.store.paths)[0]


def _check(creation: Creation) -> None:
    """Refuses what can be refused before any download or conversion."""
    from stoker.templates.template import Template

    if not creation.base and not creation.files:
        raise InputError("neither 'from' or 'files' was specified")
    if creation.draft_quantization and not creation.draft_files:
        raise InputError("--draft-quantize requires a DRAFT model")
    for files in (creation.files, creation.adapters, creation.draft_files):
        if len(files) > _MAX_FILES:
            raise InputError(f"A model has at most {_MAX_FILES} files. Give those of one model.")
        for name, file in files.items():
            if isinstance(file, str):
                if not _RELATIVE_NAME.fullmatch(name):
                    raise InputError("file path must be relative")
                parse_digest(file)
    if creation.instructions.template:
        Template(creation.instructions.template)
    for quantization in filter(None, (creation.quantization, creation.draft_quantization)):
        from stoker.convert.writer import parse_quantization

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
    workspace: Workspace,
    facts: ModelFacts,
    inherited: ModelfileInstructions,
    given: ModelfileInstructions,
) -> list[Staged]:
    """Stages the text layers. Parameters merge by name, so a `stop` list replaces the base's."""
    merged = replace(
        given,
        parameters={**inherited.parameters, **given.parameters} if given.parameters else {},
        renderer=given.renderer or inherited.renderer,
        parser=given.parser or inherited.parser,
        requires=given.requires or inherited.requires,
    )
    layers = [*encode_instructions(merged), (CONFIG, encode_config(facts, merged))]
    return [workspace.stage_bytes(kind, data) for kind, data in layers]
