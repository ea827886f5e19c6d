"""A Hugging Face Hub on loopback, its file host on another port, and its cache on disk."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tests.support.ggufs import write_files

_TREE_PAGE = 2


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def _git_hash(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _is_large(path):
    return path.endswith((".gguf", ".safetensors"))


def _sizes(data):
    return {"size": len(data), "pointerSize": 130}


def _commit(files):
    return _git_hash(repr({path: sha256(data) for path, data in files.items()}).encode())


@dataclass
class Request:
    path: str
    headers: dict


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.owner.requests.append(Request(self.path, dict(self.headers)))
        with suppress(ConnectionError):
            self.server.owner.answer(self)

    do_HEAD = do_POST = do_PATCH = do_PUT = do_GET  # noqa: N815 - http.server's names

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def serving(owner, tls=None):
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.owner = owner
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    owner.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield owner
    finally:
        server.shutdown()
        server.server_close()


@dataclass
class FileHost:
    """Serves `files` with ranges. Each request takes the next of `faults`, if one is left."""

    files: dict = field(default_factory=dict)
    faults: list = field(default_factory=list)
    requests: list = field(default_factory=list)
    stalled: threading.Event = field(default_factory=threading.Event)
    resume: threading.Event = field(default_factory=threading.Event)
    url: str = ""

    def answer(self, handler):
        fault = self.faults.pop(0) if self.faults else None
        data = self.files.get(urlsplit(handler.path).path.lstrip("/"))
        if isinstance(fault, int) or data is None:
            return handler.reply(fault or 404)
        if isinstance(data, str):
            return handler.reply(302, headers={"Location": data})
        start, end, status, headers = 0, len(data), 200, {}
        if (wanted := handler.headers["Range"]) and fault != "no-ranges":
            first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", wanted).groups()
            start, end, status = int(first), min(int(last or end) + 1, end), 206
            if start >= len(data):
                return handler.reply(416)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        body = data[start : end - 1] + b"?" if fault == "corrupt" else data[start:end]
        sent = len(body) // 2 if fault in ("cut", "stall") else len(body)
        handler.reply(status, body[:sent], {**headers, "Content-Length": len(body)})
        if fault == "stall":
            self.stalled.set()
            self.resume.wait(60)
            handler.wfile.write(body[sent:])
        return None


@dataclass
class Repository:
    branches: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)
    access: str = "public"


@dataclass
class Hub:
    cdn: FileHost
    repositories: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)
    token: str = "hf_right"
    is_mirror: bool = False
    """A mirror lists a repository's files without their sizes and hashes."""
    url: str = ""

    def push(self, name, files, *, branch="main", access="public"):
        repository = self.repositories.setdefault(name.lower(), Repository(access=access))
        commit = repository.branches[branch] = _commit(files)
        repository.commits[commit] = files
        self.cdn.files |= {sha256(data): data for data in files.values()}
        return commit

    @property
    def downloaded(self):
        """Each file, as often as its start was asked for."""
        starts = (r for r in self.requests if re.match(r"bytes=0-|$", r.headers.get("Range", "")))
        paths = (request.path for request in starts if "/resolve/" in request.path)
        return [unquote(path.split("/", 5)[5]) for path in paths]

    def answer(self, handler):
        url = urlsplit(handler.path)
        name, route, revision, path = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", url.path
        ).groups()
        repository = self.repositories.get(name.lower())
        if refusal := self._refusal(repository, route, handler.headers["Authorization"]):
            return handler.reply(*refusal)
        commit = repository.branches.get(unquote(revision or "main"), revision)
        if (files := repository.commits.get(commit)) is None:
            return handler.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if route == "resolve":
            return self._file(handler, unquote(path), files[unquote(path)])
        if route == "tree":
            return self._tree(handler, url, files)
        has_blobs = "blobs" in parse_qs(url.query) and not self.is_mirror
        siblings = [_sibling(path, data, has_blobs) for path, data in files.items()]
        info = {"id": name, "sha": commit, "siblings": siblings}
        return handler.reply(200, json.dumps(info).encode())

    def _refusal(self, repository, route, authorization):
        is_known = authorization == f"Bearer {self.token}"
        if authorization and not is_known:
            return 401, b"", {"X-Error-Message": "Invalid credentials in Authorization header"}
        if repository is None and is_known:
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        if repository is None or (repository.access == "private" and not is_known):
            return 401, b"", {"X-Error-Message": "Invalid username or password."}
        if repository.access == "gated" and route == "resolve" and not is_known:
            return 401, b"", {"X-Error-Code": "GatedRepo"}
        return None

    def _file(self, handler, path, data):
        if _is_large(path):
            location = f"{self.cdn.url}/{sha256(data)}?Signature=secret&name={quote(path)}"
            return handler.reply(302, headers={"Location": location})
        return handler.reply(200, data)

    def _tree(self, handler, url, files):
        start = int(parse_qs(url.query).get("cursor", ["0"])[0])
        entries = [{"type": "directory", "path": "folder", "oid": "0" * 40, "size": 0}] + [
            {"type": "file", "path": path, "size": len(data), "oid": _git_hash(data)}
            | ({"lfs": {"oid": sha256(data), **_sizes(data)}} if _is_large(path) else {})
            for path, data in files.items()
        ]
        end = start + _TREE_PAGE
        link = {"Link": f'<{self.url}{url.path}?recursive=true&cursor={end}>; rel="next"'}
        body = json.dumps(entries[start:end]).encode()
        return handler.reply(200, body, link if end < len(entries) else {})


def _sibling(path, data, has_blobs):
    sibling = {"rfilename": path}
    if has_blobs:
        sibling |= {"size": len(data), "blobId": _git_hash(data)}
        if _is_large(path):
            sibling["lfs"] = {"sha256": sha256(data), **_sizes(data)}
    return sibling


def fill_cache(cache, name, files, *, commit=None, is_main=True, links=True):
    """Lays files out as huggingface_hub does; without `links`, as it does on Windows."""
    folder = cache / f"models--{name.replace('/', '--')}"
    snapshot = folder / "snapshots" / (commit or _commit(files))
    if is_main:
        write_files(folder, {"refs/main": snapshot.name.encode()})
    for path, data in files.items():
        [entry] = write_files(snapshot, {path: data})
        if links:
            blob = folder / "blobs" / (sha256(data) if _is_large(path) else _git_hash(data))
            blob.parent.mkdir(exist_ok=True)
            entry.replace(blob)
            entry.symlink_to(os.path.relpath(blob, entry.parent))
    return snapshot


def contents(folder):
    """Everything about a folder that its owner would see change."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {p: (sha256(p.read_bytes()), p.stat().st_mode, p.stat().st_mtime_ns) for p in files}
