"""Where an address leads. This does not import aiohttp, so that local commands stay quick."""

import ipaddress
import socket

from stoker.settings import Address

_CONNECT_SECONDS = 1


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


def _bare(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    return ipaddress.ip_address(address.partition("%")[0])
