"""Who may call: API keys, browser origins, and the Host check against DNS rebinding."""

import fnmatch
import ipaddress
import socket
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler

from stoker.api.errors import ApiError
from stoker.api.route_table import Permission, permission_for
from stoker.api.services import HOLDER
from stoker.runtime.keyring import Holder, Keyring
from stoker.runtime.warm.callers import Caller, caller

_LOCAL_ORIGINS = (
    *(
        f"{scheme}://{host}{port}"
        for scheme in ("http", "https")
        for host in ("localhost", "127.0.0.1", "0.0.0.0", "[::1]")
        for port in ("", ":*")
    ),
    *(f"{scheme}://*" for scheme in ("app", "file", "tauri", "vscode-webview", "vscode-file")),
)
_LOCAL_SUFFIXES = (".localhost", ".local", ".internal")


@dataclass(frozen=True)
class Access:
    keyring: Keyring
    origins: tuple[str, ...] = ()
    """Allowed besides the local ones; `*` is a wildcard."""
    checks_host: bool = True

    def allows_origin(self, origin: str) -> bool:
        patterns = (p.lower().replace("[", "[[]") for p in (*_LOCAL_ORIGINS, *self.origins))
        return any(fnmatch.fnmatchcase(origin.lower(), p.removesuffix("/")) for p in patterns)


ACCESS = web.AppKey("access", Access)


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    access = request.app[ACCESS]
    if access.checks_host and not _is_local_host(request.headers.get("Host", "")):
        raise ApiError(
            403,
            "This server listens on loopback and answers only to local names. Have the proxy "
            "send `Host: localhost`, or start stoker with --host 0.0.0.0.",
        )
    if origin := request.headers.get("Origin"):
        if not (access.allows_origin(origin) or _is_own_page(request, origin)):
            raise ApiError(403, "Pages of this origin may not call. Add it to STOKER_ORIGINS.")
        if request.method == "OPTIONS":
            return _preflight(request)
    if (permission := permission_for(request)) is not Permission.PUBLIC:
        holder = request[HOLDER] = _holder(request)
        if permission is Permission.MANAGE:
            require_manager(request)
        caller.set(Caller.of(holder.owner, request.headers))
    return await handler(request)


def require_manager(request: web.Request) -> None:
    if not request[HOLDER].manages:
        raise ApiError(
            403,
            "This key may use models, but not manage them or the server. "
            "Use one from `stoker key create NAME --manage`.",
        )


def _holder(request: web.Request) -> Holder:
    bearer = request.headers.get("Authorization", "")
    bearer = (bearer[7:] if bearer[:7].lower() == "bearer " else bearer).strip()
    if holder := request.app[ACCESS].keyring.holder((bearer, request.headers.get("X-Api-Key", ""))):
        return holder
    raise ApiError(401, "Invalid API Key. Send it as `Authorization: Bearer` or `X-Api-Key`.")


async def add_cors_headers(request: web.Request, response: web.StreamResponse) -> None:
    origin = request.headers.get("Origin")
    if origin and request.app[ACCESS].allows_origin(origin):
        response.headers["Access-Control-Allow-Origin"] = origin
        response.headers["Access-Control-Expose-Headers"] = "*"
        response.headers["Vary"] = "Origin"


def _preflight(request: web.Request) -> web.Response:
    headers = {
        "Access-Control-Allow-Methods": "GET, HEAD, POST, DELETE",
        "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
        "Access-Control-Max-Age": "43200",
    }
    return web.Response(status=204, headers=headers)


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
