"""Pushes a model: the blobs that the registry lacks, in parts, and then the manifest.

A plain registry takes the parts itself, in order. Ollama's answers each with a redirect to its
object store, where they go in parallel, and wants that store's multipart ETag at the end.
"""

import functools
import hashlib
import json
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlencode

from stoker.download.http import (
    CHUNK_BYTES,
    RequestError,
    Response,
    StatusError,
    public,
    request,
    with_retries,
)
from stoker.download.transfer import ByteRange, ThreadGroup
from stoker.errors import InputError, StokerError
from stoker.fetch.registry import OCI_MANIFEST_TYPE, Repository, blob_progress
from stoker.models.compatibility import check_shareable
from stoker.models.manifests import Layer
from stoker.models.model import Model
from stoker.models.names import Name, parse_name
from stoker.models.store import Store
from stoker.notes import OnProgress, Progress
from stoker.settings import Settings
from stoker.units import MIB

_PARTS = 16
_SMALLEST_PART = 8 * MIB
"""Object stores refuse parts under 5 MiB, and some refuse parts of unequal size."""
_LARGEST_PART = 128 * MIB
_COMMIT_SECONDS = 600.0
"""A registry may read or copy the whole blob before it answers."""
_NEXT_ADDRESS = "Docker-Upload-Location"
_FORGOTTEN = (HTTPStatus.NOT_FOUND, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)


def push(name: str, settings: Settings, on_progress: OnProgress, *, insecure: bool) -> None:
    store = Store(settings.paths)
    try:
        model = store.find(name)
    except StokerError:
        on_progress(Progress("couldn't retrieve manifest"))
        raise
    target = parse_name(model.name)
    if target.is_on_hub:
        raise InputError(
            f"Hugging Face takes no pushes. Run `stoker cp {target} [HOST/]NAMESPACE/MODEL`, and "
            "push that name."
        )
    repository = Repository(target, settings, insecure=insecure)
    check_shareable(model)
    export, holders = store.export(model.name), _holders(store, model, target)
    with repository.explained():
        for layer, path in export.blobs.items():
            blob = _BlobPush(repository, layer, path, settings.max_transfer_streams)
            blob.run(holders.get(layer.sha256), on_progress)
        on_progress(Progress("pushing manifest"))
        with_retries(lambda: _put_manifest(repository, export.manifest))


@dataclass
class _BlobPush:
    """Pushes one blob, with a new upload session whenever the registry has lost the last."""

    repository: Repository
    layer: Layer
    path: Path
    streams: int
    furthest: int = 0

    def run(self, mount_from: str | None, on_progress: OnProgress) -> None:
        """`on_progress` is called in this thread, and never with less than before."""
        with ThreadGroup() as threads:
            attempt = functools.partial(self._attempt, threads, mount_from)
            threads.start(lambda: with_retries(attempt, lambda: self.furthest, threads.pause))
            threads.wait(lambda: on_progress(blob_progress("pushing", self.layer, self.furthest)))
        on_progress(blob_progress("pushing", self.layer, self.layer.size))

    def _attempt(self, outer: ThreadGroup, mount_from: str | None) -> None:
        if not self._is_there() and (url := self._begin(mount_from)):
            session = _Session(self.repository, url, self.path, self.layer.size)

            def tick() -> None:
                self.furthest = max(self.furthest, session.sent)
                outer.pause()

            try:
                session.send(self.streams, tick)
            finally:
                tick()
            session.commit(self.layer.digest)

    def _is_there(self) -> bool:
        try:
            self.repository.request(self.repository.blob(self.layer.digest), method="HEAD").close()
        except StatusError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return False
        return True

    def _begin(self, mount_from: str | None) -> str | None:
        """Returns a new session's address, or None if the blob was mounted from `mount_from`."""
        query = {"mount": self.layer.digest, "from": mount_from} if mount_from else {}
        url = _with_query(self.repository.address("blobs/uploads/"), query)
        try:
            response = self.repository.request(url, {"Content-Length": "0"}, method="POST")
        except StatusError as error:
            if mount_from and not error.retryable:
                return self._begin(None)
            raise
        _require_accepted(response)
        is_mounted = mount_from and response.status == HTTPStatus.CREATED
        return None if is_mounted else _next_address(response)


class _Session:
    """One upload session, which retries each part on its own."""

    def __init__(self, repository: Repository, url: str, path: Path, size: int) -> None:
        self._repository, self._path, self._size = repository, path, size
        self._part_size = min(max(size // _PARTS, _SMALLEST_PART), _LARGEST_PART)
        self._threads = ThreadGroup()
        self._url, self._offset = url, 0
        self._is_direct = self._is_in_doubt = False
        self._reached: dict[int, int] = {}
        """By a part's number, the most of it that was sent."""
        self._md5s: dict[int, bytes] = {}

    @property
    def sent(self) -> int:
        return sum(self._reached.copy().values())

    def send(self, streams: int, tick: Callable[[], None]) -> None:
        with self._threads:
            self._threads.start(lambda: self._send_parts(threading.Semaphore(streams)))
            try:
                self._threads.wait(tick)
            except RequestError as error:
                # Its tries are spent, unless a new session is what it needs.
                status = error.status if isinstance(error, StatusError) else None
                is_expired = self._is_direct and status == HTTPStatus.FORBIDDEN
                error.retryable = is_expired or status in _FORGOTTEN
                raise

    def commit(self, digest: str) -> None:
        joined = b"".join(md5 for _, md5 in sorted(self._md5s.items()))
        etag = f"{hashlib.md5(joined, usedforsecurity=False).hexdigest()}-{len(self._md5s)}"
        url = _with_query(self._url, {"digest": digest, "etag": etag})
        send = functools.partial(self._repository.request, method="PUT", timeout=_COMMIT_SECONDS)
        try:
            with_retries(lambda: _require_accepted(send(url, _headers(ByteRange(0, 0)))))
        except RequestError as error:
            # If only the answer was lost, the next session finds the blob there.
            error.retryable = isinstance(error, StatusError) and error.status in _FORGOTTEN
            raise

    def _send_parts(self, streams: threading.Semaphore) -> None:
        """Each answer names the next address, so only one part is offered at a time."""
        while self._offset < self._size:
            # First, so that a signed address does not run out while it waits for a stream.
            streams.acquire()
            if redirect := with_retries(self._offer, lambda: self._offset, self._threads.pause):
                self._threads.start(functools.partial(self._put, *redirect, streams))
            else:
                streams.release()

    def _offer(self) -> tuple[str, ByteRange] | None:
        """Sends the next part to the registry, or returns where else it is to go."""
        self._threads.pause()
        if self._is_in_doubt and not self._is_direct:
            self._ask_offset()
        end = min((self._offset // self._part_size + 1) * self._part_size, self._size)
        part = ByteRange(self._offset, end)
        if part.start == part.end:
            return None
        headers = {"Content-Range": f"{part.start}-{end - 1}", "X-Redirect-Uploads": "1"}
        self._is_in_doubt = True
        response = self._repository.request(
            self._url, _headers(part) | headers, method="PATCH", body=lambda: self._read(part)
        )
        response.close()
        self._is_in_doubt = False
        self._url, self._offset = _next_address(response), end
        if response.status != HTTPStatus.TEMPORARY_REDIRECT:
            return None
        self._is_direct = True
        return response.location(), part

    def _ask_offset(self) -> None:
        """Asks where to resume, since after a fault the registry may hold some of the part."""
        try:
            response = self._repository.request(self._url)
        except StatusError as error:
            if error.retryable:
                raise
            return
        response.close()
        # An empty session has the range 0-0.
        held = re.fullmatch(r"(?:bytes=)?0-([1-9]\d{0,17})", response.headers.get("Range", ""))
        if held and int(held[1]) < self._size:
            self._offset = int(held[1]) + 1
            if "Location" in response.headers:
                self._url = _next_address(response)

    def _put(self, url: str, part: ByteRange, streams: threading.Semaphore) -> None:
        """Sends a part to the object store. The address is signed, and takes no credentials."""
        send = functools.partial(request, url, _headers(part), method="PUT", proxy_loopback=False)
        try:
            response = with_retries(
                lambda: send(body=self._read(part)), lambda: self.sent, self._threads.pause
            )
            _require_accepted(response)
        finally:
            streams.release()

    def _read(self, part: ByteRange) -> Iterator[bytes]:
        number, md5 = part.start // self._part_size, hashlib.md5(usedforsecurity=False)
        for offset, chunk in _read_chunks(self._path, part):
            self._threads.pause()
            md5.update(chunk)
            yield chunk
            reached = offset + len(chunk) - number * self._part_size
            self._reached[number] = max(self._reached.get(number, 0), reached)
        self._md5s[number] = md5.digest()


def _read_chunks(path: Path, part: ByteRange) -> Iterator[tuple[int, bytes]]:
    with suppress(OSError), path.open("rb") as file:
        file.seek(offset := part.start)
        while chunk := file.read(min(CHUNK_BYTES, part.end - offset)):
            yield offset, chunk
            offset += len(chunk)
        if offset == part.end:
            return
    raise StokerError(f"{path} was removed or cannot be read. Check the model, and push again.")


def _headers(part: ByteRange) -> dict[str, str]:
    length = part.end - part.start
    return {"Content-Type": "application/octet-stream", "Content-Length": str(length)}


def _require_accepted(response: Response) -> None:
    """Closes the answer to a write, which is not followed if it is a redirect."""
    response.close()
    if response.status >= HTTPStatus.MULTIPLE_CHOICES:
        raise StokerError(
            f"{public(response.url)} redirects to {public(response.location())}. Push to that "
            "registry's own name."
        )


def _next_address(response: Response) -> str:
    return response.location(_NEXT_ADDRESS if _NEXT_ADDRESS in response.headers else "Location")


def _with_query(url: str, query: dict[str, str]) -> str:
    return f"{url}{'&' if '?' in url else '?'}{urlencode(query)}" if query else url


def _put_manifest(repository: Repository, manifest: bytes) -> None:
    # A model pulled with an OCI manifest keeps it, and a registry checks the type against it.
    media_type = json.loads(manifest).get("mediaType") or OCI_MANIFEST_TYPE
    headers = {"Content-Type": media_type, "Content-Length": str(len(manifest))}
    url = repository.address(f"manifests/{repository.name.tag}")
    _require_accepted(repository.request(url, headers, method="PUT", body=lambda: [manifest]))


def _holders(store: Store, model: Model, target: Name) -> dict[str, str]:
    """Maps digests to other repositories of this registry from which they may be mounted."""
    source = store.source(model)
    # The later outranks the earlier: a stored name may never have been pushed.
    candidates = [(other.name, other.name) for other in store.models()]
    candidates += [(model.parent, model.name), (source.location if source else "", model.name)]
    holders: dict[str, str] = {}
    for there, here in candidates:
        with suppress(StokerError):
            name = parse_name(there)
            if name.host.lower() == target.host.lower() and name.repository != target.repository:
                holders |= {blob.sha256: name.repository for blob in store.export(here).blobs}
    return holders
