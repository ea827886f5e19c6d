"""Where an address leads: to this machine, and to the server of this user's store, or not.

A tunnel or a container may hold a local port too. This module does not import aiohttp, so that
local commands stay quick.
"""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from stoker.files import write_atomically
from stoker.settings import DEFAULT_ADDRESS, Address, Paths

Target = Literal["store", "server", "unknown"]
"""`unknown` is a local port where nothing listens: a stopped stoker, or a tunnel that is down."""

_CONNECT_SECONDS = 1


@dataclass(frozen=True)
class Endpoint:
    """A server's URL, and the key that it needs."""

    url: str
    api_key: str | None = None


def target_of(address: Address, paths: Paths) -> Target:
    """Tells whether the settings' address stands for this user's store, or for another server."""
    # By identity: a variable that spells out the default address may still name a tunnel.
    if address is DEFAULT_ADDRESS:
        return "store"
    if not is_this_machine(address):
        return "server"
    if address.is_socket or address.port == 0:  # No command can connect to these.
        return "store"
    if is_listening(replace(address, host=urlsplit(address.url).hostname or address.host)):
        return "store" if _is_own_server(paths, address.port) else "server"
    return "store" if _is_wildcard(address) else "unknown"


def is_this_machine(address: Address) -> bool:
    if address.is_socket or address.host in ("localhost", socket.gethostname().lower()):
        return True
    try:
        found = socket.getaddrinfo(address.host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    targets = {_bare(str(entry[4][0])) for entry in found}
    if any(target.is_loopback or target.is_unspecified for target in targets):
        return True
    import psutil

    own = (entry for entries in psutil.net_if_addrs().values() for entry in entries)
    families = (socket.AF_INET, socket.AF_INET6)
    return any(_bare(entry.address) in targets for entry in own if entry.family in families)


def is_listening(address: Address) -> bool:
    try:
        socket.create_connection((address.host, address.port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError):
        return False
    return True


@contextmanager
def present_at(paths: Paths, port: int) -> Iterator[None]:
    """Keeps a PID file while this process listens. Without one, commands use its API instead."""
    path = _pid_file(paths, port)
    with suppress(OSError):
        write_atomically(path, str(os.getpid()).encode())
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()


def _is_own_server(paths: Paths, port: int) -> bool:
    """Checks the port's PID file. A killed server leaves it, so the process must hold the port."""
    import psutil

    try:
        process = psutil.Process(int(_pid_file(paths, port).read_bytes()))
        sockets = process.net_connections("tcp")
    except (OSError, ValueError, psutil.Error):
        return False
    return any(s.status == psutil.CONN_LISTEN and s.laddr and s.laddr.port == port for s in sockets)


def _is_wildcard(address: Address) -> bool:
    """`0.0.0.0` and `::` say where this machine's own server is to listen."""
    with suppress(ValueError):
        return ipaddress.ip_address(address.host).is_unspecified
    return False


def _bare(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    return ipaddress.ip_address(address.partition("%")[0])


def _pid_file(paths: Paths, port: int) -> Path:
    return paths.cache / "servers" / f"{port}.pid"
