"""A local stand-in for GitHub's releases API, laid out as llama.cpp publishes."""

import contextlib
import hashlib
import io
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.engines import server_script


def tarball(files, links=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as tar:
        for name, target in dict(links).items():
            info = tarfile.TarInfo(name)
            info.type, info.linkname = tarfile.SYMTYPE, target
            tar.addfile(info)
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size, info.mode = len(data), 0o755
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


class Releases:
    def __init__(self, url):
        self.url = url
        self.bodies = {}
        self.requested = []

    def publish(self, tag, platforms, extra=None):
        """A prerelease with a stand-in engine for each platform, and the stable release for it."""
        files = {
            f"llama-{tag}-bin-{platform}.tar.gz": tarball(
                {f"llama-{tag}/llama-server": server_script(build=tag[1:], **traits).encode()}
            )
            for platform, traits in platforms.items()
        }
        self.release(tag, files | (extra or {}))
        self.bodies["/releases/latest"] = self.release(
            "v1.0.0", {"nightly-tag.txt": f"{tag}\n".encode()}
        )

    def release(self, tag, files):
        self.bodies |= {f"/download/{name}": data for name, data in files.items()}
        assets = [
            {
                "name": name,
                "size": len(data),
                "digest": f"sha256:{hashlib.sha256(data).hexdigest()}",
                "browser_download_url": f"{self.url}/download/{name}",
            }
            for name, data in files.items()
        ]
        body = json.dumps({"tag_name": tag, "assets": assets}).encode()
        self.bodies[f"/releases/tags/{tag}"] = body
        return body


@contextlib.contextmanager
def release_server(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            releases.requested.append(self.path)
            body = releases.bodies.get(self.path.partition("?")[0])
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            self.wfile.write(body or b"")

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        releases = Releases(f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("STOKER_RELEASES_URL", f"{releases.url}/releases")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield releases
        finally:
            server.shutdown()
