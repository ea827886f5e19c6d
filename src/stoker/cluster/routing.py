"""Chooses the node for a request, from the nodes' load and where its conversation is cached.

It has no I/O and no clock. A conversation is recognised by hashes of its messages as the client
sent them, in any dialect, and a wrong guess costs only time. Nothing here refuses a request, since
its node checks it.
"""

from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import xxhash

from stoker.errors import StokerError
from stoker.inference import limits
from stoker.models.names import parse_name
from stoker.server.ollama.requests import decode
from stoker.settings import parse_duration

_REMEMBERED = 200_000
_SMALLEST_BLOCK = 64
_BLOCKS_IN_A_PREFIX = 16
# Clients change the last message: they retry it, edit it, or take back what they added to it.
_MARKS_KEPT = 2
THE_ONE_MODEL = ""
"""The key of the model of `cluster -m`, which answers to every name."""
_LOADING_ROUTES = ("/api/chat", "/api/generate")
_GENERATING_ROUTES = (
    *("/completions", "/completion", "/responses", "/messages", "/infill"),
    *_LOADING_ROUTES,
)
_INSTRUCTING_ROLES = ("system", "developer")


class NodeLoad(NamedTuple):
    """A node, as one request sees it."""

    name: str
    has_model: bool
    is_loaded: bool
    slots: int
    running: int
    """Requests for this model, those that wait included."""
    all_running: int
    last_cold_request: int
    """When it last got a request that was warm nowhere: larger is later."""


@dataclass(frozen=True)
class RoutingKey:
    """What routing needs to know of a request."""

    model: str
    marks: list[int]
    """A hash of each prefix of the prompt, shortest first."""
    unloads: bool = False


class Affinity:
    """Remembers which node served each recent prompt."""

    def __init__(self, size: int = _REMEMBERED) -> None:
        self._size = size
        self._nodes = OrderedDict[int, str]()

    def find(self, marks: Sequence[int]) -> str | None:
        """Returns the node of the longest earlier prompt that this one continues."""
        return next((self._nodes[mark] for mark in reversed(marks) if mark in self._nodes), None)

    def remember(self, marks: Sequence[int], node: str) -> None:
        for mark in marks[-_MARKS_KEPT:]:
            self._nodes[mark] = node
            self._nodes.move_to_end(mark)
        while len(self._nodes) > self._size:
            self._nodes.popitem(last=False)


def choose(
    candidates: Sequence[NodeLoad], warm: str | None, tried: Container[str] = ()
) -> str | None:
    """Returns the best node not yet tried. If none has the model, any of them may say so."""
    able = [node for node in candidates if node.has_model] or candidates

    def cost(node: NodeLoad) -> tuple[int, ...]:
        turns_to_wait = node.running // node.slots
        return (
            turns_to_wait,
            not node.is_loaded,
            node.name != warm,
            node.all_running,
            node.last_cold_request,
        )

    best = min((node for node in able if node.name not in tried), key=cost, default=None)
    return best.name if best else None


def read_routing_key(
    route: str, data: bytes, model: str | None, owner: str, *, is_pinned: bool
) -> RoutingKey:
    """`model` is the one that the URL names. A pinned cluster has one model for all names."""
    body, pieces = _Body(), []
    with suppress(StokerError, RecursionError):
        body, _ = decode(data, _Body)
        pieces = list(_pieces(body)) if route.endswith(_GENERATING_ROUTES) else []
    key = THE_ONE_MODEL if is_pinned else model_key(body.model or body.name or model)
    is_empty = route.endswith(_LOADING_ROUTES) and not (body.messages or body.prompt)
    marks = _marks_of(f"{owner} {key}".encode(), pieces)
    return RoutingKey(key, marks, unloads=is_empty and _is_zero(body.keep_alive))


def model_key(name: object) -> str:
    """Returns one key for all spellings of a stored name."""
    with suppress(StokerError):
        return str(parse_name(name)).lower() if isinstance(name, str) else ""
    return ""


def blocks_of(text: bytes) -> Iterator[bytes]:
    """Yields the whole blocks of a raw prompt. They grow, so that a long one has few."""
    start = 0
    while (end := start + max(start // _BLOCKS_IN_A_PREFIX, _SMALLEST_BLOCK)) <= len(text):
        yield text[start:end]
        start = end


class _Body(msgspec.Struct):
    model: Any = None
    name: Any = None
    keep_alive: Any = None
    system: Any = None
    instructions: Any = None
    messages: Any = None
    input: Any = None
    context: Any = None
    input_prefix: Any = None
    prompt: Any = None


def _marks_of(scope: bytes, pieces: Iterable[bytes]) -> list[int]:
    """Returns for each piece a hash of `scope` and all pieces up to it."""
    mark = xxhash.xxh3_64_intdigest(scope)
    return [mark := xxhash.xxh3_64_intdigest(piece, mark) for piece in pieces]


def _pieces(body: _Body) -> Iterator[bytes]:
    """Instructions are no piece of their own, or all who share them would crowd on one node."""
    opening = _text([body.system, body.instructions])
    messages = body.messages or body.input
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, list):
        tokens = msgspec.json.encode(body.context) if body.context else b""
        for block in blocks_of(tokens + _text([body.input_prefix, body.prompt])):
            yield opening + block
            opening = b""
        return
    waiting = [opening]
    for message in messages[: limits.MESSAGES]:
        waiting.append(_text(message))
        if not (isinstance(message, dict) and message.get("role") in _INSTRUCTING_ROLES):
            yield b"\0".join(waiting)
            waiting.clear()


def _text(content: object) -> bytes:
    """Returns the content without what clients move from turn to turn, such as `cache_control`."""
    match content:
        case None:
            return b""
        case str():
            return content.encode(errors="replace")
        case [int(), *_]:
            return msgspec.json.encode(content)
        case list():
            return b"".join(map(_text, content[: limits.MESSAGES]))
        case {"text": inner} | {"content": inner}:
            return _text(inner)
        case dict():
            return msgspec.json.encode({**content, "cache_control": None})
    return b""


def _is_zero(keep_alive: object) -> bool:
    with suppress(ValueError):
        return (parse_duration(keep_alive) if isinstance(keep_alive, str) else keep_alive) == 0
    return False
