"""A node: stoker's own server, which answers only its gateway."""

import asyncio
import contextlib
import hmac
import logging
import socket
import tempfile
import time
import traceback
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from stoker import __version__
from stoker.cluster.driver import confine_replica
from stoker.cluster.routing import THE_ONE_MODEL, model_key
from stoker.cluster.wire import (
    DOES_NOT_FIT_HEADER,
    MANAGES_HEADER,
    OWNER_HEADER,
    STATUS_PATH,
    Deployment,
    LogLine,
    NodeContact,
    NodeStatus,
)
from stoker.engine.advisor import engine_for_machine
from stoker.errors import DoesNotFitError, StokerError
from stoker.notes import Note, ignore_progress
from stoker.server import app as server_app
from stoker.server import keys
from stoker.server.config import ServeConfig, obtain_model
from stoker.server.keys import KeyOwner
from stoker.server.openai.responses_store import STORE
from stoker.server.serve import running
from stoker.server.services import CALLER, HOLDER, SERVICES, Services, json_response
from stoker.settings import Address, load_settings

log = logging.getLogger("stoker")

_RELIST_SECONDS = 5
_RETRY_SECONDS = 30
_MOST_LOG_LINES = 5000
# These modules log the node's private address and key, which would pass for the cluster's own.
_MUTED_FILES = (server_app.__file__, keys.__file__)
_DOES_NOT_FIT = web.RequestKey("does_not_fit", bool)


class Node:
    def __init__(self, deployment: Deployment, name: str, host: str) -> None:
        self.contact = NodeContact(name)
        self._deployment, self._host = deployment, host
        self._authorization = f"Bearer {deployment.config.api_keys[0]}".encode()
        self._stored = frozenset[str]()
        self._log = _LogBuffer()

    async def run(self) -> None:
        """Serves until it is cancelled, or fails and names the cause in its contact."""
        log.addHandler(self._log)
        log.setLevel(logging.WARNING if self._deployment.config.is_quiet else logging.INFO)
        log.propagate = False
        try:
            await self._serve()
        except (StokerError, OSError) as error:
            self.contact = NodeContact(self.contact.name, failure=str(error))
        except Exception as error:
            traceback.print_exc()
            failure = f"{error!r}. Please report this as a bug."
            self.contact = NodeContact(self.contact.name, failure=failure)

    async def _serve(self) -> None:
        config, advised = await asyncio.to_thread(self._own_config)
        settings, model = config.settings, None
        if config.model:
            model = await asyncio.to_thread(obtain_model, config.model, settings, ignore_progress)
        notes = [note for note in advised if note.severity == "warning"]
        async with contextlib.AsyncExitStack() as stack:
            with tempfile.TemporaryDirectory(prefix="stoker-") as folder:
                pem = Path(folder, "node.pem")
                fingerprint = _write_certificate(pem)
                config = replace(config, tls=(pem, pem))
                server = await stack.enter_async_context(running(config, model, notes))
            self.contact = NodeContact(self.contact.name, server.address.url, fingerprint)
            await server.keeper

    def _own_config(self) -> tuple[ServeConfig, list[Note]]:
        """Returns the gateway's config with this machine's folders and engine, and any advice."""
        if self._deployment.version != __version__:
            raise StokerError(
                f"It has stoker {__version__}. Install {self._deployment.version} there."
            )
        config, own = self._deployment.config, load_settings()
        settings = replace(
            config.settings,
            paths=own.paths,
            engine=own.engine or config.settings.engine,
            address=Address(self._host, 0, "https"),
        )
        engine, notes = engine_for_machine(settings, ignore_progress)
        return replace(config, settings=settings, engine=engine, extend=self._extend), notes

    def _extend(self, app: web.Application) -> None:
        del app[STORE]
        app.middlewares.insert(0, self._admit_gateway)
        app.middlewares.append(_act_for_caller)
        app.cleanup_ctx.append(self._relisting)

    @web.middleware
    async def _admit_gateway(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks the key even on public routes, since a caller here may name any owner."""
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(offered, self._authorization):
            return json_response({"error": "This is a node. Call its cluster's address."}, 401)
        if request.path == STATUS_PATH:
            if "fresh" in request.query:
                await self._list_stored(request.app[SERVICES])
            return json_response(self._status(request.app[SERVICES]))
        response = await handler(request)
        if request.get(_DOES_NOT_FIT):
            response.headers[DOES_NOT_FIT_HEADER] = "1"
        return response

    def _status(self, services: Services) -> NodeStatus:
        statuses = (each for each in services.runtime.statuses() if each.state != "stopping")
        slots = {self._key(status.name): status.slots for status in statuses}
        return NodeStatus(services.started.is_set(), self._stored, slots, self._log.take())

    def _key(self, name: str) -> str:
        return THE_ONE_MODEL if self._deployment.config.model else model_key(name)

    async def _list_stored(self, services: Services) -> None:
        with contextlib.suppress(StokerError, OSError):
            models = await asyncio.to_thread(services.catalog.models)
            self._stored = frozenset(self._key(model.name) for model in models)

    async def _relisting(self, app: web.Application) -> AsyncIterator[None]:
        """Lists the store in the background, since a poll must be quick whatever the disk does."""

        async def keep() -> None:
            while True:
                await asyncio.sleep(_RELIST_SECONDS)
                await self._list_stored(app[SERVICES])

        await self._list_stored(app[SERVICES])
        keeper = asyncio.create_task(keep())
        yield
        keeper.cancel()


class Replica:
    """Runs a node as a replica of Ray Serve."""

    def __init__(self, deployment: Deployment) -> None:
        """Returns at once: Serve calls no replica that is starting, and a load may be long."""
        import ray

        host = ray.util.get_node_ip_address()
        confine_replica(host)
        name = f"{socket.gethostname()}-{ray.get_runtime_context().get_node_id()[:6]}"
        self._node = Node(deployment, name, host)
        self._began = time.monotonic()
        self._life = asyncio.get_running_loop().create_task(self._node.run())

    async def contact(self) -> NodeContact:
        return self._node.contact

    async def check_health(self) -> None:
        """Serve replaces a replica that raises here."""
        if self._life.done() and time.monotonic() > self._began + _RETRY_SECONDS:
            raise RuntimeError(self._node.contact.failure)

    async def __del__(self) -> None:
        """Serve awaits this, so the node saves its conversations."""
        self._life.cancel()
        await asyncio.wait([self._life])


class _LogBuffer(logging.Handler):
    """Keeps the node's log until the gateway fetches it."""

    def __init__(self) -> None:
        super().__init__()
        self._lines = deque[LogLine](maxlen=_MOST_LOG_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        if record.pathname in _MUTED_FILES:
            return
        message = record.getMessage()
        if error := record.exc_info and record.exc_info[1]:  # Its text may quote a request.
            message += f"\n{''.join(traceback.format_tb(error.__traceback__))}{type(error)}"
        self._lines.append(LogLine(record.levelno, message, getattr(record, "fields", {})))

    def take(self) -> tuple[LogLine, ...]:
        return tuple(self._lines.popleft() for _ in range(len(self._lines)))


@web.middleware
async def _act_for_caller(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Puts the gateway's caller in the place of the gateway itself."""
    owner = request.headers[OWNER_HEADER]
    request[HOLDER] = KeyOwner(owner, manages=request.headers[MANAGES_HEADER] == "1")
    request[CALLER] = request[CALLER]._replace(owner=owner)
    try:
        return await handler(request)
    except DoesNotFitError:  # In Ollama's dialect its status is that of any failure.
        request[_DOES_NOT_FIT] = True
        raise


def _write_certificate(path: Path) -> bytes:
    """Writes a certificate and its key as one PEM file, and returns the fingerprint.

    The gateway learns the fingerprint through Ray, and trusts no other certificate.
    """
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=stoker node")
    unsigned = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now, now + timedelta(days=3650)
    )
    certificate = unsigned.sign(key, hashes.SHA256())
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    path.write_bytes(certificate.public_bytes(Encoding.PEM) + secret)
    return certificate.fingerprint(hashes.SHA256())
