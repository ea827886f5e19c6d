"""The time in which a request that is far past a limit is refused, sending included.

python -m benchmarks.refusals
"""

import base64
import gzip
import json
import struct
import tempfile
import time
from collections.abc import Callable
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.serving import STEADY, serving
from stoker.inference import limits

_ROOM = limits.BODY_BYTES - 1000
_REPEATS = 2


def _chat(field: str, value: bytes) -> bytes:
    start = json.dumps({"model": STEADY, "messages": [{"role": "user", "content": "Hi"}]})
    return f'{start[:-1]}, "{field}": '.encode() + value + b"}"


def _array(item: bytes, size: int = _ROOM) -> bytes:
    return _chat("extra", b"[" + item * (size // len(item)) + b"0]")


def _with_images(count: int, size: int) -> bytes:
    png = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 8, 8) + bytes(size)
    data = base64.b64encode(png).decode()
    parts = [{"type": "image_url", "image_url": data}] * count
    return json.dumps({"model": STEADY, "messages": [{"role": "user", "content": parts}]}).encode()


def _doubling_schema() -> bytes:
    steps = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    schema = {"$ref": "#/$defs/d0", "$defs": steps}
    return _chat("json_schema", json.dumps(schema).encode())


def _many_keys() -> bytes:
    keys = b",".join(b'"%x":0' % n for n in range(limits.JSON_KEYS - 10))
    return _chat("extra", b"{" + keys + b"}")


_CASES: dict[str, Callable[[], bytes]] = {
    "512 MiB, compressed": lambda: gzip.compress(bytes(2**29), 1),
    "100 MiB of nesting": lambda: _chat("extra", b"[" * _ROOM),
    "100 MiB of arrays": lambda: _array(b"[],"),
    "100 MiB of numbers": lambda: _array(b"0,"),
    "100 MiB of strings": lambda: _array(b'"' + b"[" * 25 + b'",'),
    "a million keys": _many_keys,
    "100,000 images": lambda: _with_images(100_000, 0),
    "a 70 MiB image": lambda: _with_images(1, 70 * 2**20),
    "a schema that doubles 40 times": _doubling_schema,
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as server:
        for name, make in _CASES.items():
            body = make()
            seconds, reply = min(_refuse(server.url, body) for _ in range(_REPEATS))
            print(f"{name:32}{seconds * 1e3:6.0f} ms  {reply}", flush=True)


def _refuse(url: str, body: bytes) -> tuple[float, str]:
    headers = {"Content-Encoding": "gzip"} if body.startswith(b"\x1f\x8b") else {}
    connection, began = HTTPConnection(url.removeprefix("http://")), time.perf_counter()
    connection.request("POST", "/v1/chat/completions", body, headers)
    with connection.getresponse() as response:
        reply = response.read().decode()
    connection.close()
    if "limit" not in reply or response.status not in (400, 413):
        raise SystemExit(f"The answer was no refusal: {response.status} {reply[:300]}")
    return time.perf_counter() - began, json.loads(reply)["error"]["message"]


if __name__ == "__main__":
    main()
