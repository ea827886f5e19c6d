"""The two things that stoker asks of Hugging Face: a repository's listing, and its files."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from email.message import Message
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, TypeVar
from urllib.parse import quote

import msgspec

from stoker.download import StatusError, download, fetch_with_headers
from stoker.errors import NotFoundError, StokerError
from stoker.facts.reports import OnProgress
from stoker.facts.units import MIB
from stoker.files import read_text

Reply = TypeVar("Reply")

_MAX_LISTING_BYTES = 64 * MIB
_MAX_TREE_PAGES = 100
_LOG_IN = "set HF_TOKEN or run `hf auth login`"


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


class Repository:
    def __init__(self, hub_url: str, name: str, token: str | None, streams: int) -> None:
        self.name = name
        self._streams = streams
        self._hub_url = hub_url
        token = token or _saved_token()
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def listing(self, revision: str | None) -> Listing:
        at = f"/revision/{quote(revision, safe='')}" if revision else ""
        with self._explained(revision):
            info, _ = self._ask(f"{at}?blobs=true", _ModelInfo)
            siblings = info.siblings
            # Mirrors pass over `blobs`, and then only the tree gives sizes and checksums.
            if any(sibling.size is None for sibling in siblings):
                siblings = self._tree(info.sha)
        files = {s.rfilename: _remote_file(s) for s in siblings if _is_contained(s.rfilename)}
        return Listing(info.sha, files, info.safetensors.total if info.safetensors else None)

    def download(self, commit: str, file: RemoteFile, to: Path, on_progress: OnProgress) -> None:
        """By commit, so that a push during the pull cannot mix two revisions."""
        with self._explained(commit):
            download(
                f"{self._hub_url}/{self.name}/resolve/{commit}/{quote(file.path)}",
                to,
                sha256=file.sha256,
                size=file.size,
                headers=self._headers,
                task=f"Downloading {file.path}",
                on_progress=on_progress,
                streams=self._streams,
            )

    def _tree(self, commit: str) -> list[_Sibling]:
        entries, query = [], "recursive=true"
        for _ in range(_MAX_TREE_PAGES):
            page, headers = self._ask(f"/tree/{commit}?{query}", list[_TreeEntry])
            entries += [entry.as_sibling() for entry in page if entry.type == "file"]
            # Only the query is followed: a mirror's link may name the Hub that it copies.
            following = re.search(r'\?([^>]*)>; *rel="next"', headers["Link"] or "")
            if following is None:
                return entries
            query = following[1]
        raise StokerError(f"{self.name} has too many files to list. Use `stoker import` instead.")

    def _ask(self, route: str, kind: type[Reply]) -> tuple[Reply, Message]:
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
    def _explained(self, revision: str | None) -> Iterator[None]:
        try:
            yield
        except StatusError as error:
            raise self._explain(error, revision) or error from None

    def _explain(self, error: StatusError, revision: str | None) -> StokerError | None:
        code, said = error.headers["X-Error-Code"], error.headers["X-Error-Message"] or ""
        page = f"{self._hub_url}/{self.name}"
        if code == "GatedRepo":
            then = "and check that your token may read it" if self._headers else f"then {_LOG_IN}"
            return StokerError(f"{self.name} is gated. Ask for access at {page}, {then}.")
        if code == "RevisionNotFound":
            return NotFoundError(f"{self.name} has no revision {revision}. See {page} for them.")
        if said.startswith("Invalid credentials"):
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
                f"Access to {self.name} was refused ({said or 'status 403'}). Check {page}, and "
                "what your token and any proxy allow."
            )
        return None


def _saved_token() -> str | None:
    """HF_TOKEN, else the login that `hf auth login` saved."""
    from huggingface_hub import constants, get_token

    # huggingface_hub cannot read a token that was saved as UTF-16 or with a byte order mark.
    try:
        token = get_token()
    except UnicodeDecodeError:
        token = read_text(Path(constants.HF_TOKEN_PATH))
    return token and token.lstrip("\ufeff").strip()


def _is_contained(path: str) -> bool:
    """A listed name becomes a path on disk, so it must not lead out of its folder."""
    return not re.search(r"[\\:\0]", path) and {"", ".", ".."}.isdisjoint(path.split("/"))


def _remote_file(sibling: _Sibling) -> RemoteFile:
    # A gated repository shows asterisks in place of its hashes until access is granted.
    blob = sibling.lfs.sha256 if sibling.lfs else sibling.blob_id or ""
    blob = blob if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", blob) else ""
    return RemoteFile(sibling.rfilename, sibling.size, blob if sibling.lfs and blob else None, blob)
