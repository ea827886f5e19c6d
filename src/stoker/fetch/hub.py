"""Pulls a model from Hugging Face: lists the repository, then downloads or converts its files."""

import functools
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

import msgspec

from stoker.download.http import NO_HEADERS, Response, StatusError, request, with_retries
from stoker.download.transfer import bytes_kept, download
from stoker.errors import InputError, NotFoundError, StokerError
from stoker.fetch import preflight
from stoker.fetch.importing import Conversion, check_quantization
from stoker.fetch.preflight import Preview
from stoker.files import identity_of, require_space
from stoker.launch.sketch import Sketch
from stoker.models.in_place import (
    Variant,
    check_model,
    choose_variant,
    find_variants,
    has_safetensors,
)
from stoker.models.layers import link
from stoker.models.manifests import Layer, Provenance, with_kinds
from stoker.models.model import Model
from stoker.models.names import HUB_HOST, Name
from stoker.models.staging import Staged, Workspace, weights_of
from stoker.models.store import Store
from stoker.notes import OnProgress, Progress, ignore_progress
from stoker.settings import Settings
from stoker.units import MIB

Reply = TypeVar("Reply")

_MAX_LISTING_BYTES = 64 * MIB
_MAX_TREE_PAGES = 100
_LOG_IN = "set HF_TOKEN or run `hf auth login`"
_CONFIG = "config.json"
_SMALLEST_WITH_PROGRESS = MIB


@dataclass(frozen=True)
class RemoteFile:
    path: str
    size: int | None
    sha256: str | None
    """Known for large files only."""
    blob: str
    """Its name in Hugging Face's cache: the SHA-256, else Git's hash; empty if neither is known."""


class _Lfs(msgspec.Struct):
    sha256: str = ""


class _Sibling(msgspec.Struct, rename="camel"):
    """A file as the model's info lists it."""

    rfilename: str
    size: int | None = None
    blob_id: str | None = None
    lfs: _Lfs | None = None

    def file(self) -> RemoteFile:
        blob = self.lfs.sha256 if self.lfs else self.blob_id or ""
        # A gated repository shows asterisks in place of its hashes until access is granted.
        blob = blob if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", blob) else ""
        return RemoteFile(self.rfilename, self.size, blob if self.lfs and blob else None, blob)


class _TreeLfs(msgspec.Struct):
    oid: str


class _TreeEntry(msgspec.Struct):
    type: str
    path: str
    size: int | None = None
    oid: str | None = None
    lfs: _TreeLfs | None = None

    def as_sibling(self) -> _Sibling:
        return _Sibling(self.path, self.size, self.oid, _Lfs(self.lfs.oid) if self.lfs else None)


class _Safetensors(msgspec.Struct):
    total: int | None = None


class _ModelInfo(msgspec.Struct):
    sha: Annotated[str, msgspec.Meta(pattern=r"\A\w+\Z")]
    siblings: list[_Sibling]
    safetensors: _Safetensors | None = None


class HubRepository:
    """Lists a repository at one commit, so that a push during the pull cannot mix two revisions.

    It does not use `HfApi`, which sends the token to whichever host a next-page link names, and has
    no timeout. Only a hook that is global to the process changes that.
    """

    def __init__(self, hub_url: str, name: str, token: str | None, revision: str | None) -> None:
        self.name = name
        self._hub_url = hub_url
        token = token or _saved_token()
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        at = f"/revision/{quote(revision, safe='')}" if revision else ""
        with self.explained(revision):
            info, _ = self._ask(f"{at}?blobs=true", _ModelInfo)
            # Mirrors pass over `blobs`, and then only the tree gives sizes and checksums.
            is_mirror = any(entry.size is None for entry in info.siblings)
            entries = self._tree(info.sha) if is_mirror else info.siblings
        self.commit = info.sha
        self.files = {f.path: f for f in map(_Sibling.file, entries) if _is_contained(f.path)}
        self.parameters = info.safetensors.total if info.safetensors else None

    def address(self, file: RemoteFile) -> str:
        return f"{self._hub_url}/{self.name}/resolve/{self.commit}/{quote(file.path)}"

    def request(self, url: str, headers: Mapping[str, str] = NO_HEADERS) -> Response:
        return request(url, {**self._headers, **headers})

    def _tree(self, commit: str) -> list[_Sibling]:
        entries, query = [], "recursive=true"
        for _ in range(_MAX_TREE_PAGES):
            page, links = self._ask(f"/tree/{commit}?{query}", list[_TreeEntry])
            entries += [entry.as_sibling() for entry in page if entry.type == "file"]
            # Only the query is followed: a mirror's link may name the Hub that it copies.
            following = re.search(r'\?([^>]*)>; *rel="next"', links)
            if following is None:
                return entries
            query = following[1]
        raise StokerError(f"{self.name} has too many files to list. Use `stoker import` instead.")

    def _ask(self, route: str, kind: type[Reply]) -> tuple[Reply, str]:
        """Returns the API's reply, and its Link header."""

        def attempt() -> tuple[bytes, str]:
            response = self.request(f"{self._hub_url}/api/models/{self.name}{route}")
            return response.read(_MAX_LISTING_BYTES), response.headers.get("Link", "")

        body, links = with_retries(attempt)
        try:
            return msgspec.json.decode(body, type=kind), links
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise StokerError(
                f"{self._hub_url} did not answer as Hugging Face does ({error}). Check "
                "HF_ENDPOINT, and whether the network needs you to sign in."
            ) from error

    @contextmanager
    def explained(self, revision: str | None) -> Iterator[None]:
        try:
            yield
        except StatusError as error:
            raise self._explain(error, revision) or error from None

    def _explain(self, error: StatusError, revision: str | None) -> StokerError | None:
        code, reason = error.headers.get("X-Error-Code"), error.headers.get("X-Error-Message", "")
        page = f"{self._hub_url}/{self.name}"
        if code == "GatedRepo":
            then = "and check that your token may read it" if self._headers else f"then {_LOG_IN}"
            return StokerError(f"{self.name} is gated. Ask for access at {page}, {then}.")
        if code == "RevisionNotFound":
            return NotFoundError(f"{self.name} has no revision {revision}. See {page} for them.")
        if reason.startswith("Invalid credentials"):
            return StokerError(f"Hugging Face does not accept your token. Renew it: {_LOG_IN}.")
        # Without a token, a missing repository and a private one both answer 401.
        if code == "RepoNotFound" or error.status == HTTPStatus.UNAUTHORIZED:
            step = "check that your token may read it" if self._headers else _LOG_IN
            return NotFoundError(
                f"Hugging Face has no repository {self.name} that you can see. Check the "
                f"spelling; if it is private, {step}."
            )
        if error.status == HTTPStatus.TOO_MANY_REQUESTS:
            step = "" if self._headers else f", or {_LOG_IN} for a higher limit"
            return StokerError(f"Hugging Face is limiting your requests. Try again later{step}.")
        if error.status == HTTPStatus.FORBIDDEN:
            return StokerError(
                f"Access to {self.name} was refused ({reason or 'status 403'}). Check {page}, and "
                "what your token and any proxy allow."
            )
        return None


class HubPull:
    """Stores a repository's GGUF for the name's tag, or else converts its safetensors."""

    def __init__(
        self,
        name: Name,
        settings: Settings,
        on_progress: OnProgress,
        token: str | None,
        revision: str | None = None,
    ) -> None:
        if settings.hub_offline:
            raise StokerError(
                f"HF_HUB_OFFLINE is set, so {name} cannot be pulled. Unset it to pull."
            )
        on_progress(Progress(f"Looking up {name}"))
        self._name, self._settings, self._on_progress = name, settings, on_progress
        self._repository = HubRepository(settings.hub_url, name.repository, token, revision)
        self._files, self._commit = self._repository.files, self._repository.commit
        self._location = f"{HUB_HOST}/{name.repository}"
        self._source = Provenance(self._location, self._commit)
        self._store = Store(settings.paths)

    def run(self) -> Model:
        variant = self._variant()
        return self._pull_gguf(variant) if variant else self._pull_safetensors()

    def preview(self) -> Preview:
        """Describes what `run` would store, from the headers or the config alone."""
        variant = self._variant()
        return self._preview_gguf(variant) if variant else self._preview_safetensors()

    def _variant(self) -> Variant | None:
        """Returns the GGUF to pull, or None where there are safetensors to convert."""
        variants = find_variants(self._files)
        if variant := choose_variant(variants, self._name.chosen_tag):
            if variant.missing:
                raise StokerError(
                    f"Missing shard: {self._location} does not have {variant.missing[0]}. Choose "
                    "another quantisation, or try again once its upload is complete."
                )
            return variant
        if variants:
            raise NotFoundError(
                f"{self._location} has no {self._name.tag}. Choose one of: "
                f"{', '.join(sorted(variant.tag for variant in variants))}."
            )
        if not has_safetensors(self._files) or _CONFIG not in self._files:
            raise NotFoundError(
                f"{self._location} has no GGUF model, and no safetensors with a {_CONFIG}. If "
                "llama.cpp has its architecture, look for a GGUF of it: "
                f"https://huggingface.co/models?library=gguf&search={self._name.model}"
            )
        return None

    def _preview_gguf(self, variant: Variant) -> Preview:
        def remote(path: str) -> preflight.RemoteGguf:
            file = self._files[path]
            get = functools.partial(self._repository.request, self._repository.address(file))
            return preflight.RemoteGguf(f"{self._location}/{path}", file.size or 0, get)

        size = _size(self._files[path] for path in (*variant.weights, variant.projector) if path)
        weights = list(map(remote, variant.weights))
        projector = remote(variant.projector) if variant.projector else None
        with self._repository.explained(self._commit):
            return preflight.preview_gguf(str(self._name), size, weights, projector, self._settings)

    def _pull_gguf(self, variant: Variant) -> Model:
        parts = with_kinds(variant.weights, variant.projector)
        kinds = {self._files[path]: kind for kind, path in parts}
        with self._workspace(kinds) as (workspace, folder):
            held = {file: self._reuse(workspace, kind, file) for file, kind in kinds.items()}
            absent = [file for file in kinds if not held[file]]
            self._require_space(folder, absent)
            if _size(absent) >= preflight.SMALLEST_CHECKED:
                self._preview_gguf(variant)
            files = [held[x] or self._stage(workspace, folder, kinds[x], x) for x in kinds]
            check_model(weights_of(files), files[-1].file if variant.projector else None)
            return self._store.commit(workspace, self._name, files, self._source)

    def _reuse(self, workspace: Workspace, kind: str, file: RemoteFile) -> Staged | None:
        """Stages the store's blob, or a copy of Ollama's or the cache's, unless it is damaged."""
        cached = self._cached(file)
        if file.sha256 is None or file.size is None:
            return workspace.stage_foreign(kind, cached) if cached else None
        return workspace.reuse(Layer(kind, file.sha256, file.size), cached)

    def _stage(self, workspace: Workspace, folder: Path, kind: str, file: RemoteFile) -> Staged:
        path = self._download(folder, file)
        if file.sha256 is None:
            return workspace.stage_own(kind, path)
        return Staged(Layer(kind, file.sha256, path.stat().st_size), path)

    def _pull_safetensors(self) -> Model:
        """Fetches the config, then the small files, then the weights, and checks after each."""
        from stoker.convert.conversion import inspect_config, inspect_small_files, wanted_files

        quantization = check_quantization(self._name.chosen_tag, self._location)
        files = [self._files[path] for path in wanted_files(self._files)]
        inputs = self._fingerprint(files)
        conversion = Conversion(self._store, self._name, self._source, inputs, quantization)
        with self._workspace(files) as (workspace, folder):
            if model := conversion.reuse(workspace):
                return model
            config = preflight.read_config(self._fetch(folder, self._files[_CONFIG]))
            is_own = preflight.is_built_in(inspect_config, config)
            absent = [file for file in files if not self._cached(file)]
            # llama.cpp's converter writes the model in 16 bits before it is quantised.
            result = self._sketch(config, files).size + (0 if is_own else _size(files))
            self._require_space(folder, absent, result)
            weights = [file for file in files if file.path.endswith(".safetensors")]
            for file in files:
                if file.path != _CONFIG and file not in weights:
                    self._fetch(folder, file)
            if not (is_own and preflight.is_built_in(inspect_small_files, folder)):
                self._check_with_llama_cpp(folder)
            for file in weights:
                self._fetch(folder, file)
            return conversion.run(workspace, folder)

    def _check_with_llama_cpp(self, folder: Path) -> None:
        from stoker.convert.llama_cpp import TOKENIZER_FILES, convert_metadata

        for file in filter(None, map(self._files.get, TOKENIZER_FILES)):
            self._fetch(folder, file)
        if metadata := convert_metadata(folder, self._settings.paths, self._on_progress):
            preflight.require_known(str(self._name), [metadata], self._settings)

    def _preview_safetensors(self) -> Preview:
        from stoker.convert import wanted_files

        files = [self._files[path] for path in wanted_files(self._files)]
        with tempfile.TemporaryDirectory(prefix="stoker-") as folder:
            config = preflight.read_config(self._fetch(Path(folder), self._files[_CONFIG]))
        sketch = self._sketch(config, files)
        return preflight.preview_checkpoint(str(self._name), _size(files), config, sketch)

    def _sketch(self, config: Mapping[str, Any], files: Sequence[RemoteFile]) -> Sketch:
        from stoker.convert.behaviour import MODULES

        quantization = check_quantization(self._name.chosen_tag, self._location)
        parameters = self._repository.parameters or _size(files) // 2
        has_pooling = MODULES in self._files
        return preflight.sketch_checkpoint(config, parameters, quantization, has_pooling)

    def _fingerprint(self, files: Iterable[RemoteFile]) -> str:
        """Hashes the files' identities, which a commit to other files does not change."""
        return identity_of(f"{file.path} {file.blob or self._commit}" for file in files)

    @contextmanager
    def _workspace(self, files: Iterable[RemoteFile]) -> Iterator[tuple[Workspace, Path]]:
        """Opens the workspace, and yields it with its folder that mirrors the repository."""
        key = f"pull {self._fingerprint(files)}"
        with self._store.workspace(key, self._on_progress, resumable=True) as workspace:
            folder = workspace.folder / "source" / self._name.model.lower()
            try:
                yield workspace, folder
            except InputError as error:
                # The repository's files are at fault, so keeping them for a retry is of no use.
                shutil.rmtree(workspace.folder, ignore_errors=True)
                raise StokerError(str(error).replace(str(folder), self._location)) from error

    def _cached(self, file: RemoteFile) -> Path | None:
        repository = self._name.repository
        return self._store.hub_cache.file(repository, self._commit, file.path, file.blob, file.size)

    def _require_space(self, folder: Path, absent: Sequence[RemoteFile], extra: int = 0) -> None:
        to_come = sum(max((f.size or 0) - bytes_kept(folder / f.path), 0) for f in absent)
        require_space(self._store.root, to_come + extra, f"Pulling {self._name}")

    def _fetch(self, folder: Path, file: RemoteFile) -> Path:
        """Puts the file in `folder`: a link to the cache's copy, else a download."""
        if cached := self._cached(file):
            with suppress(OSError):
                link(folder / file.path, cached.resolve())
                return folder / file.path
        return self._download(folder, file)

    def _download(self, folder: Path, file: RemoteFile) -> Path:
        path = folder / file.path
        path.parent.mkdir(parents=True, exist_ok=True)
        is_small = file.size is not None and file.size < _SMALLEST_WITH_PROGRESS
        is_shown = not is_small or file.path.lower().endswith(".gguf")
        with self._repository.explained(self._commit):
            download(
                self._repository.address(file),
                path,
                sha256=file.sha256,
                size=file.size,
                task=f"Downloading {file.path}",
                on_progress=self._on_progress if is_shown else ignore_progress,
                streams=self._settings.max_transfer_streams,
                get=self._repository.request,
            )
        return path


def _saved_token() -> str | None:
    """Returns HF_TOKEN, or else the token that `hf auth login` saved."""
    from huggingface_hub import constants, get_token

    try:
        return get_token()
    except UnicodeDecodeError:
        path = constants.HF_TOKEN_PATH
        raise InputError(f"{path} is not UTF-8 text. Delete it, then {_LOG_IN}.") from None


def _is_contained(path: str) -> bool:
    """A listed name becomes a path on disk, so it must not lead out of its folder."""
    return not re.search(r"[\\:\0]", path) and {"", ".", ".."}.isdisjoint(path.split("/"))


def _size(files: Iterable[RemoteFile]) -> int:
    return sum(file.size or 0 for file in files)
