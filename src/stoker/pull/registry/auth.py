"""Answering a registry's 401: with a token from its realm, or with the user's login."""

import base64
import functools
import re
import secrets
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, urlencode, urlsplit

import msgspec

from stoker.download.web import origin, read_body, request
from stoker.errors import InputError, StokerError
from stoker.facts.units import MIB
from stoker.settings import Settings

if TYPE_CHECKING:
    from stoker.pull.registry.keys import Key

_OLLAMA_ORIGINS = {origin("https://registry.ollama.ai"), origin("https://ollama.com")}
_PARAMETER = re.compile(r'([\w-]+) *= *(?:"((?:[^"\\]|\\.)*)"|([^\s,]*))', re.DOTALL)
_LOGIN = re.compile(r"(?:([^:]+:.*)@)?([\w.:\[\]-]+)(?:,([\w.:\[\]-]+))?")


@dataclass(frozen=True)
class Login:
    secret: str | None = field(default=None, repr=False)
    """`USER:PASSWORD`"""
    token_host: str | None = None
    """Another host that the user trusts to give this registry's tokens."""


def find_login(entries: str, url: str) -> Login:
    """From `[USER:PASSWORD@]HOST[,TOKEN_HOST]`, of which there may be several."""
    for number, entry in enumerate(entries.split(), 1):
        if (match := _LOGIN.fullmatch(entry)) is None:
            raise InputError(
                f"Entry {number} of STOKER_REGISTRY_AUTH is not USER:PASSWORD@HOST. Correct it, "
                "and separate entries with spaces."
            )
        if _is_at(url, match[2]):
            return Login(match[1], match[3])
    return Login()


def parse_challenge(header: str) -> tuple[str, dict[str, str]]:
    """The scheme in lower case, and its parameters."""
    scheme, _, rest = header.strip().partition(" ")
    found = reversed(_PARAMETER.findall(rest))
    values = {key.lower(): re.sub(r"\\(.)", r"\1", quoted) or bare for key, quoted, bare in found}
    return scheme.lower(), values


class _Grant(msgspec.Struct):
    token: str | None = None
    access_token: str | None = None


class Authority:
    """The `Authorization` for one registry, shared by the threads of a transfer."""

    def __init__(self, url: str, settings: Settings) -> None:
        self.header: str | None = None
        self._url = url
        self._paths = settings.paths
        self._login = find_login(settings.registry_auth, url)
        self._lock = threading.Lock()

    @functools.cached_property
    def key(self) -> "Key":
        from stoker.pull.registry.keys import Key

        return Key(self._paths)

    def renew(self, challenges: list[str], refused: str | None) -> bool:
        """Whether there is now something else to try than `refused`."""
        offered = dict(map(parse_challenge, challenges))
        with self._lock:
            if self.header != refused:
                return True
            if "bearer" in offered:
                self.header = f"Bearer {self._token(offered['bearer'])}"
                return True
            if "basic" in offered:
                self.header = self._basic
            return self.header != refused

    @property
    def _basic(self) -> str | None:
        secret = self._login.secret
        return secret and f"Basic {base64.b64encode(secret.encode(errors='replace')).decode()}"

    def _token(self, challenge: dict[str, str]) -> str:
        url = self._token_url(challenge)
        # The key identifies its user for good, so no other registry may learn it.
        is_ollamas = {origin(self._url), origin(url)} <= _OLLAMA_ORIGINS
        proof = self._basic or (self.key.authorization(url) if is_ollamas else None)
        response = request(url, {"Authorization": proof} if proof else {}, proxy_loopback=False)
        with suppress(ValueError, RecursionError, msgspec.DecodeError):
            grant = msgspec.json.decode(read_body(response, MIB), type=_Grant)
            if token := grant.token or grant.access_token:
                return token
        raise StokerError(f"{self._url} gave no token. Check that the address is a registry's.")

    def _token_url(self, challenge: dict[str, str]) -> str:
        realm = challenge.get("realm", "")
        self._check(realm)
        parts = urlsplit(realm)
        query = [
            *parse_qsl(parts.query),
            ("service", challenge.get("service", "")),
            *(("scope", scope) for scope in challenge.get("scope", "").split()),
            ("ts", str(int(time.time()))),
            ("nonce", secrets.token_urlsafe(16)),
        ]
        # The signature covers the address, and Ollama signs it with its keys in order.
        query.sort(key=lambda pair: pair[0])
        return parts._replace(query=urlencode(query), fragment="").geturl()

    def _check(self, realm: str) -> None:
        """Else a registry could have the user sign in to another on its behalf."""
        own = urlsplit(self._url)
        scheme, host = "", realm
        with suppress(ValueError):
            scheme, host = urlsplit(realm)[:2]
        if not any(_is_at(realm, trusted) for trusted in (own.netloc, self._login.token_host)):
            raise StokerError(
                f'realm host "{host}" does not match original host "{own.netloc}". If you trust '
                f"it, set STOKER_REGISTRY_AUTH to [USER:PASSWORD@]{own.netloc},{host}."
            )
        if scheme not in ("https", own.scheme):
            raise StokerError(
                f"{own.netloc} gives its tokens at {realm}, which is not an https address. Check "
                "the registry's settings."
            )


def _is_at(url: str, host: str | None) -> bool:
    """The port counts too."""
    with suppress(ValueError):
        return bool(host) and origin(url) == origin(f"{urlsplit(url).scheme}://{host}")
    return False
