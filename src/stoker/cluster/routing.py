"""Which node takes a request. Pure.

Where conversations are warm, told from their text. Pure. A wrong guess costs only time.

What routing needs of a request in any dialect. Its node checks it, so nothing here refuses.
"""

from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import xxhash

from stoker.errors import StokerError
from stoker.models.names import parse_name
from stoker.server import limits
from stoker.server.ollama.lenient import decode
from stoker.settings import parse_duration


class NodeLoad(NamedTuple):
    """A node, as one request sees it."""

    name: str
    has_model: bool
    is_loaded: bool
    slots: int
    running: int
    """Requests for this model, those that wait included."""
    all_running: int
    last_newcomer: int
    """When it last got a request that was warm nowhere: larger is later."""


def choose(
    candidates: Sequence[NodeLoad], warm: str | None, tried: Container[str] = ()
) -> str | None:
    """If none has the model, any may say so in the caller's dialect."""
    able = [node for node in candidates if node.has_model] or candidates

    def cost(node: NodeLoad) -> tuple[int, ...]:
        turns_to_wait = node.running // node.slots
        return (
            turns_to_wait,
            not node.is_loaded,
            node.name != warm,
            node.all_running,
            node.last_newcomer,
        )

    best = min((node for node in able if node.name not in tried), key=cost, default=None)
    return best.name if best else None


_REMEMBERED = 200_000
_SMALLEST_BLOCK = 64
_BLOCKS_IN_A_PREFIX = 16
# Clients change the last message: they retry it, edit it, or take back what they added to it.
_MARKS_KEPT = 2


def marks_of(scope: bytes, pieces: Iterable[bytes]) -> list[int]:
    """For each piece, a checksum of `scope` and all pieces up to it."""
    mark = xxhash.xxh3_64_intdigest(scope)
    return [mark := xxhash.xxh3_64_intdigest(piece, mark) for piece in pieces]


def blocks_of(text: bytes) -> Iterator[bytes]:
    """The whole blocks of a raw prompt. They grow, so that a long one has few."""
    start = 0
    while (end := start + max(start // _BLOCKS_IN_A_PREFIX, _SMALLEST_BLOCK)) <= len(text):
        yield text[start:end]
        start = end


class Affinity:
    def __init__(self, size: int = _REMEMBERED) -> None:
        self._size = size
        self._nodes = OrderedDict[int, str]()

    def find(self, marks: Sequence[int]) -> str | None:
        """The node of the longest earlier prompt that this one continues."""
        return next((self._nodes[mark] for mark in reversed(marks) if mark in self._nodes), None)

    def remember(self, marks: Sequence[int], node: str) -> None:
        for mark in marks[-_MARKS_KEPT:]:
            self._nodes[mark] = node
            self._nodes.move_to_end(mark)
        while len(self._nodes) > self._size:
            self._nodes.popitem(last=False)


THE_ONE_MODEL = ""
_LOADING_ROUTES = ("/api/chat", "/api/generate")
_GENERATING_ROUTES = (
    *("/completions", "/completion", "/responses", "/messages", "/infill"),
    *_LOADING_ROUTES,
)
_INSTRUCTING_ROLES = ("system", "developer")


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


@dataclass(frozen=True)
class RoutingKey:
    model: str
    marks: list[int]
    unloads: bool = False


def model_key(name: object) -> str:
    """The same for all spellings of a stored name."""
    with suppress(StokerError):
        return str(parse_name(name)).lower() if isinstance(name, str) else ""
    return ""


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
    marks = marks_of(f"{owner} {key}".encode(), pieces)
    return RoutingKey(key, marks, unloads=is_empty and _is_zero(body.keep_alive))


def _pieces(body: _Body) -> Iterator[bytes]:
    """ModelfileInstructions are no piece of their own, or all who share them would crowd on one node."""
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
    """Without the labels that clients move from turn to turn, such as `cache_control`."""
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
