"""Converting in tests, and looking at the result with gguf-py and with the real engine."""

import contextlib
import hashlib
import json
import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections import defaultdict
from pathlib import Path

import gguf

from stoker.convert import convert
from stoker.notes import ignore_progress
from tests.support.vocabularies import CORPUS

REFERENCE = Path(__file__).parents[1] / "convert" / "reference.json"
TEXTS = [
    CORPUS,
    "we'll turn 12345678 times,\tthen   REST\r\n\r\n🦙 née 世界",
    "HelloWorld's 2048/1234567",
]
QUERIES = ["How many people live in Berlin?", "who wrote {document} Hamlet"]
DOCUMENTS = [
    "Berlin had a population of 3,520,031 registered inhabitants in 891.82 square kilometers.",
    "Berlin is well known for its museums and cafés.",
    "Hamlet is a tragedy written by William Shakespeare around 1600.",
]


def converted(folder, quantization="F16"):
    return convert(folder, folder.with_name(f"{folder.name}-gguf"), quantization, ignore_progress)


def metadata(path):
    fields = gguf.GGUFReader(path).fields
    return {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}


def metadata_summary(path):
    """Each value with its GGUF type; long arrays as digests."""
    summary = {}
    for key, field in gguf.GGUFReader(path).fields.items():
        text = json.dumps(field.contents())
        shown = text if len(text) < 100 else _digest(text.encode())
        summary[key] = f"{field.types[-1].name} {shown}"
    return summary


def tensor_summary(path):
    """For each kind of tensor: its shape, its type in each layer, and a digest of all its bytes."""
    kinds = defaultdict(list)
    for tensor in sorted(gguf.GGUFReader(path).tensors, key=lambda tensor: tensor.name):
        kinds[re.sub(r"^blk\.\d+\.", "", tensor.name)].append(tensor)
    summary = {}
    for kind, tensors in kinds.items():
        # This one is computed, so its last bits depend on the arithmetic used.
        computed = kind == "rope_freqs.weight"
        data = b"".join((t.data.astype("f2") if computed else t.data).tobytes() for t in tensors)
        types = [tensor.tensor_type.name for tensor in tensors]
        shape = "x".join(map(str, tensors[0].shape))
        summary[kind] = f"{shape} {','.join(types if len(set(types)) > 1 else types[:1])} "
        summary[kind] += _digest(data)
    return summary


def _digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


@contextlib.contextmanager
def engine(model, *flags):
    """The embedded engine by itself. Yields a function that posts JSON to one of its routes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route, **body):
        with direct.open(f"http://127.0.0.1:{port}{route}", json.dumps(body).encode()) as reply:
            return json.load(reply)

    command = [sys.executable, "-m", "stoker.engine.embedded", "-m", model, "-t", 1, "--port", port]
    log = model.with_suffix(".log")
    with log.open("w") as output:
        process = subprocess.Popen(map(str, [*command, *flags]), stdout=output, stderr=output)
    try:
        while True:
            assert process.poll() is None, log.read_text()
            with contextlib.suppress(OSError):
                post("/tokenize", content="")
                break
            time.sleep(0.05)
        yield post
    finally:
        process.kill()
        process.wait()
