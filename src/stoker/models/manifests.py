"""Stores one manifest for each name, which lists the blobs that its model is made of."""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Self

import msgspec

from stoker.errors import StokerError
from stoker.files import load_record, save_record
from stoker.models.names import Name

_FORMAT = 1
_SUFFIX = ".json"
WEIGHTS = "weights"
PROJECTOR = "projector"
ADAPTER = "adapter"
DRAFT = "draft"
TEMPLATE = "template"
SYSTEM = "system"
PARAMS = "params"
MESSAGES = "messages"
LICENSE = "license"
CONFIG = "config"
GGUF_KINDS = (WEIGHTS, PROJECTOR, ADAPTER, DRAFT)


@dataclass(frozen=True)
class Layer:
    kind: str
    """Shards are several layers of weights, in order. Other kinds are kept and passed over."""
    sha256: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    size: int

    @property
    def digest(self) -> str:
        return f"sha256:{self.sha256}"


@dataclass(frozen=True)
class RegistryForm:
    """A manifest as registries and Ollama have it, kept to the byte so that its digest holds."""

    text: str
    sha256: str
    """Of `text`, or of the manifest list that it was chosen from: the ID that Ollama shows."""


@dataclass(frozen=True)
class Source:
    location: str
    """A repository or a path."""
    revision: str | None = None
    recipes: tuple[str, ...] = ()
    """Each stands for a conversion's inputs and settings that give exactly these layers."""


@dataclass(frozen=True)
class Manifest:
    name: str
    """In the owner's spelling; the file's path has it in lower case."""
    layers: tuple[Layer, ...]
    source: Source
    settings: dict[str, str] = field(default_factory=dict)
    """The owner's preset keys. They belong to the name, and outlast new layers."""
    created_keys: tuple[str, ...] = ()
    """Those of `settings` that came with a `create`, which the next `create` replaces."""
    parent: str = ""
    registry_form: RegistryForm | None = None

    @property
    def is_pulled(self) -> bool:
        """Whether it was pulled under this name. Hugging Face sources are recorded untagged."""
        names = (self.name.lower(), self.name.lower().rpartition(":")[0])
        return self.source.revision is not None and self.source.location.lower() in names

    def of_kind(self, kind: str) -> list[Layer]:
        return [layer for layer in self.layers if layer.kind == kind]

    def configured(self, changes: Mapping[str, str], *, reset: bool) -> Self:
        created = [key for key in self.created_keys if key not in changes]
        return self._with({**({} if reset else self.settings), **changes}, created)

    def succeeding(self, old: "Manifest | None", created: Mapping[str, str] | None) -> Self:
        """Takes over the old manifest's settings. `created` holds those of a `create`, if any."""
        settings, keys = (old.settings, old.created_keys) if old else ({}, ())
        if created is None:
            return self._with(settings, keys)
        kept = {key: value for key, value in settings.items() if key not in keys}
        return self._with({**kept, **created}, created)

    def _with(self, settings: Mapping[str, str], created: Collection[str]) -> Self:
        kept = {key: value for key, value in sorted(settings.items()) if value}
        return replace(self, settings=kept, created_keys=tuple(k for k in kept if k in created))


def record_path(root: Path, name: Name) -> Path:
    # Windows allows no colon in a file name, and no name holds a plus.
    parts = (name.host.replace(":", "+"), name.namespace, name.model, name.tag + _SUFFIX)
    return root / "/".join(parts).lower()


class Manifests:
    """The store's folder of manifests. Readers need no lock; writers hold the store's."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def path(self, name: Name) -> Path:
        return record_path(self._root, name)

    def names(self) -> list[Name]:
        paths = sorted(path.parts[-4:] for path in self._root.glob(f"*/*/*/[!.]*{_SUFFIX}"))
        return [
            Name(host.replace("+", ":"), namespace, model, file.removesuffix(_SUFFIX))
            for host, namespace, model, file in paths
        ]

    def read(self, name: Name) -> Manifest | None:
        return load_record(self.path(name), Manifest, _FORMAT)

    def readable(self, name: Name) -> Manifest | None:
        try:
            return self.read(name)
        except (StokerError, OSError):
            return None

    def mentioned(self, name: Name) -> set[str]:
        """Returns the digests in a manifest's text, even if it is damaged or too new to parse."""
        try:
            text = self.path(name).read_text("latin-1").replace("\0", "")
        except OSError:
            return set()
        return set(re.findall(r"[0-9a-f]{64}", text))

    def tags(self, name: Name) -> list[str]:
        return [path.stem for path in self.path(name).parent.glob(f"[!.]*{_SUFFIX}")]

    def write(self, name: Name, manifest: Manifest) -> None:
        save_record(self.path(name), manifest, _FORMAT)

    def tidy(self) -> None:
        """Removes what a killed writer left, and the folders of removed names."""
        for temporary in self._root.glob("*/*/*/.*.tmp"):
            temporary.unlink()
        for folder, _, files in os.walk(self._root, topdown=False):
            if not files:
                with suppress(OSError):
                    Path(folder).rmdir()
