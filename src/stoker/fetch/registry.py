"""Speaks the registry protocol, as Ollama does and as plain OCI registries do.

`RegistryPull` gets a manifest, then the blobs that are not on disk. It sends its requests through a
`Repository`, whose `login.Authenticator` answers a 401.
"""

import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from pathlib import Path

import msgspec

from stoker.download.http import (
    NO_HEADERS,
    NetworkError,
    Response,
    StatusError,
    TlsError,
    origin,
    request,
    with_retries,
)
from stoker.download.transfer import ChecksumError, bytes_kept, download
from stoker.errors import InputError, NotFoundError, StokerError
from stoker.fetch.login import Authenticator
from stoker.fetch.preflight import SMALLEST_CHECKED, Preview, RemoteGguf, preview_gguf
from stoker.files import require_space
from stoker.models import manifests
from stoker.models.layers import excess_text
from stoker.models.manifests import PROJECTOR, WEIGHTS, Layer, Manifest, Provenance
from stoker.models.model import Model
from stoker.models.names import DEFAULT_HOST, Name
from stoker.models.staging import Staged, Workspace
from stoker.models.store import Store
from stoker.notes import OnProgress, Progress
from stoker.settings import Settings
from stoker.units import MIB

OCI_MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
_ACCEPTED = (
    manifests.MANIFEST_TYPE,
    "application/vnd.ollama.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    OCI_MANIFEST_TYPE,
    "application/vnd.oci.image.index.v1+json",
)
_MAX_LAYERS = 1000
_SMALLEST_SHARED = MIB
"""Two pulls would rather each fetch a smaller blob, such as a licence, than wait for the other."""
# One token may have expired, and the next lack the scope.
_MAX_RENEWALS = 2
_MAX_QUOTED = 300
_DENIED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


class RegistryPull:
    def __init__(
        self, name: Name, settings: Settings, on_progress: OnProgress, *, insecure: bool
    ) -> None:
        self._name, self._settings, self._on_progress = name, settings, on_progress
        self._repository = Repository(name, settings, insecure=insecure)
        self._store = Store(settings.paths)
        on_progress(Progress("pulling manifest"))
        self._manifest = self._repository.manifest()
        self._shown = dict.fromkeys(self._manifest.layers, 0)
        """How much of each blob was reported, so that no report goes backwards."""

    def run(self) -> Model:
        """Reports the statuses that Ollama's clients expect. Blobs are hashed as they arrive."""
        blobs = list({layer.sha256: layer for layer in self._manifest.layers}.values())
        unused = self._stored_blobs() - {layer.sha256 for layer in blobs}
        with self._workspaces(blobs) as (workspace, shared):
            held = {layer: workspace.reuse(layer) for layer in blobs}
            paths = {x: shared.get(x, workspace).folder / x.sha256 for x in blobs if not held[x]}
            to_come = sum(max(layer.size - bytes_kept(path), 0) for layer, path in paths.items())
            require_space(self._store.root, to_come, f"Pulling {self._name}")
            if sum(layer.size for layer in paths if layer.kind == WEIGHTS) >= SMALLEST_CHECKED:
                self.preview()
            files = []
            for layer in blobs:
                files.append(held[layer] or self._download(layer, paths[layer]))
                self._report(layer, layer.size)
            self._on_progress(Progress("verifying sha256 digest"))
            self._on_progress(Progress("writing manifest"))
            source = Provenance(str(self._name), f"sha256:{self._manifest.sha256}")
            model = self._store.commit(workspace, self._name, files, source, pulled=self._manifest)
        if unused:
            self._on_progress(Progress("removing unused layers"))
        return model

    def preview(self) -> Preview:
        """Describes what `run` would store, from the manifest and the headers alone."""

        def remote(layer: Layer) -> RemoteGguf:
            get = functools.partial(self._repository.request, self._repository.blob(layer.digest))
            return RemoteGguf(f"{self._name}'s {layer.kind} file", layer.size, get)

        weights = list(map(remote, self._manifest.of_kind(WEIGHTS)))
        projector = next(map(remote, self._manifest.of_kind(PROJECTOR)), None)
        size = sum(layer.size for layer in self._manifest.layers)
        with self._repository.explained():
            return preview_gguf(str(self._name), size, weights, projector, self._settings)

    def _stored_blobs(self) -> set[str]:
        """Returns the digests of the model that the name has now, if that is stoker's and whole."""
        with suppress(StokerError):
            if stored := self._store.own.open(self._name):
                return {layer.sha256 for layer in stored.manifest.layers}
        return set()

    @contextmanager
    def _workspaces(
        self, blobs: Sequence[Layer]
    ) -> Iterator[tuple[Workspace, Mapping[Layer, Workspace]]]:
        """Opens the pull's workspace, and one for each large blob, which other pulls share."""

        def enter(key: str, while_waiting: Callable[[Path], None]) -> Workspace:
            opened = self._store.workspace(
                key, self._on_progress, resumable=True, while_waiting=while_waiting
            )
            return stack.enter_context(opened)

        large = (layer for layer in blobs if layer.size >= _SMALLEST_SHARED)
        absent = (layer for layer in large if not self._store.blob_paths(layer.sha256))
        with ExitStack() as stack:
            # In one order everywhere, so that no two pulls wait for each other.
            shared = {
                layer: enter(f"blob {layer.digest}", functools.partial(self._watch, layer))
                for layer in sorted(absent, key=lambda layer: layer.sha256)
            }
            key = f"manifest {self._manifest.sha256}"
            yield enter(key, lambda _: self._on_progress(Progress("pulling manifest"))), shared

    def _watch(self, layer: Layer, folder: Path) -> None:
        """Shows how far another pull has got with the blob."""
        self._report(layer, bytes_kept(folder / layer.sha256))

    def _download(self, layer: Layer, path: Path) -> Staged:
        with self._repository.explained():
            try:
                download(
                    self._repository.blob(layer.digest),
                    path,
                    sha256=layer.sha256,
                    size=layer.size,
                    task=layer.digest,
                    on_progress=lambda progress: self._report(layer, progress.completed),
                    streams=self._settings.max_transfer_streams,
                    get=self._repository.request,
                )
            except ChecksumError as error:
                raise StokerError(
                    f"digest mismatch, file must be downloaded again: want {layer.digest}, got "
                    f"sha256:{error.found}"
                ) from error
        return Staged(layer, path)

    def _report(self, layer: Layer, done: int) -> None:
        self._shown[layer] = done = max(self._shown[layer], done)
        self._on_progress(blob_progress("pulling", layer, done))


class Repository:
    """Sends requests to one repository of a registry."""

    def __init__(self, name: Name, settings: Settings, *, insecure: bool) -> None:
        self.name = name
        self.url = _registry_url(name, settings, insecure)
        self._authenticator = Authenticator(self.url, settings)

    def address(self, route: str) -> str:
        return f"{self.url}/v2/{self.name.repository}/{route}"

    def blob(self, digest: str) -> str:
        return self.address(f"blobs/{digest}")

    def manifest(self) -> Manifest:
        """Fetches the tag's manifest, and refuses one that stoker could not use."""
        name = self.name

        def listed(digest: str) -> bytes:
            # Ollama keeps the manifests of a list as blobs.
            found = self._document(f"blobs/{digest}")
            if data := found or self._document(f"manifests/{digest}"):
                return data
            raise StokerError(f"its manifest list names {digest}, which the registry does not have")

        with self.explained("pull model manifest: "):
            data = self._document(f"manifests/{name.tag}")
        if data is None:
            missing = NotFoundError("pull model manifest: file does not exist")
            missing.add_note(f"{self.url} has no {name.repository}:{name.tag}. Check the name.")
            raise missing
        try:
            manifest = manifests.parse_manifest(data, listed)
            if reason := manifests.unusable(manifest.layers) or _excess(manifest.layers):
                raise StokerError(reason)
        except StokerError as error:
            raise StokerError(f"{name} cannot be pulled: {str(error).rstrip('.')}.") from error
        return manifest

    def request(
        self,
        url: str,
        headers: Mapping[str, str] = NO_HEADERS,
        *,
        method: str = "GET",
        body: Callable[[], Iterable[bytes]] | None = None,
        timeout: float | None = None,
    ) -> Response:
        """Sends a request without retries. `body` is called again to repeat it with a token."""
        send = functools.partial(request, url, method=method, timeout=timeout, proxy_loopback=False)
        is_own = origin(url) == origin(self.url)
        renewals = _MAX_RENEWALS if is_own else 0
        while True:
            proof = self._authenticator.header if is_own else None
            signed = {**headers, "Authorization": proof} if proof else headers
            try:
                return send(signed, body=body() if body else None)
            except StatusError as error:
                is_challenge = error.status == HTTPStatus.UNAUTHORIZED and not error.is_relayed
                challenges = error.headers.get_list("WWW-Authenticate")
                if not (is_challenge and renewals and self._authenticator.renew(challenges, proof)):
                    raise
            renewals -= 1

    @contextmanager
    def explained(self, prefix: str = "") -> Iterator[None]:
        """Gives a failure Ollama's words, which scripts and its command look for."""
        try:
            yield
        except TlsError as error:
            step = "For a registry without TLS, add --insecure; else check its certificate."
            raise StokerError(f"{prefix}{error.fault}. {step}") from error
        except StatusError as error:
            reason = _quote_reason(error.body)
            if error.status in _DENIED and not error.is_relayed:
                raise self._denied(prefix, reason) from error
            raise StokerError(f"{prefix}{error.status}: {reason}{error}") from error
        except NetworkError as error:
            raise StokerError(f"{prefix}{error}") from error

    def _document(self, route: str) -> bytes | None:
        url = self.address(route)

        def attempt() -> bytes | None:
            try:
                response = self.request(url, {"Accept": ", ".join(_ACCEPTED)})
            except StatusError as error:
                if error.status == HTTPStatus.NOT_FOUND:
                    return None
                raise
            data = response.read(manifests.MAX_MANIFEST_BYTES)
            algorithm, _, claimed = response.headers.get("Docker-Content-Digest", "").partition(":")
            if algorithm == "sha256" and claimed != hashlib.sha256(data).hexdigest():
                raise NetworkError(url, "its answer does not match its own digest")
            return data

        return with_retries(attempt)

    def _denied(self, prefix: str, reason: str) -> StokerError:
        host = self.url.partition("://")[2]
        step = f"Check the name, and your login: STOKER_REGISTRY_AUTH=USER:PASSWORD@{host}."
        if host == DEFAULT_HOST:
            step = (
                "Use a name in your own namespace, and add this key at "
                f"https://ollama.com/settings/keys: {self._authenticator.key.public}"
            )
        return StokerError(f"{prefix}unauthorized: access denied. {reason}{step}")


def blob_progress(verb: str, layer: Layer, done: int) -> Progress:
    return Progress(f"{verb} {layer.sha256[:12]}", done, layer.size, digest=layer.digest)


def _excess(layers: Sequence[Layer]) -> str | None:
    if len(layers) > _MAX_LAYERS:
        return f"its manifest has over {_MAX_LAYERS:,} layers"
    if len({(layer.sha256, layer.size) for layer in layers}) > len({x.sha256 for x in layers}):
        return "its manifest is damaged (it gives one blob two sizes)"
    return excess_text(layers)


class _RegistryError(msgspec.Struct):
    code: str = ""
    message: str = ""


class _RegistryErrors(msgspec.Struct):
    errors: list[_RegistryError]


def _registry_url(name: Name, settings: Settings, insecure: bool) -> str:
    is_default = name.host.lower() == DEFAULT_HOST
    scheme, _, rest = (settings.registry_url if is_default else name.host).rpartition("://")
    url = f"{'http' if insecure else scheme.lower() or 'https'}://{rest}"
    with suppress(ValueError):
        if origin(url)[0] in ("http", "https") and origin(url)[1] and "@" not in rest:
            return url
    if is_default:
        raise InputError("STOKER_REGISTRY is not a registry's URL. Set it to https://HOST[:PORT].")
    raise InputError(f"{name.host} is not a host's name. Use HOST[:PORT]/NAMESPACE/MODEL.")


def _quote_reason(body: bytes) -> str:
    """Returns the registry's own reason as a sentence that is safe to print, if it gave one."""
    text = body.decode(errors="replace")
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        errors = msgspec.json.decode(text, type=_RegistryErrors).errors
        text = "; ".join(error.message or error.code for error in errors)
    text = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip(" .")[:_MAX_QUOTED]
    return f"The registry says: {text}. " if text and not text.startswith("<") else ""
