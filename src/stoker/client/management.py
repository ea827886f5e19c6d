"""The calls of the commands that manage models on a running server. Every call blocks."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeVar

import aiohttp
import msgspec

from stoker.client.endpoint import Endpoint
from stoker.client.http import Client, explaining_refused_key
from stoker.describe import Listed, Loaded, Shown
from stoker.errors import InputError, ServerError, StokerError
from stoker.notes import OnProgress, Progress
from stoker.settings import Settings
from stoker.telemetry.reports import ModelStatus
from stoker.units import MIB

if TYPE_CHECKING:
    from stoker.fetch.create import Creation


Result = TypeVar("Result")

_PROBE_SECONDS = 10


class _Tags(msgspec.Struct):
    models: list[Listed] | None


class _Running(msgspec.Struct):
    models: list[Loaded] | None


class _Status(msgspec.Struct):
    status: str = ""
    digest: str = ""
    total: int | None = None
    completed: int = 0


class RemoteModels:
    """Manages a server's models. Only `statuses` and `stop` need stoker: the rest suit Ollama."""

    def __init__(self, settings: Settings) -> None:
        self._endpoint = Endpoint(settings.address.url, settings.api_key)

    def speaks_only_ollama(self) -> bool:
        health = self._ask(lambda client: client.health(_PROBE_SECONDS))
        return health is not None and not health.is_stoker

    def listed(self) -> list[Listed]:
        return self._ask(lambda client: client.fetch(_Tags, "/api/tags")).models or []

    def loaded(self) -> list[Loaded]:
        return self._ask(lambda client: client.fetch(_Running, "/api/ps")).models or []

    def shown(self, name: str, verbose: bool) -> Shown:
        body = {"model": name, "verbose": verbose}
        return self._ask(lambda client: client.fetch(Shown, "/api/show", body))

    def unload(self, name: str) -> None:
        self._send("POST", "/api/generate", {"model": name, "keep_alive": 0})

    def statuses(self) -> list[ModelStatus]:
        self._require_stoker()
        return self._ask(Client.statuses)

    def stop(self, name: str, timeout: float | None = None) -> None:
        """Unloads a model once its requests have ended. The server does so even after a timeout."""
        self._require_stoker()
        self._ask(lambda client: asyncio.wait_for(client.unload(name), timeout))

    def copy(self, source: str, destination: str) -> None:
        self._send("POST", "/api/copy", {"source": source, "destination": destination})

    def remove(self, name: str) -> None:
        self._send("DELETE", "/api/delete", {"model": name})

    def pull(self, name: str, on_progress: OnProgress, *, insecure: bool) -> None:
        self._follow("/api/pull", {"model": name, "insecure": insecure}, on_progress)

    def push(self, name: str, on_progress: OnProgress, *, insecure: bool) -> None:
        self._follow("/api/push", {"model": name, "insecure": insecure}, on_progress)

    def create(self, name: str, creation: "Creation", on_progress: OnProgress) -> None:
        """Creates a model on the server, after uploading the files that it lacks."""
        if creation.settings:
            raise InputError(
                "Engine flags and preset keys cannot be sent to a server. Run `stoker create` on "
                "its machine, or leave them out."
            )

        def uploaded(files: Mapping[str, Path | str]) -> dict[str, str]:
            return {file: self._upload(Path(path), on_progress) for file, path in files.items()}

        given = creation.instructions
        fields = {
            "model": name,
            "from": creation.base,
            "files": uploaded(creation.files),
            "adapters": uploaded(creation.adapters),
            "draft_files": uploaded(creation.draft_files),
            "quantize": creation.quantization,
            "draft_quantize": creation.draft_quantization,
            "template": given.template,
            "system": given.system,
            "parameters": given.parameters,
            "messages": given.messages,
            "license": given.licenses,
            "renderer": given.renderer,
            "parser": given.parser,
            "requires": given.requires,
        }
        self._follow(
            "/api/create", {key: value for key, value in fields.items() if value}, on_progress
        )

    def _follow(self, path: str, body: Mapping[str, object], on_progress: OnProgress) -> None:
        self._ask(lambda client: follow(client, path, body, on_progress))

    def _upload(self, path: Path, on_progress: OnProgress) -> str:
        """Returns the file's digest, once the server has the file."""
        with path.open("rb") as file:
            on_progress(Progress(f"reading {path.name}"))
            digest = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
            try:
                self._send("HEAD", f"/api/blobs/{digest}")
            except ServerError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
                chunks = _chunks(file, f"copying file {digest}", on_progress)
                self._send("POST", f"/api/blobs/{digest}", aiohttp.AsyncIterablePayload(chunks))
        return digest

    def _send(self, method: str, path: str, body: object = None) -> None:
        async def send(client: Client) -> None:
            async with client.request(path, body, method=method) as response:
                await response.read()

        self._ask(send)

    def _ask(self, question: Callable[[Client], Awaitable[Result]]) -> Result:
        async def ask() -> Result:
            async with Client(self._endpoint) as client:
                return await question(client)

        with explaining_refused_key(self._endpoint.url):
            return asyncio.run(ask())

    def _require_stoker(self) -> None:
        if not self._ask(lambda client: client.is_stoker(_PROBE_SECONDS)):
            raise StokerError(
                f"No stoker server answers at {self._endpoint.url}. "
                "Start one with `stoker serve`, or give its address with --host and --port. "
                "That of a server with TLS begins with https://."
            )


async def follow(
    client: Client, path: str, body: Mapping[str, object], on_progress: OnProgress
) -> None:
    """Calls a route that streams its progress, until that reports success."""
    async with client.request(path, body) as response:
        async for line in client.lines(_Status, response):
            if line.status == "success":
                return
            on_progress(Progress(line.status, line.completed, line.total))
    raise client.cut_short()


async def _chunks(file: BinaryIO, task: str, on_progress: OnProgress) -> AsyncIterator[bytes]:
    size = file.tell()
    file.seek(0)
    while chunk := file.read(MIB):
        yield chunk
        on_progress(Progress(task, file.tell(), size))
