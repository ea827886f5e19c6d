"""The gateway's view of its nodes: a client for each, and the fleet that chooses among them."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Container, Iterator, Mapping

import aiohttp
import msgspec
from yarl import URL

from stoker.cluster.routing import Affinity, NodeLoad, RoutingKey, choose
from stoker.cluster.wire import STATUS_PATH, NodeContact, NodeStatus, Roster
from stoker.errors import StokerError, UnavailableError

log = logging.getLogger("stoker.nodes")

STATUS_SECONDS = 1
SILENCE_SECONDS = 10
_USUAL_SLOTS = 4
# For this long, a model that has answered counts as loaded though no poll says so yet.
_RECENT_SECONDS = 3 * STATUS_SECONDS
_UNKNOWN = NodeStatus(False, frozenset(), {})
_STOPPING = "The cluster is stopping."
# Less than a node keeps an idle connection, so that no request meets one that is closing.
_IDLE_SECONDS = 4


class NodeLostError(UnavailableError):
    pass


class NodeClient:
    def __init__(self, contact: NodeContact, session: aiohttp.ClientSession) -> None:
        self.contact, self.name = contact, contact.name
        self.is_ready = False
        self.last_cold_request = 0
        self._session = session
        self._certificate = aiohttp.Fingerprint(contact.fingerprint)
        self._status = _UNKNOWN
        self._heard = time.monotonic()
        self._running = Counter[str]()
        self._answered: dict[str, float] = {}
        self._calls: set[asyncio.Timeout] = set()
        self._abort_cause = ""

    @property
    def is_idle(self) -> bool:
        return not self._calls

    def load(self, model: str) -> NodeLoad:
        status, running = self._status, self._running.get(model, 0)
        is_loaded = bool(running) or model in status.slots or model in self._answered
        return NodeLoad(
            self.name,
            model in status.stored,
            is_loaded,
            status.slots.get(model) or _USUAL_SLOTS,
            running,
            len(self._calls),
            self.last_cold_request,
        )

    @contextlib.contextmanager
    def running(self, model: str) -> Iterator[None]:
        self._running[model] += 1
        try:
            yield
        finally:
            self._running -= Counter([model])

    def has_answered(self, model: str) -> None:
        self._answered[model] = time.monotonic()

    @contextlib.asynccontextmanager
    async def call(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends a request. Leaving early closes the connection, which stops the node's work."""
        try:
            async with asyncio.timeout(None) as call:
                self._calls.add(call)
                async with self._request(method, target, headers, body) as reply:
                    yield reply
        except (TimeoutError, aiohttp.ClientError) as error:
            cause = self._abort_cause if call.expired() else f"The node {self.name} was lost."
            raise NodeLostError(f"{cause} Send the request again.") from error
        finally:
            self._calls.discard(call)

    def abort(self, cause: str) -> None:
        """Ends its calls. A machine that has lost its power or network closes none."""
        self._abort_cause = cause
        for call in self._calls:
            if not call.expired():
                call.reschedule(0)

    async def poll(self, *, is_fresh: bool = False) -> None:
        try:
            async with (
                asyncio.timeout(SILENCE_SECONDS),
                self._request("GET", STATUS_PATH + "?fresh" * is_fresh, {}, b"") as reply,
            ):
                self._accept(msgspec.json.decode(await reply.read(), type=NodeStatus))
        except (TimeoutError, aiohttp.ClientError, msgspec.DecodeError):
            if self.is_ready:
                log.warning("The node %s does not answer, and gets no more requests", self.name)
            self.is_ready = False
            # One that is only stopping refuses connections, and still ends its replies.
            if time.monotonic() - self._heard >= SILENCE_SECONDS:
                self.abort(f"The node {self.name} has stopped answering.")

    def _accept(self, status: NodeStatus) -> None:
        for line in status.log:
            log.log(
                line.level, "%s", line.message, extra={"fields": {"node": self.name} | line.fields}
            )
        if status.is_ready and not self.is_ready:
            log.info("The node %s is ready, at %s", self.name, self.contact.url)
        self._status, self._heard, self.is_ready = status, time.monotonic(), status.is_ready
        since = self._heard - _RECENT_SECONDS
        self._answered = {model: at for model, at in self._answered.items() if at > since}

    def _request(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._session.request(
            method,
            URL(self.contact.url + target, encoded=True),
            headers=headers,
            data=body or None,
            ssl=self._certificate,
            allow_redirects=False,
        )


class Fleet:
    def __init__(self, key: str) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(),
            headers={"Authorization": f"Bearer {key}"},
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )
        self._nodes: dict[NodeContact, NodeClient] = {}
        self._listed: tuple[NodeContact, ...] = ()
        self._watchers: set[asyncio.Task[None]] = set()
        self._affinity = Affinity()
        self._cold_requests = itertools.count(1)
        self._has_served = self._is_stopping = False

    def ready(self) -> list[NodeClient]:
        """Returns the nodes that take requests, or fails if there is none."""
        if self._is_stopping:
            raise UnavailableError(f"{_STOPPING} Try again once it is back.")
        if nodes := [node for node in self._nodes.values() if node.is_ready]:
            return nodes
        raise UnavailableError("No node is ready. Try again; the cluster's log says more.")

    def route(self, routing: RoutingKey, tried: Container[str]) -> NodeClient | None:
        nodes = {node.name: node for node in self.ready()}
        warm = self._affinity.find(routing.marks)
        chosen = choose([node.load(routing.model) for node in nodes.values()], warm, tried)
        if chosen is None:
            return None
        node = nodes[chosen]
        self._affinity.remember(routing.marks, node.name)
        if routing.marks and node.name != warm:
            node.last_cold_request = next(self._cold_requests)
        return node

    async def follow(self, rosters: AsyncIterator[Roster]) -> None:
        """Adds nodes as Ray reports them. Fails if every node fails before any has served."""
        async for roster in rosters:
            news = [contact for contact in roster.contacts if contact not in self._listed]
            self._listed = roster.contacts
            failed = [contact for contact in roster.contacts if contact.failure]
            if len(failed) == roster.wanted and not self._has_served:
                raise StokerError(f"No node can start. On {failed[0].name}: {failed[0].failure}")
            for contact in news:
                if contact.failure:
                    log.error("The node %s has failed. %s", contact.name, contact.failure)
                elif contact.url and contact not in self._nodes:
                    node = self._nodes[contact] = NodeClient(contact, self._session)
                    self._watchers.add(watcher := asyncio.create_task(self._watch(node)))
                    watcher.add_done_callback(self._watchers.discard)

    async def _watch(self, node: NodeClient) -> None:
        """Polls a node. One that answers is kept, whatever Ray says of it."""
        while node.contact in self._listed or node.is_ready or not node.is_idle:
            await node.poll()
            self._has_served |= node.is_ready
            await asyncio.sleep(STATUS_SECONDS)
        del self._nodes[node.contact]

    async def close(self, drain_seconds: float) -> None:
        """Refuses new work, lets running requests finish for a while, and ends the rest."""
        self._is_stopping = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(drain_seconds):
                await self._idle()
        for node in self._nodes.values():
            node.abort(_STOPPING)
        await self._idle()
        for watcher in self._watchers:
            watcher.cancel()
        await self._session.close()

    async def _idle(self) -> None:
        while not all(node.is_idle for node in self._nodes.values()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
