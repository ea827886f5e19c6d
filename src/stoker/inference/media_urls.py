"""Reads the media that a request names by URL, as far as the operator allows. No engine does."""

import asyncio
import errno
import ipaddress
import socket
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from stoker import __version__
from stoker.inference.errors import refuse

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_INLINE = "Send the file as a base64 data: URI, or have the server started with"


@dataclass(frozen=True)
class MediaSources:
    """Where a request's pictures, audio and video may be, besides in the request."""

    folder: Path | None = None
    fetches: bool = False
    fetches_private: bool = False


async def read_url(url: str, allowed: MediaSources, field: str, most: int) -> bytes:
    """Returns the whole file, or else more than `most` bytes of it."""
    if url[:7].lower() == "file://":
        if allowed.folder is None:
            raise refuse(field, f"has a file's URL, and stoker reads none. {_INLINE} --media-path.")
        return await asyncio.to_thread(_read_file, allowed.folder, url[7:], field, most)
    if not allowed.fetches:
        raise refuse(field, f"has a URL, and stoker fetches none. {_INLINE} --media-allow-urls.")
    import aiohttp  # A server imports this module before it starts its engine.

    try:
        return await _fetch(url, allowed.fetches_private, most)
    except (aiohttp.ClientError, ValueError) as error:
        raise refuse(field, f"has a URL that {_failure(error)}") from None


def is_public(address: str) -> bool:
    found = ipaddress.ip_address(address)
    if isinstance(found, ipaddress.IPv6Address):
        if found.ipv4_mapped or found in _NAT64:
            return is_public(str(ipaddress.IPv4Address(found.packed[-4:])))
        if found.sixtofour or found.is_site_local:
            return False
    return found.is_global and not (found.is_multicast or found.is_reserved)


def _read_file(folder: Path, name: str, field: str, most: int) -> bytes:
    """The refusal is the same whatever the cause, so that it tells nothing of other files."""
    # To llama-server, a name that begins with a slash is below the folder too.
    for spelling in (name, unquote(name), name.lstrip("/")):
        try:
            path = (folder / spelling).resolve()
            if path.is_relative_to(folder.resolve()) and path.is_file():
                with path.open("rb") as file:
                    return file.read(most + 1)
        except (OSError, ValueError, RuntimeError):
            continue
    raise refuse(field, f"names {name[:200]!r}, which is no file in --media-path. Check the name.")


async def _fetch(url: str, allows_private: bool, most: int) -> bytes:
    import aiohttp

    def open_socket(target: aiohttp.AddrInfoType) -> socket.socket:
        """Here the address is final, whatever redirects and name servers have done."""
        if not (allows_private or is_public(target[4][0])):
            raise OSError(errno.EACCES, "not a public address")
        return socket.socket(*target[:3])

    connector = aiohttp.TCPConnector(socket_factory=open_socket)
    headers = {"User-Agent": f"stoker/{__version__}"}
    async with (
        aiohttp.ClientSession(connector=connector, headers=headers) as session,
        session.get(url, raise_for_status=True, max_redirects=5) as response,
    ):
        data = bytearray()
        while len(data) <= most and (more := await response.content.readany()):
            data += more
        return bytes(data)


def _failure(error: Exception) -> str:
    import aiohttp

    if isinstance(error, OSError) and error.errno == errno.EACCES:
        return f"leads to a private address. {_INLINE} --media-allow-private-urls."
    if isinstance(error, aiohttp.ClientResponseError) and error.status >= 400:
        return f"was answered with status {error.status}. Check it."
    return f"could not be fetched ({type(error).__name__}). Check it."
