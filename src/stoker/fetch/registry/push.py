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
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlencode

from stoker.download.http import (
    CHUNK_BYTES,
    RequestError,
    Response,
    StatusError,
    location,
    request,
    with_retries,
)
from stoker.download.transfer import ByteRange, ThreadGroup
from stoker.errors import StokerError
from stoker.fetch.registry.repository import (
    OCI_MANIFEST_TYPE,
    Repository,
    blob_progress,
    require_accepted,
)
from stoker.models import oci
from stoker.models.compatibility import check_shareable
from stoker.models.model import Model
from stoker.models.names import Name, parse_name
from stoker.models.oci import ExportedBlob
from stoker.models.store import Store
from stoker.notes import OnProgress, Progress
from stoker.units import MIB

_PARTS = 16
_SMALLEST_PART = 8 * MIB
"""Object stores refuse parts under 5 MiB, and some refuse parts of unequal size."""
_LARGEST_PART = 128 * MIB
_COMMIT_SECONDS = 600.0
"""A registry may read or copy the whole blob before it answers."""
_NEXT_ADDRESS = "Docker-Upload-Location"
_FORGOTTEN = (HTTPStatus.NOT_FOUND, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)


def push(
    store: Store, model: Model, repository: Repository, streams: int, on_progress: OnProgress
) -> None:
    check_shareable(model)
    export = store.export(model.name)
    holders = _holders(store, model, repository.name)

    def report(blob: oci.ExportedBlob, done: int) -> None:
        on_progress(blob_progress("pushing", blob.digest, done, blob.size))

    with repository.explained():
        for blob in export.blobs:
            upload = _BlobPush(repository, blob, streams)
            upload.run(holders.get(blob.digest), functools.partial(report, blob))
        on_progress(Progress("pushing manifest"))
        with_retries(lambda: _put_manifest(repository, export.manifest))


class _BlobPush:
    """Pushes one blob, with a new upload session whenever the registry has lost the last."""

    def __init__(self, repository: Repository, blob: ExportedBlob, streams: int) -> None:
        self._repository, self._blob = repository, blob
        self._streams = streams
        self._furthest = 0

    def run(self, mount_from: str | None, report: Callable[[int], None]) -> None:
        """`report` is called in this thread, and never with less than before."""

        def send() -> None:
            with_retries(lambda: self._attempt(threads, mount_from), self._progress, threads.pause)

        with ThreadGroup() as threads:
            threads.start(send)
            threads.wait(lambda: report(self._furthest))
        report(self._blob.size)

    def _progress(self) -> int:
        return self._furthest

    def _attempt(self, outer: ThreadGroup, mount_from: str | None) -> None:
        if not self._is_there() and (url := self._begin(mount_from)):
            session = _Session(self._repository, url, self._blob.path, self._blob.size)

            def tick() -> None:
                self._furthest = max(self._furthest, session.sent)
                outer.pause()

            try:
                session.send(self._streams, tick)
            finally:
                tick()
            session.commit(self._blob.digest)

    def _is_there(self) -> bool:
        try:
            url = self._repository.address(f"blobs/{self._blob.digest}")
            self._repository.request(url, method="HEAD").close()
        except StatusError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return False
        return True

    def _begin(self, mount_from: str | None) -> str | None:
        """Returns a new session's address, or None if the blob was mounted from `mount_from`."""
        query = {"mount": self._blob.digest, "from": mount_from} if mount_from else {}
        url = _with_query(self._repository.address("blobs/uploads/"), query)
        try:
            response = self._repository.request(url, {"Content-Length": "0"}, method="POST")
        except StatusError as error:
            if mount_from and not error.retryable:
                return self._begin(None)
            raise
        require_accepted(response)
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
            with_retries(lambda: require_accepted(send(url, _headers(ByteRange(0, 0)))))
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
        return location(response), part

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
            require_accepted(response)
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


def _next_address(response: Response) -> str:
    return location(response, _NEXT_ADDRESS if _NEXT_ADDRESS in response.headers else "Location")


def _with_query(url: str, query: dict[str, str]) -> str:
    return f"{url}{'&' if '?' in url else '?'}{urlencode(query)}" if query else url


def _put_manifest(repository: Repository, manifest: bytes) -> None:
    # A model pulled with an OCI manifest keeps it, and a registry checks the type against it.
    media_type = json.loads(manifest).get("mediaType") or OCI_MANIFEST_TYPE
    headers = {"Content-Type": media_type, "Content-Length": str(len(manifest))}
    url = repository.address(f"manifests/{repository.name.tag}")
    require_accepted(repository.request(url, headers, method="PUT", body=lambda: [manifest]))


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
                holders |= {blob.digest: name.repository for blob in store.export(here).blobs}
    return holders
