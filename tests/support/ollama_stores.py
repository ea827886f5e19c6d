"""Ollama's model folder, laid out by hand in either of its layouts."""

import json
import os

from tests.support.ggufs import model
from tests.support.hub import sha256

MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
MANIFEST_LIST = "application/vnd.ollama.manifest.list.v2+json"


class OllamaFolder:
    def __init__(self, root):
        self.root = root

    def blob_path(self, data):
        return self.root / "blobs" / f"sha256-{sha256(data)}"

    def blob(self, data):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.blob_path(data).parent.mkdir(parents=True, exist_ok=True)
        self.blob_path(data).write_bytes(data)
        return {"digest": f"sha256:{sha256(data)}", "size": len(data)}

    def manifest(self, *layers, config=None):
        """Each layer is the last word of its media type, and its bytes or its JSON."""
        document = {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": {
                "mediaType": "application/vnd.docker.container.image.v1+json",
                **self.blob(config or {"model_format": "gguf"}),
            },
            "layers": [
                {"mediaType": f"application/vnd.ollama.image.{kind}", **self.blob(data)}
                for kind, data in layers
            ],
        }
        return json.dumps(document).encode()

    def manifest_list(self, **runners):
        entries = [
            {"mediaType": MANIFEST, "digest": self.blob(manifest)["digest"], "runner": runner}
            for runner, manifest in runners.items()
        ]
        document = {"schemaVersion": 2, "mediaType": MANIFEST_LIST, "manifests": entries}
        return json.dumps(document).encode()

    def name(self, path, manifest=None, layout="old"):
        """`path` is [[HOST/]NAMESPACE/]MODEL/TAG, and `layout` is old, link or copy."""
        manifest = self.manifest(("model", model())) if manifest is None else manifest
        defaults = ["registry.ollama.ai" if layout == "old" else "ollama.com", "library"]
        parts = defaults[: 3 - path.count("/")] + path.split("/")
        file = self.root.joinpath("manifests" if layout == "old" else "manifests-v2", *parts)
        file.parent.mkdir(parents=True, exist_ok=True)
        if layout == "link":
            self.blob(manifest)
            file.symlink_to(os.path.relpath(self.blob_path(manifest), file.parent))
        else:
            file.write_bytes(manifest)
        return file


def snapshot(root):
    """Every name under `root` with all that a write, a link or a lock file would change."""

    def state(path):
        status = path.lstat()
        content = sha256(path.read_bytes()) if path.is_file() else None
        return content, status.st_mode, status.st_nlink, status.st_mtime_ns, status.st_ctime_ns

    return {path: state(path) for path in (root, *root.rglob("*"))}
