"""Decides who may call and who may manage, by API key, address, browser origin and Host.

It also counts each key's requests against its quotas. Each server counts for itself.
"""

import fnmatch
import functools
import ipaddress
import math
import socket
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace

from aiohttp import HttpVersion10, web

from stoker.inference.errors import ApiError
from stoker.kvcache.callers import Caller
from stoker.server.errors import QuotaError
from stoker.server.keys import ANYBODY, KeyOwner, Keyring
from stoker.server.route_table import PREFIX, Permission, permission_for
from stoker.server.services import CALLER, HOLDER

_APP_ORIGINS = tuple(f"{name}://*" for name in ("app", "tauri", "vscode-webview", "vscode-file"))
"""Only a program that is installed on the caller's machine has one of these, never a web page."""
_LOCAL_ORIGINS = (
    *(
        f"{scheme}://{host}{port}"
        for scheme in ("http", "https")
        for host in ("localhost", "127.0.0.1", "0.0.0.0", "[::1]")
        for port in ("", ":*")
    ),
    "file://*",
    *_APP_ORIGINS,
)
_LOCAL_SUFFIXES = (".localhost", ".local", ".internal")
_PROXY_HEADERS = (
    *("Forwarded", "Via", "X-Real-IP"),
    *("X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"),
)
_KEY_MAY_NOT_MANAGE = (
    "This key may use models, but not manage them or the server. "
    "Use one from `stoker key create NAME --manage`."
)
_MINUTE = 60


@dataclass
class _KeyUse:
    running: int = 0
    starts: deque[float] = field(default_factory=deque)
    """When its requests of the last minute began."""


class Quotas:
    def __init__(self) -> None:
        self._uses = defaultdict[str, _KeyUse](_KeyUse)

    @contextmanager
    def counted(self, key: KeyOwner, now: float) -> Iterator[None]:
        """Counts a request while the block runs, or refuses it, and then it does not count."""
        use = self._uses[key.owner]
        while use.starts and use.starts[0] <= now - _MINUTE:
            use.starts.popleft()
        if key.rate and len(use.starts) >= key.rate:
            wait = math.ceil(use.starts[-key.rate] + _MINUTE - now)
            raise QuotaError(
                f"This key's rate limit is {key.rate} a minute. Try again in {wait} s.", wait
            )
        if key.concurrency and use.running >= key.concurrency:
            raise QuotaError(
                f"This key's concurrency limit is {key.concurrency}. Try again when one of its "
                "requests has ended.",
                1,
            )
        if key.rate:
            use.starts.append(now)
        use.running += 1
        try:
            yield
        finally:
            use.running -= 1


@dataclass(frozen=True)
class Access:
    keyring: Keyring
    origins: tuple[str, ...] = ()
    """The origins that may call. `*` is a wildcard."""
    is_restricted: bool = False
    """Whether only those may, as with --cors-origins, and not the local ones too."""
    checks_host: bool = True
    allows_remote_management: bool = False
    quotas: Quotas = field(default_factory=Quotas)

    def allows_origin(self, origin: str) -> bool:
        return _matches(origin, (*self.origins, *(() if self.is_restricted else _LOCAL_ORIGINS)))

    def allows_host(self, host: str) -> bool:
        """A proxy may keep the name of a site that --cors-origins lists."""
        if not self.checks_host or _is_local_host(host):
            return True
        listed = (each.lower().partition("://")[2].rstrip("/") for each in self.origins)
        return self.is_restricted and host.lower() in listed

    def lets_origin_manage(self, origin: str) -> bool:
        """A bare `*`, which many have set for Ollama, names no origin."""
        return _matches(origin, (*_APP_ORIGINS, *(each for each in self.origins if each != "*")))


ACCESS = web.AppKey("access", Access)
_OBJECTION = web.RequestKey("objection", str)
"""Why a caller of a server without keys may not manage."""


def check_host_and_origin(request: web.Request) -> None:
    access = request.app[ACCESS]
    if _came_by_loopback(request) and not access.allows_host(request.headers.get("Host", "")):
        raise ApiError(
            403,
            "This server listens on loopback and answers only to local names. Have the proxy "
            "send `Host: localhost`, or start stoker with --host 0.0.0.0.",
        )
    origin = request.headers.get("Origin")
    if access.is_restricted and request.method == "OPTIONS" and origin:
        return  # As in llama-server. The preflight's reply allows only an origin that is listed.
    if origin and not (access.allows_origin(origin) or _is_own_page(request, origin)):
        where = "--cors-origins" if access.is_restricted else "STOKER_ORIGINS"
        raise ApiError(403, f"Pages of this origin may not call. Add it to {where}.")
    if access.is_restricted and not origin and _is_from_another_site(request):
        raise ApiError(403, "Other sites may only link to the page. See --cors-origins.")


def authorize(request: web.Request) -> None:
    """Checks the request's key against its route, and notes on the request whose key it is."""
    if (permission := permission_for(request)) is not Permission.PUBLIC:
        key = request[HOLDER] = _key_owner(request)
        if permission is Permission.MANAGE:
            require_manager(request)
        request[CALLER] = Caller.of(key.owner, request.headers)


def count_against_quota(request: web.Request) -> AbstractContextManager[None]:
    return request.app[ACCESS].quotas.counted(request[HOLDER], time.monotonic())


def may_manage(request: web.Request) -> bool:
    return HOLDER in request and request[HOLDER].manages


def require_manager(request: web.Request) -> None:
    if not request[HOLDER].manages:
        raise ApiError(403, request.get(_OBJECTION, _KEY_MAY_NOT_MANAGE))


def add_cors_headers(request: web.Request, response: web.StreamResponse) -> None:
    origin = request.headers.get("Origin")
    if origin and request.app[ACCESS].allows_origin(origin):
        response.headers["Access-Control-Allow-Origin"] = origin
        response.headers["Access-Control-Expose-Headers"] = "*"
        response.headers["Vary"] = "Origin"


def answer_preflight(request: web.Request) -> web.Response:
    headers = {
        "Access-Control-Allow-Methods": "GET, HEAD, POST, DELETE",
        "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
        "Access-Control-Max-Age": "43200",
    }
    is_ollamas = request.path.startswith(f"{request.app[PREFIX]}/api/")
    return web.Response(status=204 if is_ollamas else 200, headers=headers)


@functools.lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _key_owner(request: web.Request) -> KeyOwner:
    bearer = request.headers.get("Authorization", "")
    bearer = (bearer[7:] if bearer[:7].lower() == "bearer " else bearer).strip()
    key = request.app[ACCESS].keyring.holder((bearer, request.headers.get("X-Api-Key", "")))
    if key is None:
        raise ApiError(401, "Invalid API Key. Send it as `Authorization: Bearer` or `X-Api-Key`.")
    if key is ANYBODY and (objection := _objection_to_managing(request)):
        request[_OBJECTION] = objection
        return replace(key, manages=False)
    return key


def _objection_to_managing(request: web.Request) -> str | None:
    access, origin = request.app[ACCESS], request.headers.get("Origin")
    if not (access.allows_remote_management or _is_from_this_machine(request)):
        return (
            "This server has no key, so it is managed only from its own machine, at localhost and "
            "through no proxy. Use a key from `stoker key create NAME --manage`, or let in all who "
            "reach the port, as for a container, by starting it with STOKER_REMOTE_MANAGEMENT=on."
        )
    if origin and not (access.lets_origin_manage(origin) or _is_own_page(request, origin)):
        return (
            "Pages of this origin may use models, but not manage them or the server. "
            f"Add {origin} to STOKER_ORIGINS, or to --cors-origins if that is given."
        )
    return None


def _came_by_loopback(request: web.Request) -> bool:
    """A server may listen on a Unix socket or a public address too. No answer counts as yes."""
    local = request.get_extra_info("sockname")
    return is_loopback(local[0]) if isinstance(local, tuple) else not isinstance(local, str)


def _is_from_this_machine(request: web.Request) -> bool:
    # Unless it is told otherwise, nginx adds no header, but speaks HTTP/1.0.
    if request.version <= HttpVersion10 or any(name in request.headers for name in _PROXY_HEADERS):
        return False
    if isinstance(request.get_extra_info("sockname"), str):  # It is the path of a Unix socket.
        return True
    # A page whose name was rebound to loopback sends no Origin with a GET, but its Host shows it.
    return is_loopback(request.remote or "") and _is_local_host(request.headers.get("Host", ""))


def _matches(origin: str, patterns: Iterable[str]) -> bool:
    escaped = (each.lower().replace("[", "[[]").removesuffix("/") for each in patterns)
    return any(fnmatch.fnmatchcase(origin.lower(), each) for each in escaped)


def _is_from_another_site(request: web.Request) -> bool:
    """A browser sends no Origin for an image or a link. A link to the page itself is harmless."""
    is_link = request.method == "GET" and request.headers.get("Sec-Fetch-Mode") == "navigate"
    if is_link and request.path.rstrip("/") == request.app[PREFIX]:
        return False
    return request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")


def _is_own_page(request: web.Request, origin: str) -> bool:
    """A public name may be rebound to this server by a stranger's page, which has no key."""
    host = request.headers.get("Host", "")
    is_trusted = request.app[ACCESS].keyring.needs_key() or _is_local_host(host)
    return is_trusted and origin.partition("://")[2].lower() == host.lower()


def _is_local_host(header: str) -> bool:
    header = header.lower()
    name = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]
    if name in ("", "localhost", "127.0.0.1") or name.endswith(_LOCAL_SUFFIXES):
        return True
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == socket.gethostname().lower()
    return not address.is_global or name in _own_addresses()


def _own_addresses() -> set[str]:
    import psutil

    return {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
