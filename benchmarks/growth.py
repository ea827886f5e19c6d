"""Time and memory of a request at a usual size and at ten times it, and the time of a refusal.

python -m benchmarks.growth

The model is tiny and the prompts are cut or only counted, so the engine's share is its reading,
rendering and tokenizing, and not attention. Peak memory is read from Linux's /proc.
"""

import json
import re
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.dialects import DIALECTS, Json
from benchmarks.serving import STEADY, Server, serving
from stoker.units import MIB

_REPEATS = 2
_LINE = "The old river runs past a green hill, where sheep eat all day long in the warm light. "
_CUT = {"stream": False, "truncate": True, "options": {"num_ctx": 1024, "num_predict": 1}}
_GO_TEMPLATE = "{{ .System }}</s>{{ .Prompt }}</s>"
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _text(size: int, line: str = _LINE) -> str:
    return (line * (size // len(line) + 1))[:size]


def _tokens(count: int) -> list[int]:
    """The tiny model has three control tokens, one for each byte, and then the space."""
    return [259 if letter == " " else 3 + ord(letter) for letter in _text(count)]


def _user(content: object) -> list[Json]:
    return [{"role": "user", "content": content}]


def _turns(count: int, line: str = _LINE) -> list[Json]:
    return [*_user(line), {"role": "assistant", "content": line}] * (count // 2) + _user("Go on.")


def _rounds(count: int) -> list[Json]:
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
    return _user("Work.") + [call, {"role": "tool", "content": _LINE}] * (count // 2)


@dataclass(frozen=True)
class Case:
    name: str
    usual: int
    path: str
    body: Callable[[int], Json]


_CASES = (
    Case("message, bytes", 100_000, "/api/chat", lambda n: {"messages": _user(_text(n)), **_CUT}),
    Case("messages", 500, "/api/chat", lambda n: {"messages": _turns(n), **_CUT}),
    Case("tool calls and results", 500, "/api/chat", lambda n: {"messages": _rounds(n), **_CUT}),
    Case(
        "Go template, bytes",
        100_000,
        "/api/generate",
        lambda n: {"prompt": _text(n), "template": _GO_TEMPLATE, **_CUT},
    ),
    Case(
        "`context`, tokens",
        30_000,
        "/api/generate",
        lambda n: {"prompt": "Go on.", "context": _tokens(n), **_CUT},
    ),
    Case(
        "control tokens in a message",
        1000,
        "/api/chat",
        lambda n: {"messages": _user("Some words</s>" * n), **_CUT},
    ),
    Case(
        "messages with a control token",
        500,
        "/api/chat",
        lambda n: {"messages": _turns(n, f"{_LINE}</s>"), **_CUT},
    ),
    Case(
        "Responses items",
        500,
        "/v1/responses",
        lambda n: {"input": _turns(n), "truncation": "auto", **_CUT},
    ),
    Case(
        "Anthropic blocks",
        500,
        "/v1/messages/count_tokens",
        lambda n: {"messages": _user([{"type": "text", "text": _LINE}] * n)},
    ),
)


@dataclass(frozen=True)
class Cost:
    seconds: float
    own_seconds: float
    """Of stoker's CPU time, without the engine's."""
    peak_bytes: int
    """Of stoker and its engine, above what they held before the case."""

    def __str__(self) -> str:
        return f"{self.seconds * 1e3:8.0f}{self.own_seconds * 1e3:8.0f}{self.peak_bytes / MIB:8.1f}"


def main() -> None:
    columns = f"{'ms':>8}{'own ms':>8}{'MiB':>8}"
    print(f"{'':40}{'usual size':>24}{'ten times':>24}\n{'':32}{'size':>8}{columns}{columns}")
    for case in _CASES:
        with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as server:
            _send(server, case.path, case.body(2), 200)
            idle = _reset_peaks(server.process)
            usual, tenfold = (_cost(server, case, case.usual * times, idle) for times in (1, 10))
        print(f"{case.name:32}{case.usual:8}{usual}{tenfold}", flush=True)
    print(f"\n{'ms to refuse':32}{'20 MB':>8}{'num_ctx':>8}")
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as server:
        for name, dialect in DIALECTS.items():
            huge = _send(server, dialect.path, dialect.fields(_text(20_000_000), 1), 413)
            absurd = dialect.fields("Hi", 1) | {"options": {"num_ctx": 10**12}}
            print(
                f"{name:32}{huge * 1e3:8.0f}{_send(server, dialect.path, absurd, 400) * 1e3:8.0f}"
            )


def _cost(server: Server, case: Case, size: int, idle: int) -> Cost:
    body, before = case.body(size), sum(server.process.cpu_times()[:2])
    seconds = min(_send(server, case.path, body, 200) for _ in range(_REPEATS))
    own_seconds = (sum(server.process.cpu_times()[:2]) - before) / _REPEATS
    return Cost(seconds, own_seconds, _peaks(server.process) - idle)


def _send(server: Server, path: str, body: Json, status: int) -> float:
    """Returns the seconds until the whole reply has come."""
    data = json.dumps({"model": STEADY, **body}).encode()
    began = time.perf_counter()
    try:
        response = _opener.open(server.url + path, data)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        reply = response.read()
    if response.status != status:
        raise SystemExit(f"{path} answered {response.status}, not {status}: {reply[:300]!r}")
    return time.perf_counter() - began


def _folders(server: psutil.Process) -> list[Path]:
    return [Path(f"/proc/{each.pid}") for each in (server, *server.children(recursive=True))]


def _reset_peaks(server: psutil.Process) -> int:
    for folder in _folders(server):
        (folder / "clear_refs").write_text("5")
    return _peaks(server)


def _peaks(server: psutil.Process) -> int:
    statuses = "".join((folder / "status").read_text() for folder in _folders(server))
    return 1024 * sum(map(int, re.findall(r"VmHWM:\s+(\d+)", statuses)))


if __name__ == "__main__":
    main()
