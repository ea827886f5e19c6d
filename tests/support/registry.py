"""Debian's docker-registry on loopback, behind a proxy that records requests and injects faults.

    with running_registry(folder) as registry:     # or the fixture `registry`
        name = registry.publish("me/model", {"model": ggufs.model(), "system": b"Be brief."})
        stoker("pull", "--insecure", name)

With `STOKER_REGISTRY=registry.url`, `publish("library/model", ...)` is pulled as `model`.
Real Ollama pulls only from a registry that redirects: set `registry.redirects = True`.
"""

import http.client
import json
import re
import subprocess
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from tests.support.debian import debian_program
from tests.support.hub import serving, sha256
from tests.support.server import wait_until
from tests.support.tokens import ISSUER, SERVICE, Tokens

MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
CONFIG = json.dumps({"model_format": "gguf", "model_family": "llama"}).encode()
_PACKAGE = "docker-registry"
_HOP_BY_HOP = ("connection", "transfer-encoding", "content-length")


def digest(data):
    return f"sha256:{sha256(data)}"


def manifest_of(layers, config=CONFIG):
    """`layers` gives the content of each kind of layer, or a list of contents."""

    def describe(media_type, data):
        return {"mediaType": media_type, "digest": digest(data), "size": len(data)}

    return {
        "schemaVersion": 2,
        "mediaType": MANIFEST_TYPE,
        "config": describe("application/vnd.docker.container.image.v1+json", config),
        "layers": [describe(f"application/vnd.ollama.image.{k}", v) for k, v in _pairs(layers)],
    }


def _pairs(layers):
    return [(k, data) for k, v in layers.items() for data in (v if isinstance(v, list) else [v])]


@dataclass
class Exchange:
    method: str
    path: str
    headers: dict
    moved: int = 0
    """Bytes of a body, in either direction."""


@dataclass
class Proxy:
    """Each request that matches a rule takes that rule's next fault, if one is left."""

    upstream: str = ""
    url: str = ""
    requests: list = field(default_factory=list)
    exchanges: list = field(default_factory=list)
    rules: list = field(default_factory=list)
    stalled: threading.Event = field(default_factory=threading.Event)
    resume: threading.Event = field(default_factory=threading.Event)

    def fail(self, method, pattern, *faults):
        """A fault is None, a status, a function of the handler, or one of the words below.

        `cut` and `stall` come half-way through a body. `corrupt` changes its last byte.
        `no-ranges` ignores Range. `mute` passes the request on and hangs up with no answer.
        """
        self.rules.append((method, pattern, list(faults)))

    def seen(self, method, pattern):
        return [x for x in self.exchanges if x.method == method and re.search(pattern, x.path)]

    def answer(self, handler):
        exchange = Exchange(handler.command, handler.path, dict(handler.headers))
        self.exchanges.append(exchange)
        fault = self._next_fault(exchange)
        if callable(fault):
            return fault(handler)
        if isinstance(fault, int):
            return handler.reply(fault)
        return self.serve(handler, exchange, fault)

    def serve(self, handler, exchange, fault):
        self.relay(handler, exchange, fault, dict(exchange.headers))

    def relay(self, handler, exchange, fault, headers):
        headers["X-Forwarded-Proto"] = urlsplit(self.url).scheme
        if fault == "no-ranges":
            headers.pop("Range", None)
        length = int(handler.headers["Content-Length"] or 0)
        body = handler.rfile.read(length // 2 if fault in ("cut", "stall") else length)
        exchange.moved = len(body)
        if len(body) < length:
            return self._stall() if fault == "stall" else None
        body = _corrupt(body) if fault == "corrupt" else body
        status, answered, data = self.call(exchange.method, exchange.path, body, headers)
        if fault == "mute":
            return None
        data = _corrupt(data) if fault == "corrupt" and not body else data
        sent = len(data) // 2 if fault in ("cut", "stall") else len(data)
        exchange.moved += sent
        kept = {name: value for name, value in answered.items() if name.lower() not in _HOP_BY_HOP}
        length = answered["Content-Length"] or len(data)
        handler.reply(status, data[:sent], {**kept, "Content-Length": length})
        if fault == "stall":
            self._stall()
            handler.wfile.write(data[sent:])
        return None

    def call(self, method, path, body=b"", headers=None):
        with closing(http.client.HTTPConnection(self.upstream)) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.headers, response.read()

    def _stall(self):
        self.stalled.set()
        self.resume.wait(60)

    def _next_fault(self, exchange):
        for method, pattern, faults in self.rules:
            if faults and method == exchange.method and re.search(pattern, exchange.path):
                return faults.pop(0)
        return None


def _corrupt(data):
    return data and data[:-1] + bytes([data[-1] ^ 1])


@dataclass
class Storage(Proxy):
    """The object store that blobs are redirected to, which takes no credentials."""

    registry: "Registry | None" = None

    def serve(self, handler, exchange, fault):
        repository = re.match(r"/v2/(.*)/blobs/", exchange.path)[1]
        self.relay(handler, exchange, fault, exchange.headers | self.registry.pass_for(repository))


@dataclass
class Registry(Proxy):
    tokens: Tokens | None = None
    storage: Storage | None = None
    redirects: bool = False

    @property
    def host(self):
        return urlsplit(self.url).netloc

    def publish(self, name, layers, config=CONFIG):
        """Uploads `NAMESPACE/MODEL[:TAG]` past the proxy, and returns the name with its host."""
        repository, _, tag = name.partition(":")
        for data in (*(data for _, data in _pairs(layers)), config):
            self.put_blob(repository, data)
        self.put_manifest(repository, tag or "latest", manifest_of(layers, config))
        return f"{self.host}/{repository}:{tag or 'latest'}"

    def put_blob(self, repository, data):
        started = self._ask(repository, "POST", f"/v2/{repository}/blobs/uploads/", 202)[0]
        self._ask(repository, "PUT", f"{started['Location']}&digest={digest(data)}", 201, data)

    def put_manifest(self, repository, tag, manifest):
        path, body = f"/v2/{repository}/manifests/{tag}", json.dumps(manifest).encode()
        self._ask(repository, "PUT", path, 201, body, {"Content-Type": manifest["mediaType"]})

    def manifest(self, repository, tag="latest"):
        path = f"/v2/{repository}/manifests/{tag}"
        return self._ask(repository, "GET", path, 200, headers={"Accept": MANIFEST_TYPE})[1]

    def pass_for(self, repository):
        token = self.tokens and self.tokens.sign([f"repository:{repository}:pull,push"], 2**31)
        return {"Authorization": f"Bearer {token}"} if token else {}

    def serve(self, handler, exchange, fault):
        headers = dict(exchange.headers)
        if self.tokens and exchange.path.startswith("/token?"):
            return self.tokens.answer(handler)
        if self.tokens and "Authorization" in headers:
            headers["Authorization"] = self.tokens.as_of_now(headers["Authorization"])
        is_blob = exchange.method == "GET" and "/blobs/sha256:" in exchange.path
        if is_blob and self.redirects and self.call("HEAD", exchange.path, b"", headers)[0] < 300:
            signed = f"{self.storage.url}{exchange.path}?signature={len(self.exchanges)}"
            # Ollama takes a redirect for the object store's only if the host's name differs.
            return handler.reply(
                307, headers={"Location": signed.replace("127.0.0.1", "localhost")}
            )
        return self.relay(handler, exchange, fault, headers)

    def _ask(self, repository, method, path, expected, body=b"", headers=None):
        headers = self.pass_for(repository) | (headers or {})
        status, answered, data = self.call(method, path, body, headers)
        assert status == expected, data
        return answered, data


@contextmanager
def running_registry(folder, tokens=None):
    """With `Tokens()`, the registry takes only requests with a token from its proxy's /token."""
    program = debian_program(_PACKAGE, _PACKAGE)
    folder.mkdir(parents=True, exist_ok=True)
    with serving(Storage()) as storage, serving(Registry(tokens=tokens)) as registry:
        registry.storage, storage.registry = storage, registry
        with (folder / "log").open("wb") as log:
            command = [program, "serve", _configure(folder, registry)]
            process = subprocess.Popen(command, stdout=log, stderr=log, env={})
        with process:
            try:
                listening = re.compile(r"listening on ([\d.:]+)").search
                address = wait_until(lambda: listening((folder / "log").read_text()))[1]
                registry.upstream = storage.upstream = address
                yield registry
            finally:
                registry.resume.set()
                storage.resume.set()
                process.kill()


def _configure(folder, registry):
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": "127.0.0.1:0", "secret": "for tests"},
    }
    if registry.tokens:
        (folder / "root.pem").write_bytes(registry.tokens.certificate.public_bytes(Encoding.PEM))
        token = {"realm": f"{registry.url}/token", "service": SERVICE, "issuer": ISSUER}
        config["auth"] = {"token": {**token, "rootcertbundle": str(folder / "root.pem")}}
    (folder / "config.yml").write_text(json.dumps(config))
    return folder / "config.yml"


@pytest.fixture
def registry(tmp_path):
    with running_registry(tmp_path / "registry") as registry:
        yield registry
