"""A token server for Docker's registry, which knows users by Ollama's signature or by password."""

import base64
import datetime
import hashlib
import json
import time
from dataclasses import dataclass, field
from urllib.parse import parse_qs, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature

SERVICE = ISSUER = "stoker-tests"
_EMPTY_BODY = base64.b64encode(hashlib.sha256(b"").hexdigest().encode()).decode()


def self_signed():
    """A key, and its certificate for the name localhost."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "localhost")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.BasicConstraints(True, None), critical=True)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False)
    return key, builder.sign(key, hashes.SHA256())


def _encode(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


@dataclass
class Tokens:
    """Anyone may pull and push, unless `users` lists who may."""

    users: list | None = None
    """Public keys, as `ssh-ed25519 AAAA...`, and logins, as `USER:PASSWORD`."""
    asked_by: list = field(default_factory=list)
    issued: list = field(default_factory=list)
    expired: set = field(default_factory=set)

    def __post_init__(self):
        self._key, self.certificate = self_signed()

    def expire(self):
        self.expired.update(self.issued)

    def as_of_now(self, authorization):
        """Tests do not wait: a token that has run out is swapped for one that did long ago."""
        has_run_out = authorization.removeprefix("Bearer ") in self.expired
        return f"Bearer {self.sign([], time.time() - 3600)}" if has_run_out else authorization

    def answer(self, handler):
        url = f"http://{handler.headers['Host']}{handler.path}"
        self.asked_by.append(user := _user(handler.headers["Authorization"], url))
        scopes = parse_qs(urlsplit(url).query).get("scope", [])
        is_allowed = self.users is None or user in self.users
        self.issued.append(token := self.sign(scopes if is_allowed else [], time.time() + 3600))
        handler.reply(200, json.dumps({"token": token}).encode())

    def sign(self, scopes, until):
        certificate = base64.b64encode(self.certificate.public_bytes(serialization.Encoding.DER))
        access = [
            {"type": kind, "name": name, "actions": actions.split(",")}
            for kind, name, actions in (scope.split(":") for scope in scopes)
        ]
        header = {"typ": "JWT", "alg": "ES256", "x5c": [certificate.decode()]}
        claims = {"iss": ISSUER, "aud": SERVICE, "exp": int(until), "nbf": 0, "access": access}
        text = ".".join(_encode(json.dumps(part).encode()) for part in (header, claims))
        numbers = decode_dss_signature(self._key.sign(text.encode(), ec.ECDSA(hashes.SHA256())))
        return f"{text}.{_encode(b''.join(number.to_bytes(32) for number in numbers))}"


def _user(authorization, url):
    """Raises if a signature is wrong."""
    if not authorization:
        return None
    if authorization.startswith("Basic "):
        return base64.b64decode(authorization.removeprefix("Basic ")).decode()
    key, signature = authorization.split(":")
    public = serialization.load_ssh_public_key(f"ssh-ed25519 {key}".encode())
    public.verify(base64.b64decode(signature), f"GET,{url},{_EMPTY_BODY}".encode())
    return f"ssh-ed25519 {key}"
