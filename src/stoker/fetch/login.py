"""Answers a registry's challenge: with the user's login, a token, or the key for ollama.com."""

import base64
import functools
import hashlib
import re
import secrets
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

import msgspec
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from stoker.download.http import (
    origin,
    request,
)
from stoker.errors import InputError, StokerError
from stoker.files import locked, read_text, write_atomically
from stoker.settings import Paths, Settings
from stoker.units import MIB

_OLLAMA_ORIGINS = {origin("https://registry.ollama.ai"), origin("https://ollama.com")}
_PARAMETER = re.compile(r'([\w-]+) *= *(?:"((?:[^"\\]|\\.)*)"|([^\s,]*))', re.DOTALL)
_LOGIN = re.compile(r"(?:([^:]+:.*)@)?([\w.:\[\]-]+)(?:,([\w.:\[\]-]+))?")
_KEY_FILE = "id_ed25519"
_MAX_KEY_BYTES = 64 * 1024
_EMPTY_BODY = base64.b64encode(hashlib.sha256().hexdigest().encode()).decode()


@dataclass(frozen=True)
class Login:
    secret: str | None = field(default=None, repr=False)
    """In the form `USER:PASSWORD`."""
    token_host: str | None = None
    """Another host that the user trusts to give this registry's tokens."""


def find_login(entries: str, url: str) -> Login:
    """Finds the registry's entry among several of the form `[USER:PASSWORD@]HOST[,TOKEN_HOST]`."""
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
    """Parses WWW-Authenticate into its scheme, in lower case, and its parameters."""
    scheme, _, rest = header.strip().partition(" ")
    found = reversed(_PARAMETER.findall(rest))
    values = {key.lower(): re.sub(r"\\(.)", r"\1", quoted) or bare for key, quoted, bare in found}
    return scheme.lower(), values


class Authenticator:
    """Keeps the Authorization header for one registry. The threads of a transfer share it."""

    def __init__(self, url: str, settings: Settings) -> None:
        self.header: str | None = None
        self._url = url
        self._paths = settings.paths
        self._login = find_login(settings.registry_auth, url)
        self._lock = threading.Lock()

    @functools.cached_property
    def key(self) -> "SigningKey":
        return SigningKey(self._paths)

    def renew(self, challenges: list[str], refused: str | None) -> bool:
        """Answers a challenge. Returns whether there is now a header other than `refused`."""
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
            reply = msgspec.json.decode(response.read(MIB), type=_TokenReply)
            if token := reply.token or reply.access_token:
                return token
        raise StokerError(f"{self._url} gave no token. Check that the address is a registry's.")

    def _token_url(self, challenge: dict[str, str]) -> str:
        realm = challenge.get("realm", "")
        self._check_realm(realm)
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

    def _check_realm(self, realm: str) -> None:
        """Refuses a foreign realm, by which a registry could get the user's token for another."""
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


class SigningKey:
    """The ed25519 key by which ollama.com knows a user: Ollama's own if there is one."""

    def __init__(self, paths: Paths) -> None:
        path = Path.home() / ".ollama" / _KEY_FILE
        self._private = _read_key(path if path.exists() else _own_key_file(paths))
        public = self._private.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
        self.public = public.decode()

    def authorization(self, url: str) -> str:
        """Returns the Authorization header that signs a GET."""
        signature = self._private.sign(f"GET,{url},{_EMPTY_BODY}".encode())
        return f"{self.public.split()[1]}:{base64.b64encode(signature).decode()}"


class _TokenReply(msgspec.Struct):
    token: str | None = None
    access_token: str | None = None


def _is_at(url: str, host: str | None) -> bool:
    """Returns whether the address has this host and port."""
    with suppress(ValueError):
        return bool(host) and origin(url) == origin(f"{urlsplit(url).scheme}://{host}")
    return False


def _own_key_file(paths: Paths) -> Path:
    path = paths.data / _KEY_FILE
    with locked(path.with_suffix(".lock")):
        if not path.exists():
            key, plain = Ed25519PrivateKey.generate(), serialization.NoEncryption()
            write_atomically(path, key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, plain))
    return path


def _read_key(path: Path) -> Ed25519PrivateKey:
    text = read_text(path, _MAX_KEY_BYTES).encode()
    is_openssh = b"BEGIN OPENSSH" in text
    load = serialization.load_ssh_private_key if is_openssh else serialization.load_pem_private_key
    try:
        key = load(text, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise StokerError(
            f"{path} is not an ed25519 key without a passphrase. Restore it, or move it away to "
            "have a new key made."
        )
    return key
