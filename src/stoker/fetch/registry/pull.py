"""Pulls a model from a registry: its manifest, then the blobs that are not on disk."""

import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path

from stoker.download.http import NetworkError, StatusError, read_body, with_retries
from stoker.download.transfer import ChecksumError, bytes_kept, download
from stoker.errors import NotFoundError, StokerError
from stoker.fetch.preflight import SMALLEST_CHECKED, Preview, RemoteGguf, preview_gguf
from stoker.fetch.registry.repository import OCI_MANIFEST_TYPE, Repository, blob_progress
from stoker.files import require_space
from stoker.models import oci
from stoker.models.blobs import Staged
from stoker.models.layers import excess_text
from stoker.models.manifests import PROJECTOR, WEIGHTS, Layer, Source
from stoker.models.model import Model
from stoker.models.store import Store
from stoker.notes import OnProgress, Progress
from stoker.settings import Settings
from stoker.units import MIB

_ACCEPTED = (
    oci.MANIFEST_TYPE,
    oci.MANIFEST_LIST_TYPE,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    OCI_MANIFEST_TYPE,
    "application/vnd.oci.image.index.v1+json",
)
_MAX_LAYERS = 1000
_SMALLEST_SHARED = MIB
"""Two pulls would rather each fetch a smaller blob, such as a licence, than wait for the other."""


def pull(repository: Repository, settings: Settings, on_progress: OnProgress) -> Model:
    on_progress(Progress("pulling manifest"))
    store = Store(settings.paths)
    return _Pull(store, repository, _manifest(repository), settings, on_progress).run()


def preview(repository: Repository, settings: Settings) -> Preview:
    """Describes what `pull` would store, from the manifest and the headers alone."""
    return _preview(repository, _manifest(repository).layers, settings)


@dataclass(frozen=True)
class _Pull:
    store: Store
    repository: Repository
    manifest: oci.RegistryManifest
    settings: Settings
    on_progress: OnProgress
    _shown: dict[Layer, int] = field(default_factory=dict)

    def run(self) -> Model:
        earlier, its_blobs = self._earlier()
        model = self._fetch_and_commit()
        if earlier and earlier.origin == "store" and its_blobs - {x.digest for x in self._blobs}:
            self.on_progress(Progress("removing unused layers"))
        return model

    @property
    def _blobs(self) -> list[Layer]:
        return list({layer.sha256: layer for layer in self.manifest.layers}.values())

    def _earlier(self) -> tuple[Model | None, set[str]]:
        """Returns the model that the name has now, if it is whole, and its blobs' digests."""
        name = str(self.repository.name)
        with suppress(StokerError):
            return self.store.find(name), {blob.digest for blob in self.store.export(name).blobs}
        return None, set()

    def _fetch_and_commit(self) -> Model:
        name = self.repository.name
        with self._workspaces() as (workspace, shared):
            held = {x: self.store.reuse(workspace, x, self.on_progress) for x in self._blobs}
            paths = {x: shared.get(x, workspace) / x.sha256 for x in held if held[x] is None}
            to_come = sum(max(layer.size - bytes_kept(path), 0) for layer, path in paths.items())
            require_space(self.store.root, to_come, f"Pulling {name}")
            if sum(layer.size for layer in paths if layer.kind == WEIGHTS) >= SMALLEST_CHECKED:
                _preview(self.repository, self.manifest.layers, self.settings)
            files = []
            for layer, staged in held.items():
                files.append(staged or self._download(layer, paths[layer]))
                self._report(layer, layer.size)
            self._report_ending()
            source = Source(str(name), f"sha256:{self.manifest.form.sha256}")
            return self.store.commit(name, files, source, pulled=self.manifest)

    @contextmanager
    def _workspaces(self) -> Iterator[tuple[Path, Mapping[Layer, Path]]]:
        """Opens the pull's workspace, and one for each large blob, which other pulls share."""
        workspace = functools.partial(self.store.workspace, resumable=True)
        large = (layer for layer in self._blobs if layer.size >= _SMALLEST_SHARED)
        absent = (layer for layer in large if not self.store.blob_paths(layer.sha256))
        with ExitStack() as stack:
            shared = {}
            # In one order everywhere, so that no two pulls wait for each other.
            for layer in sorted(absent, key=lambda layer: layer.sha256):
                watch = functools.partial(self._watch, layer)
                opened = workspace(f"blob {layer.digest}", self.on_progress, while_waiting=watch)
                shared[layer] = stack.enter_context(opened)
            key = f"manifest {self.manifest.form.sha256}"
            own = workspace(key, self.on_progress, while_waiting=self._still_starting)
            yield stack.enter_context(own), shared

    def _watch(self, layer: Layer, folder: Path) -> None:
        """Shows how far another pull has got with the blob."""
        self._report(layer, bytes_kept(folder / layer.sha256))

    def _still_starting(self, _: Path) -> None:
        self.on_progress(Progress("pulling manifest"))

    def _download(self, layer: Layer, path: Path) -> Staged:
        with self.repository.explained():
            try:
                download(
                    self.repository.address(f"blobs/{layer.digest}"),
                    path,
                    sha256=layer.sha256,
                    size=layer.size,
                    task=layer.digest,
                    on_progress=lambda progress: self._report(layer, progress.completed),
                    streams=self.settings.max_transfer_streams,
                    get=self.repository.request,
                )
            except ChecksumError as error:
                raise StokerError(
                    f"digest mismatch, file must be downloaded again: want {layer.digest}, got "
                    f"sha256:{error.found}"
                ) from error
        return Staged(layer, path)

    def _report(self, layer: Layer, done: int) -> None:
        self._shown[layer] = done = max(self._shown.get(layer, 0), done)
        self.on_progress(blob_progress("pulling", layer.digest, done, layer.size))

    def _report_ending(self) -> None:
        """Reports the steps that Ollama's clients expect. Blobs were hashed as they arrived."""
        self.on_progress(Progress("verifying sha256 digest"))
        self.on_progress(Progress("writing manifest"))


def _preview(repository: Repository, layers: Sequence[Layer], settings: Settings) -> Preview:
    def remote(layer: Layer) -> RemoteGguf:
        get = functools.partial(repository.request, repository.address(f"blobs/{layer.digest}"))
        return RemoteGguf(f"{repository.name}'s {layer.kind} file", layer.size, get)

    weights = [remote(layer) for layer in layers if layer.kind == WEIGHTS]
    projector = next((remote(layer) for layer in layers if layer.kind == PROJECTOR), None)
    size = sum(layer.size for layer in layers)
    with repository.explained():
        return preview_gguf(str(repository.name), size, weights, projector, settings)


def _manifest(repository: Repository) -> oci.RegistryManifest:
    name = repository.name

    def listed(digest: str) -> bytes:
        # Ollama keeps the manifests of a list as blobs.
        found = _document(repository, f"blobs/{digest}")
        if data := found or _document(repository, f"manifests/{digest}"):
            return data
        raise StokerError(f"its manifest list names {digest}, which the registry does not have")

    with repository.explained("pull model manifest: "):
        data = _document(repository, f"manifests/{name.tag}")
    if data is None:
        missing = NotFoundError("pull model manifest: file does not exist")
        missing.add_note(f"{repository.url} has no {name.repository}:{name.tag}. Check the name.")
        raise missing
    try:
        manifest = oci.parse_manifest(data, listed)
        if reason := oci.unusable(manifest.layers) or _excess(manifest.layers):
            raise StokerError(reason)
    except StokerError as error:
        raise StokerError(f"{name} cannot be pulled: {str(error).rstrip('.')}.") from error
    return manifest


def _document(repository: Repository, route: str) -> bytes | None:
    url = repository.address(route)

    def attempt() -> bytes | None:
        try:
            response = repository.request(url, {"Accept": ", ".join(_ACCEPTED)})
        except StatusError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise
        data = read_body(response, oci.MAX_MANIFEST_BYTES)
        algorithm, _, claimed = response.headers.get("Docker-Content-Digest", "").partition(":")
        if algorithm == "sha256" and claimed != hashlib.sha256(data).hexdigest():
            raise NetworkError(url, "its answer does not match its own digest")
        return data

    return with_retries(attempt)


def _excess(layers: Sequence[Layer]) -> str | None:
    if len(layers) > _MAX_LAYERS:
        return f"its manifest has over {_MAX_LAYERS:,} layers"
    if len({(layer.sha256, layer.size) for layer in layers}) > len({x.sha256 for x in layers}):
        return "its manifest is damaged (it gives one blob two sizes)"
    return excess_text(layers)
