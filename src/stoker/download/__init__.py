"""Moving files over HTTP: resumed, verified, and in their place only once they are whole."""

from stoker.download.failures import NetworkError, StatusError
from stoker.download.transfer import ChecksumError, bytes_kept, download
from stoker.download.web import fetch, fetch_with_headers

__all__ = [
    "ChecksumError",
    "NetworkError",
    "StatusError",
    "bytes_kept",
    "download",
    "fetch",
    "fetch_with_headers",
]
