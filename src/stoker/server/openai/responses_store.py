"""Keeps responses in memory, so that later requests can refer to them.

Each owner's conversations form a tree of items, in which an item points to the one before it.
Conversations that begin alike share their beginning, so a long one takes linear space whether its
client names the last response or sends every turn again.
"""

import asyncio
import functools
import itertools
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass

import msgspec
from aiohttp import web

from stoker.engine.protocol import Json
from stoker.inference import limits
from stoker.inference.errors import ApiError, over_limit, typed
from stoker.kvcache import callers
from stoker.kvcache.callers import Caller, label_of
from stoker.kvcache.snapshots import Folder
from stoker.models.model import Model
from stoker.settings import Settings
from stoker.units import MIB, format_bytes

_BUDGET = 256 * MIB
_TIDY_SECONDS = 5
# What Python's objects take beside the JSON, in bytes.
_ITEM_COST, _RESPONSE_COST, _TOPIC_COST = 300, 1200, 150
_REPEATED = ("instructions", "tools")
"""These fields of a response are large, and the same in each turn."""
_WHY_MISSING = "It was not stored, was deleted or has expired, or the server has restarted."


@dataclass(eq=False, slots=True)
class _Item:
    before: "_Item | None"
    json: bytes
    holders: int = 0
    """The items right after it, and the responses that end with it."""

    def with_earlier(self) -> list["_Item"]:
        items: list[_Item] = [self]
        while before := items[-1].before:
            items.append(before)
        return items[::-1]


@dataclass(eq=False, slots=True)
class _Response:
    json: bytes
    """It lacks the fields in `repeated`."""
    repeated: _Item
    last: _Item
    outputs: dict[str, _Item]
    topics: frozenset[str]
    """It is forgotten with any of these, which include those of all that it continues."""
    asked_at: float
    used_at: float

    @property
    def size(self) -> int:
        own = len(self.json) + _RESPONSE_COST
        return own + len(self.topics) * _TOPIC_COST + len(self.outputs) * _ITEM_COST


@dataclass(frozen=True)
class Turn:
    """A request with its whole conversation."""

    caller: Caller
    body: Json
    """Its `input` has the earlier items, and no references."""
    topics: frozenset[str] = frozenset()
    """Those of the responses that it draws on."""


class _Tree:
    """One owner's responses, the least recently used first."""

    def __init__(self) -> None:
        self.responses = OrderedDict[str, _Response]()
        self.response_of_item: dict[str, str] = {}
        self.size = 0
        self._items: dict[tuple[_Item | None, bytes], _Item] = {}

    def add(self, turn: Turn, response: Json, topics: frozenset[str]) -> None:
        last: _Item | None = None
        for given in turn.body["input"]:
            last = self._item(last, given)
        outputs = {}
        for said in response["output"]:
            last = outputs[said["id"]] = self._item(last, _without_logprobs(said))
        if last is None:
            return
        repeated = self._item(None, {name: response[name] for name in _REPEATED})
        last.holders += 1
        repeated.holders += 1
        rest = _encoded(response | dict.fromkeys(_REPEATED))
        stored = _Response(rest, repeated, last, outputs, topics, turn.caller.asked_at, time.time())
        self.responses[response["id"]] = stored
        self.response_of_item |= dict.fromkeys(outputs, response["id"])
        self.size += stored.size

    def use(self, response_id: str) -> _Response | None:
        if stored := self.responses.get(response_id):
            stored.used_at = time.time()
            self.responses.move_to_end(response_id)
        return stored

    def remove(self, response_id: str) -> None:
        stored = self.responses.pop(response_id)
        self.size -= stored.size
        for item_id in stored.outputs:
            del self.response_of_item[item_id]
        self._release(stored.last)
        self._release(stored.repeated)

    def expire(self, oldest: float) -> None:
        expired = itertools.takewhile(lambda e: e[1].used_at < oldest, self.responses.items())
        for response_id, _ in list(expired):
            self.remove(response_id)

    def _item(self, before: _Item | None, value: Json) -> _Item:
        json = _encoded(value)
        if (item := self._items.get((before, json))) is None:
            item = self._items[before, json] = _Item(before, json)
            self.size += len(json) + _ITEM_COST
            if before:
                before.holders += 1
        return item

    def _release(self, item: _Item | None) -> None:
        while item:
            item.holders -= 1
            if item.holders:
                return
            del self._items[item.before, item.json]
            self.size -= len(item.json) + _ITEM_COST
            item = item.before


class ResponseStore:
    """Follows the marks that forgetting leaves for snapshots, which other processes write too."""

    def __init__(self, settings: Settings, budget: int = _BUDGET) -> None:
        self._folder = Folder(settings.paths)
        self._lifetime = settings.cache_expiry
        self._budget = budget
        self._trees: dict[str, _Tree] = {}
        self._marks: dict[str, float] = {}

    @property
    def size(self) -> int:
        return sum(tree.size for tree in self._trees.values())

    async def expand(self, caller: Caller, body: Json) -> Turn:
        """Puts the items that a request refers to into its `input`."""
        previous_id = typed(body.get("previous_response_id", ""), str, "previous_response_id")
        if not previous_id and "input" not in body:
            return Turn(caller, body)
        given = typed(body.get("input", []), str | list[Json], "input")
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        references = {
            n: typed(i.get("id"), str, "input") for n, i in enumerate(items) if _refers(i)
        }
        if not (previous_id or references):
            return Turn(caller, body | {"input": items})

        tree, topics = await self._tree_of(caller), set[str]()
        earlier, found = list[_Item](), dict[int, _Item]()
        if previous_id:
            if not (previous := tree.use(previous_id)):
                code, param = "previous_response_not_found", "previous_response_id"
                raise _missing(400, "Previous response", previous_id, code=code, param=param)
            earlier = previous.last.with_earlier()
            topics |= previous.topics
        for place, item_id in references.items():
            if not (source := tree.use(tree.response_of_item.get(item_id, ""))):
                raise _missing(404, "Item", item_id, param="input")
            found[place] = source.outputs[item_id]
            topics |= source.topics
        _require_size([*earlier, *found.values()])
        own = (_decoded(found[n]) if n in found else item for n, item in enumerate(items))
        expanded = body | {"input": [*map(_decoded, earlier), *own]}
        limits.require_sizes(expanded)
        return Turn(caller, expanded, frozenset(topics))

    def keep(self, turn: Turn, response: Json, model: Model | None = None) -> None:
        """Past the budget, the owner who holds the most loses what it has used least recently."""
        caller = turn.caller
        name, weights = (model.listed_name, model.identity) if model else (response["model"], "")
        topics = turn.topics.union(
            callers.covering(name, weights, caller.owner, caller.conversation)
        )
        if not response["store"] or self._folder.has_forgotten(topics, caller.asked_at):
            return
        self._trees.setdefault(caller.owner, _Tree()).add(turn, response, topics)
        while self.size > self._budget:
            largest = max(self._trees.values(), key=lambda tree: tree.size)
            largest.remove(next(iter(largest.responses)))

    async def retrieve(self, caller: Caller, response_id: str) -> Json:
        if not (stored := (await self._tree_of(caller)).use(response_id)):
            raise _missing(404, "Response", response_id)
        return msgspec.json.decode(stored.json, type=Json) | _decoded(stored.repeated)

    async def delete(self, caller: Caller, response_id: str) -> None:
        """Its items stay for as long as a later response continues them."""
        tree = await self._tree_of(caller)
        if response_id not in tree.responses:
            raise _missing(404, "Response", response_id)
        tree.remove(response_id)

    def forget(self, conversation: str, owner: str) -> None:
        """Acts at once, and also where the disk takes no mark."""
        topic = callers.of_conversation(label_of(conversation), owner)
        self._remove_marked({label_of(topic): time.time()})

    async def tidy(self) -> None:
        """Removes what has expired or been forgotten."""
        marks = await asyncio.to_thread(self._folder.marks)
        self._remove_marked(dict(marks.items() - self._marks.items()))
        self._marks = marks
        oldest = time.time() - self._lifetime
        for tree in self._trees.values():
            tree.expire(oldest)

    async def tidying(self, app: web.Application) -> AsyncIterator[None]:
        async def keep_tidy() -> None:
            while True:
                await asyncio.sleep(_TIDY_SECONDS)
                if self.size:
                    await self.tidy()

        task = asyncio.create_task(keep_tidy())
        yield
        task.cancel()

    async def _tree_of(self, caller: Caller) -> _Tree:
        await self.tidy()
        return self._trees.get(caller.owner) or _Tree()

    def _remove_marked(self, marks: dict[str, float]) -> None:
        label = functools.cache(label_of)
        for tree in self._trees.values() if marks else ():
            for response_id, stored in list(tree.responses.items()):
                if any(marks.get(label(topic), 0) >= stored.asked_at for topic in stored.topics):
                    tree.remove(response_id)


STORE = web.AppKey("responses", ResponseStore)
"""A cluster's node has none, since its gateway keeps the responses."""


def _refers(item: Json) -> bool:
    """A reference may leave out its type."""
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)


def _encoded(value: Json) -> bytes:
    """Returns a copy, since msgspec's own bytes keep all the room that they were given."""
    return bytes(memoryview(msgspec.json.encode(value)))


def _decoded(item: _Item) -> Json:
    return msgspec.json.decode(item.json, type=Json)


def _without_logprobs(item: Json) -> Json:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}


def _require_size(items: Iterable[_Item]) -> None:
    """This comes before decoding, since a short request can refer to one item many times."""
    if sum(len(item.json) for item in items) > limits.BODY_BYTES:
        limit = format_bytes(limits.BODY_BYTES)
        raise over_limit("The stored conversation", limit, "Begin a new one.", "input")


def _missing(status: int, subject: str, given: str, **details: str) -> ApiError:
    """It opens with OpenAI's words, which clients match before they send everything again."""
    text = f"{subject} with id '{given[:80]}' not found. {_WHY_MISSING}"
    advice = " Send the whole conversation in `input`." if details else ""
    return ApiError(status, text + advice, label="", type="invalid_request_error", **details)
