"""Pulls a model from Hugging Face: lists the repository, then downloads or converts its files."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar
from urllib.parse import quote

import httpx2
import msgspec

from stoker.download.http import Response, StatusError, fetch_with_headers, request
from stoker.download.transfer import bytes_kept, download
from stoker.errors import InputError, NotFoundError, StokerError
from stoker.fetch.preflight import (
    ESTIMATED,
    SMALLEST_CHECKED,
    Preview,
    RemoteGguf,
    preview_gguf,
    require_known,
)
from stoker.fetch.staging import (
    Conversion,
    check_quantization,
    has_safetensors,
    stage_foreign,
    stage_own,
    with_kinds,
)
from stoker.files import require_space
from stoker.models.blobs import MismatchError, Staged, stage_layer
from stoker.models.hub_cache import Variant, choose_variant, find_variants
from stoker.models.in_place import check_model, identity_of
from stoker.models.manifests import Layer, Source
from stoker.models.model import Model
from stoker.models.names import HUB_HOST, Name
from stoker.models.store import Store
from stoker.notes import OnProgress, ignore_progress
from stoker.settings import Settings
from stoker.units import MIB, format_bytes

if TYPE_CHECKING:
    from stoker.launch.sketch import Sketch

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


@dataclass(frozen=True)
class Listing:
    commit: str
    files: Mapping[str, RemoteFile]
    parameters: int | None


class _Lfs(msgspec.Struct):
    sha256: str = ""


class _Sibling(msgspec.Struct, rename="camel"):
    rfilename: str
    size: int | None = None
    blob_id: str | None = None
    lfs: _Lfs | None = None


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
    """Lists and downloads a repository's files.

    It does not use `HfApi`, which sends the token to whichever host a mirror's next-page link
    names, and waits for a page without a timeout.
    """

    def __init__(self, hub_url: str, name: str, token: str | None, streams: int) -> None:
        self.name = name
        self._streams = streams
        self._hub_url = hub_url
        token = token or _saved_token()
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def listing(self, revision: str | None) -> Listing:
        at = f"/revision/{quote(revision, safe='')}" if revision else ""
        with self.explained(revision):
            info, _ = self._ask(f"{at}?blobs=true", _ModelInfo)
            siblings = info.siblings
            # Mirrors pass over `blobs`, and then only the tree gives sizes and checksums.
            if any(sibling.size is None for sibling in siblings):
                siblings = self._tree(info.sha)
        files = {s.rfilename: _remote_file(s) for s in siblings if _is_contained(s.rfilename)}
        return Listing(info.sha, files, info.safetensors.total if info.safetensors else None)

    def download(self, commit: str, file: RemoteFile, to: Path, on_progress: OnProgress) -> None:
        """Downloads by commit, so that a push during the pull cannot mix two revisions."""
        with self.explained(commit):
            download(
                self._url(commit, file),
                to,
                sha256=file.sha256,
                size=file.size,
                headers=self._headers,
                task=f"Downloading {file.path}",
                on_progress=on_progress,
                streams=self._streams,
            )

    def remote_gguf(self, commit: str, file: RemoteFile) -> RemoteGguf:
        def get(headers: Mapping[str, str]) -> Response:
            return request(self._url(commit, file), {**self._headers, **headers})

        return RemoteGguf(f"{HUB_HOST}/{self.name}/{file.path}", file.size or 0, get)

    def _url(self, commit: str, file: RemoteFile) -> str:
        return f"{self._hub_url}/{self.name}/resolve/{commit}/{quote(file.path)}"

    def _tree(self, commit: str) -> list[_Sibling]:
        entries, query = [], "recursive=true"
        for _ in range(_MAX_TREE_PAGES):
            page, headers = self._ask(f"/tree/{commit}?{query}", list[_TreeEntry])
            entries += [entry.as_sibling() for entry in page if entry.type == "file"]
            # Only the query is followed: a mirror's link may name the Hub that it copies.
            following = re.search(r'\?([^>]*)>; *rel="next"', headers.get("Link", ""))
            if following is None:
                return entries
            query = following[1]
        raise StokerError(f"{self.name} has too many files to list. Use `stoker import` instead.")

    def _ask(self, route: str, kind: type[Reply]) -> tuple[Reply, httpx2.Headers]:
        url = f"{self._hub_url}/api/models/{self.name}{route}"
        body, headers = fetch_with_headers(url, limit=_MAX_LISTING_BYTES, headers=self._headers)
        try:
            return msgspec.json.decode(body, type=kind), headers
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


@dataclass(frozen=True)
class HubPull:
    """Stores a repository's GGUF for the name's tag, or else converts its safetensors."""

    store: Store
    name: Name
    repository: HubRepository
    listing: Listing
    settings: Settings
    on_progress: OnProgress

    def run(self) -> Model:
        variant = self._variant()
        return self._pull_gguf(variant) if variant else self._pull_safetensors()

    def preview(self) -> Preview:
        """Describes what `run` would store, from the headers or the config alone."""
        variant = self._variant()
        return self._preview_gguf(variant) if variant else self._preview_safetensors()

    def _variant(self) -> Variant | None:
        """Returns the GGUF to pull, or None where there are safetensors to convert."""
        variants = find_variants(self.listing.files)
        if variant := choose_variant(variants, self.name.chosen_tag):
            if variant.missing:
                raise StokerError(
                    f"Missing shard: {self._location} does not have {variant.missing[0]}. Choose "
                    "another quantisation, or try again once its upload is complete."
                )
            return variant
        if variants:
            raise NotFoundError(
                f"{self._location} has no {self.name.tag}. Choose one of: "
                f"{', '.join(sorted(variant.tag for variant in variants))}."
            )
        if not has_safetensors(self.listing.files) or _CONFIG not in self.listing.files:
            raise NotFoundError(
                f"{self._location} has no GGUF model, and no safetensors with a {_CONFIG}. If "
                "llama.cpp has its architecture, look for a GGUF of it: "
                f"https://huggingface.co/models?library=gguf&search={self.name.model}"
            )
        return None

    @property
    def _location(self) -> str:
        return f"{HUB_HOST}/{self.repository.name}"

    def _preview_gguf(self, variant: Variant) -> Preview:
        commit, listed = self.listing.commit, self.listing.files
        paths = [path for _, path in with_kinds(variant.weights, variant.projector)]
        files = [self.repository.remote_gguf(commit, listed[path]) for path in paths]
        weights, projector = files[: len(variant.weights)], files[-1] if variant.projector else None
        size = sum(file.size for file in files)
        with self.repository.explained(commit):
            return preview_gguf(str(self.name), size, weights, projector, self.settings)

    def _pull_gguf(self, variant: Variant) -> Model:
        parts = [
            (kind, self.listing.files[path])
            for kind, path in with_kinds(variant.weights, variant.projector)
        ]
        with self._workspace([file for _, file in parts]) as (workspace, folder):
            stored = [self._reuse(workspace, kind, file) for kind, file in parts]
            absent = [file for (_, file), found in zip(parts, stored, strict=True) if not found]
            self._require_space(folder, absent)
            if _size(absent) >= SMALLEST_CHECKED:
                self._preview_gguf(variant)
            files = [
                found or self._stage(folder, kind, file)
                for (kind, file), found in zip(parts, stored, strict=True)
            ]
            paths = list(map(self.store.blobs.location, files))
            check_model(paths[: len(variant.weights)], paths[-1] if variant.projector else None)
            return self.store.commit(self.name, files, Source(self._location, self.listing.commit))

    def _reuse(self, workspace: Path, kind: str, file: RemoteFile) -> Staged | None:
        """Stages the store's blob, or a copy of Ollama's or the cache's, unless it is damaged."""
        cached = self._cached(file)
        if file.sha256 is None or file.size is None:
            if cached is None:
                return None
            return stage_foreign(self.store, workspace, kind, cached, self.on_progress)
        layer = Layer(kind, file.sha256, file.size)
        staged = self.store.reuse(workspace, layer, self.on_progress)
        if cached and not staged:
            with suppress(MismatchError):
                return stage_layer(workspace, layer, cached, self.on_progress)
        return staged

    def _stage(self, folder: Path, kind: str, file: RemoteFile) -> Staged:
        path = self._download(folder, file)
        if file.sha256 is None:
            return stage_own(kind, path, self.on_progress)
        return Staged(Layer(kind, file.sha256, path.stat().st_size), path)

    def _pull_safetensors(self) -> Model:
        from stoker.convert.conversion import inspect_config, inspect_small_files, wanted_files
        from stoker.fetch.checkpoint import is_built_in, read_config

        quantization = check_quantization(self.name.chosen_tag, self._location)
        files = [self.listing.files[path] for path in wanted_files(list(self.listing.files))]
        commit = self.listing.commit
        conversion = Conversion(
            self.store, self.name, self._location, commit, self._fingerprint(files), quantization
        )
        with self._workspace(files) as (workspace, folder):
            if model := conversion.reuse(workspace):
                return model
            config = read_config(self._fetch(folder, self.listing.files[_CONFIG]))
            is_own = is_built_in(inspect_config, config)
            absent = [file for file in files if not self._cached(file)]
            # llama.cpp's converter writes the model in 16 bits before it is quantised.
            result = self._sketch(config, files).size + (0 if is_own else _size(files))
            self._require_space(folder, absent, result)
            weights = [file for file in files if file.path.endswith(".safetensors")]
            for file in files:
                if file.path != _CONFIG and file not in weights:
                    self._fetch(folder, file)
            if not (is_own and is_built_in(inspect_small_files, folder)):
                self._check_with_llama_cpp(folder)
            for file in weights:
                self._fetch(folder, file)
            return conversion.run(folder, workspace, self.on_progress)

    def _check_with_llama_cpp(self, folder: Path) -> None:
        from stoker.convert.llama_cpp import TOKENIZER_FILES, convert_metadata

        for file in filter(None, map(self.listing.files.get, TOKENIZER_FILES)):
            self._fetch(folder, file)
        if metadata := convert_metadata(folder, self.settings.paths, self.on_progress):
            require_known(str(self.name), [metadata], self.settings)

    def _preview_safetensors(self) -> Preview:
        from stoker.convert import wanted_files
        from stoker.fetch.checkpoint import notes_on, read_config

        files = [self.listing.files[path] for path in wanted_files(self.listing.files)]
        with tempfile.TemporaryDirectory(prefix="stoker-") as folder:
            config = read_config(self._fetch(Path(folder), self.listing.files[_CONFIG]))
        notes = (ESTIMATED, *notes_on(config))
        facts = self._sketch(config, files).facts()
        if not facts.hparams.keys() >= {"block_count", "embedding_length"}:
            raise StokerError(
                f"{self.name} is a download of {format_bytes(_size(files))}. Its {_CONFIG} does "
                "not give the layers of a language model, so it cannot be planned before a pull."
            )
        return Preview(str(self.name), _size(files), facts, notes=notes)

    def _sketch(self, config: Mapping[str, Any], files: Sequence[RemoteFile]) -> "Sketch":
        from stoker.convert.behaviour import MODULES
        from stoker.fetch.checkpoint import sketch_checkpoint

        quantization = check_quantization(self.name.chosen_tag, self._location)
        parameters = self.listing.parameters or _size(files) // 2
        has_pooling = MODULES in self.listing.files
        return sketch_checkpoint(config, parameters, quantization, has_pooling=has_pooling)

    def _fingerprint(self, files: Sequence[RemoteFile]) -> str:
        """Hashes the files' identities, which a commit to other files does not change."""
        return identity_of(f"{file.path} {file.blob or self.listing.commit}" for file in files)

    @contextmanager
    def _workspace(self, files: Sequence[RemoteFile]) -> Iterator[tuple[Path, Path]]:
        """Opens the workspace, and yields it with its folder that mirrors the repository."""
        key = f"pull {self._fingerprint(files)}"
        with self.store.workspace(key, self.on_progress, resumable=True) as workspace:
            folder = workspace / "source" / self.name.model.lower()
            try:
                yield workspace, folder
            except InputError as error:
                # The repository's files are at fault, so keeping them for a retry is of no use.
                shutil.rmtree(workspace, ignore_errors=True)
                raise StokerError(str(error).replace(str(folder), self._location)) from error

    def _cached(self, file: RemoteFile) -> Path | None:
        return self.store.hub_cache.file(
            self.repository.name, self.listing.commit, file.path, file.blob, file.size
        )

    def _require_space(self, folder: Path, absent: Sequence[RemoteFile], extra: int = 0) -> None:
        to_come = sum(max((f.size or 0) - bytes_kept(folder / f.path), 0) for f in absent)
        require_space(self.store.root, to_come + extra, f"Pulling {self.name}")

    def _fetch(self, folder: Path, file: RemoteFile) -> Path:
        """Puts the file in `folder`: a link to the cache's copy, else a download."""
        path = folder / file.path
        path.parent.mkdir(parents=True, exist_ok=True)
        if cached := self._cached(file):
            path.unlink(missing_ok=True)
            for link in (path.symlink_to, path.hardlink_to):
                with suppress(OSError):
                    link(cached.resolve())
                    return path
        return self._download(folder, file)

    def _download(self, folder: Path, file: RemoteFile) -> Path:
        path = folder / file.path
        path.parent.mkdir(parents=True, exist_ok=True)
        is_small = file.size is not None and file.size < _SMALLEST_WITH_PROGRESS
        is_shown = not is_small or file.path.lower().endswith(".gguf")
        on_progress = self.on_progress if is_shown else ignore_progress
        self.repository.download(self.listing.commit, file, path, on_progress)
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


def _remote_file(sibling: _Sibling) -> RemoteFile:
    # A gated repository shows asterisks in place of its hashes until access is granted.
    blob = sibling.lfs.sha256 if sibling.lfs else sibling.blob_id or ""
    blob = blob if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", blob) else ""
    return RemoteFile(sibling.rfilename, sibling.size, blob if sibling.lfs and blob else None, blob)


def _size(files: Sequence[RemoteFile]) -> int:
    return sum(file.size or 0 for file in files)
