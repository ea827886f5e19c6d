"""Reads the start of a remote file by range requests, and no further than its reader goes."""

import io
from collections.abc import Callable, Mapping
from http import HTTPStatus

from stoker.download.http import NetworkError, Response, with_retries
from stoker.units import MIB


class RemotePrefix(io.BytesIO):
    """A file that grows as it is read. `get` requests the remote one with the given headers."""

    def __init__(self, get: Callable[[Mapping[str, str]], Response], size: int) -> None:
        super().__init__()
        self._get, self._size, self._held = get, size, 0

    def read(self, size: int | None = -1, /) -> bytes:
        position = self.tell()
        end = self._size if size is None or size < 0 else min(position + size, self._size)
        if end > self._held:
            # Doubling keeps the requests few, and fetches at most twice what is needed.
            end = min(max(end, 2 * self._held, MIB), self._size)
            data = with_retries(lambda: self._fetch(self._held, end))
            self.seek(self._held)
            self._held += self.write(data)
            self.seek(position)
        return super().read(size)

    def _fetch(self, start: int, end: int) -> bytes:
        body = bytearray()
        with self._get({"Range": f"bytes={start}-{end - 1}"}) as response:
            # A server without ranges sends the whole file, which is dropped at `end`.
            first = start if response.status == HTTPStatus.PARTIAL_CONTENT else 0
            for data in response:
                body += data
                if first + len(body) >= end:
                    return bytes(body[start - first : end - first])
        raise NetworkError(response.url, "its answer is shorter than the file's listed size")
