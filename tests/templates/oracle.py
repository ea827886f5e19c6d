"""Real Ollama's renderings. `python -m tests.templates.oracle MODEL.gguf` records them again."""

import contextlib
import hashlib
import json
import sys
import tempfile
from pathlib import Path

from tests.support.ollama import real_ollama
from tests.templates.cases import HERE, cases, suited

RECORDED = HERE / "recorded.json"


class Oracle:
    """Each template is a variant of one model, so the weights are loaded once."""

    def __init__(self, server, weights):
        self._server, self._source = server, None
        data = Path(weights).read_bytes()
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        assert server.call(f"/api/blobs/{digest}", data).status == 201
        assert self._create(model="base", files={"base.gguf": digest})

    def _create(self, **fields):
        return self._server.call("/api/create", {**fields, "stream": False}).status == 200

    def _use(self, source):
        if source != self._source:
            created = self._create(model="variant", template=source, **{"from": "base"})
            self._source = source if created else None
        return self._source is not None

    def capabilities(self, source):
        assert self._use(source)
        return self._server.call("/api/show", {"model": "variant"}).json["capabilities"]

    def rendered(self, source, request):
        """None if it fails."""
        if not self._use(source):
            return None
        fixed = {"model": "variant", "stream": False, "truncate": False, "_debug_render_only": True}
        route = "/api/chat" if "messages" in request else "/api/generate"
        reply = self._server.call(route, suited(source, request) | fixed)
        if reply.status == 200:
            return reply.json["_debug_info"]["rendered_template"]
        assert "template" in reply.text, reply.text
        return None


@contextlib.contextmanager
def consulting(weights):
    with tempfile.TemporaryDirectory() as store, real_ollama(store) as server:
        yield Oracle(server, weights)


if __name__ == "__main__":
    with consulting(sys.argv[1]) as oracle:
        found = {name: oracle.rendered(*case) for name, case in cases().items()}
    RECORDED.write_text(json.dumps(found, indent=0, ensure_ascii=False) + "\n", "utf-8")
