"""A chat joined to a server and to its record.

The two places where a chat's model can be: in files here, or with a running server.

Joins the running server that has the chat's model, or starts a private one.

Finds a chat's model: with a running stoker, or else here. One that is missing is pulled.
"""

import asyncio
import logging
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any

import click

from stoker.cli.run.display import (
    HeaderReports,
    Remedies,
    ReplyDisplay,
    show_cut_reply,
    show_speeds,
)
from stoker.cli.run.history import PIPED_MARK, Chat, ChatRecords, Kind, Message
from stoker.cli.run.inputs import find_images, read_image
from stoker.cli.terminal import progress_display, show_note
from stoker.client import http
from stoker.client.endpoint import Endpoint
from stoker.client.http import Client, key_refused
from stoker.client.management import RemoteModels
from stoker.client.names import canonical, is_path
from stoker.client.wire import ServerError
from stoker.describe import Shown
from stoker.errors import InputError, NotFoundError, StokerError
from stoker.models.model import OPTIONS, Model, ModelfileInstructions, Options
from stoker.models.names import is_hub_address
from stoker.models.store import DamagedModelError, Store
from stoker.notes import Note, ignore_progress
from stoker.settings import DEFAULT_HOST, Settings


@dataclass(frozen=True)
class Local:
    model: Model
    settings: Settings

    @property
    def name(self) -> str:
        return self.model.name

    def messages(self) -> Sequence[Mapping[str, Any]]:
        return self.model.instructions.messages

    def reply_limit(self) -> object:
        return self.model.instructions.parameters.get("num_predict")

    def describe(self, added: ModelfileInstructions) -> Shown:
        """With the system message and the parameters of `added` over the model's."""
        from stoker.describe import shown

        own = self.model.instructions
        parameters = {**own.parameters, **added.parameters}
        both = replace(own, system=added.system or own.system, parameters=parameters)
        return shown(replace(self.model, instructions=both), self.settings.go_template)

    def show_list(self, prefix: str) -> None:
        from stoker.cli.models import show_models

        models = Store(self.settings.paths).models()
        show_models([m for m in models if m.name.lower().startswith(prefix.lower())], False)

    def save_as(self, name: str, added: ModelfileInstructions) -> None:
        from stoker.fetch.create import Creation, create_model

        if self.model.origin != "file":
            creation = Creation(base=self.name, instructions=added)
        else:
            paths = filter(None, (*self.model.weights, self.model.projector))
            creation = Creation(files={path.name: path for path in paths}, instructions=added)
        with progress_display() as on_progress:
            create_model(name, creation, self.settings, on_progress)


@dataclass(frozen=True)
class Served:
    name: str
    client: Client
    models: RemoteModels

    @cached_property
    def description(self) -> Shown:
        return self.describe(ModelfileInstructions())

    def messages(self) -> Sequence[Mapping[str, Any]]:
        return self.description.messages

    def reply_limit(self) -> object:
        found = re.search(r"^num_predict +(\d+)$", self.description.parameters, re.MULTILINE)
        return int(found[1]) if found else None

    def describe(self, added: ModelfileInstructions) -> Shown:
        return self.models.shown(self.name, False, system=added.system, options=added.parameters)

    def show_list(self, prefix: str) -> None:
        from stoker.cli.models import show_remote_models

        models = self.models.listed()
        show_remote_models([m for m in models if m.name.lower().startswith(prefix.lower())], False)

    def save_as(self, name: str, added: ModelfileInstructions) -> None:
        parts = {"system": added.system, "parameters": added.parameters, "messages": added.messages}
        body = {"model": name, "from": self.name, **parts}
        self.models.follow("/api/create", body, ignore_progress)


Place = Local | Served


@dataclass(frozen=True)
class Connection:
    place: Place
    client: Client
    capabilities: tuple[str, ...]

    @property
    def embeds(self) -> bool:
        return "embedding" in self.capabilities

    @property
    def sees_images(self) -> bool:
        return "vision" in self.capabilities


def connect(
    place: Place, parameters: Options, runner: asyncio.Runner, resources: AsyncExitStack
) -> Connection:
    if isinstance(place, Served):
        return Connection(place, place.client, place.description.capabilities)
    return _start_private(place, parameters, runner, resources)


def launch_options(parameters: Options) -> Options:
    return {name: value for name, value in parameters.items() if OPTIONS[name].shapes_launch}


def reranker_refused(name: str) -> InputError:
    return InputError(
        f"{name} is a reranker: it scores documents, and cannot chat. "
        "Start `stoker serve` and POST a query and documents to /v1/rerank."
    )


async def require_gpu(server: Client, name: str) -> None:
    """A running server loads by its own settings, so what it did is checked afterwards."""
    from stoker.scheduler.launcher import CPU_FALLBACK, GpuRequiredError

    loaded = [status for status in await server.statuses() if status.name == name]
    if not any(status.gpu_layers for status in loaded):
        notes = (note for status in loaded for note in status.notes)
        causes = (note.text for note in notes if note.code in (CPU_FALLBACK, "gpu-unused"))
        cause = next(causes, "`stoker doctor` on its machine says why.")
        raise GpuRequiredError(f"The server at {server.url} runs {name} on the CPU. {cause}")


def _start_private(
    place: Local, parameters: Options, runner: asyncio.Runner, resources: AsyncExitStack
) -> Connection:
    from stoker.cli.engine import choose_engine
    from stoker.describe import listed
    from stoker.gguf.model import model_facts
    from stoker.server.serve import private_server

    model, settings = place.model, place.settings
    facts, given = model_facts(model.weights), model.instructions
    if facts.kind == "rerank":
        raise reranker_refused(model.name)
    engine = choose_engine(settings)
    # The server logs its notes as warnings, and they are shown once already.
    logging.getLogger("stoker").setLevel(logging.ERROR)
    # A server for one model takes its launch from the model, not from requests.
    given = replace(given, parameters={**given.parameters, **launch_options(parameters)})

    async def start() -> Client:
        server = private_server(settings, engine, replace(model, instructions=given))
        return await resources.enter_async_context(
            Client(await resources.enter_async_context(server))
        )

    with loading():
        client = runner.run(start())
    abilities = listed(model, settings.go_template).capabilities
    return Connection(place, client, abilities)


@contextmanager
def loading() -> Iterator[None]:
    """A word in the terminal for as long as the wait lasts."""
    if not sys.stderr.isatty():
        yield
        return
    click.echo(click.style("Loading...", dim=True), nl=False, err=True)
    try:
        yield
    finally:
        click.echo("\r\x1b[K", nl=False, err=True)


_PROBE_SECONDS = 2
_POLL_SECONDS = 0.05
_NOT_SERVED = (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND, HTTPStatus.INTERNAL_SERVER_ERROR)
"""For a name that is invalid, unknown, or that of a damaged model."""


class Finder:
    """Downloads and questions run between steps of the event loop, where Ctrl-C reaches them."""

    def __init__(
        self, settings: Settings, runner: asyncio.Runner, *, is_server_elsewhere: bool
    ) -> None:
        self._settings = settings
        self._runner = runner
        self._is_server_elsewhere = is_server_elsewhere
        self._resources = AsyncExitStack()

    def close(self) -> None:
        self._runner.run(self._resources.aclose())

    def find(self, reference: str) -> Place:
        """Raises NotFoundError for a model that would have to be pulled."""
        return self._served(reference) or self._place_of(self._obtain(reference), reference)

    def find_or_pull(self, reference: str, *, insecure: bool) -> Place:
        try:
            return self.find(reference)
        except DamagedModelError:
            if not is_hub_address(reference):
                raise
        except NotFoundError:
            from stoker.fetch.pull import is_pullable

            if not is_pullable(reference):
                raise
        from stoker.fetch.pull import pull_model

        with progress_display() as on_progress:
            server = self._server if self._is_server_elsewhere else None
            if server and self._runner.run(server.keeps_a_store()):
                models = RemoteModels(self._settings)
                models.follow("/api/pull", {"model": reference, "insecure": insecure}, on_progress)
                return Served(reference, server, models)
            model = pull_model(reference, self._settings, on_progress, insecure=insecure)
        return self._place_of(model, reference)

    def _obtain(self, reference: str) -> Model:
        from stoker.fetch.pull import obtain

        with progress_display() as on_progress:
            return obtain(reference, self._settings, on_progress, offline=True)

    def _place_of(self, model: Model, reference: str) -> Place:
        """The server may share the store, and so have what was pulled just now."""
        if not is_path(reference) and self._server:
            if served := self._served(model.name):
                return served
            _say_private(f"The server at {self._server.url} does not serve it")
        return Local(model, self._settings)

    def _served(self, reference: str) -> Served | None:
        if is_path(reference) or not self._server:
            return None
        name = self._runner.run(_name_at(self._server, reference))
        return Served(name, self._server, RemoteModels(self._settings)) if name else None

    @cached_property
    def _server(self) -> Client | None:
        return self._runner.run(self._probe())

    async def _probe(self) -> Client | None:
        endpoint = Endpoint(self._settings.address.url, self._settings.api_key)
        client = await self._resources.enter_async_context(Client(endpoint))
        health = await client.health(_PROBE_SECONDS)
        if health and health.is_stoker:
            return client
        if not endpoint.url.startswith(f"http://{DEFAULT_HOST}:"):
            _say_private(f"No stoker server answers at {endpoint.url}")
        return None


def _say_private(cause: str) -> None:
    show_note(Note("private-server", f"{cause}, so the model is loaded in this process."))


async def _name_at(server: Client, reference: str) -> str | None:
    """A server that was started with a model answers 503 until that is loaded."""
    while True:
        try:
            return await _ask_for(server, reference)
        except ServerError as error:
            if error.status == HTTPStatus.UNAUTHORIZED:
                raise key_refused(server.url) from error
            if error.status in _NOT_SERVED:
                return None
            if error.status != HTTPStatus.SERVICE_UNAVAILABLE:
                raise
        await asyncio.sleep(_POLL_SECONDS)


async def _ask_for(server: Client, reference: str) -> str | None:
    """A server for one model answers to any name, so its reply is compared."""
    served = await server.model(reference)
    is_meant = canonical(reference) in map(canonical, (served.id, *served.aliases))
    return served.id if is_meant else None


class Session:
    """Each step runs on `runner`, which turns Ctrl-C into a cancellation and KeyboardInterrupt."""

    connection: Connection

    def __init__(
        self,
        settings: Settings,
        chat: Chat,
        records: ChatRecords,
        runner: asyncio.Runner,
        finder: Finder,
    ) -> None:
        self.settings = settings
        self.chat = chat
        self.records = records
        self.runner = runner
        self.finder = finder
        self.attachments: list[str] = []
        """Images that go with each message until one is answered."""
        self.reports = HeaderReports()
        self._resources = AsyncExitStack()
        self._is_open = False
        self._told: set[Note] = set()

    def open(self, place: Place) -> None:
        """Lets go of any private server first, so that two copies of a model are never loaded."""
        self.close()
        self.connection = connect(place, self.chat.parameters, self.runner, self._resources)
        self._load()
        if self.settings.requires_gpu and isinstance(place, Served):
            self.runner.run(require_gpu(self.connection.client, place.name))
        self._is_open = True
        self._show_new_notes()

    def close(self) -> None:
        self._is_open = False
        self.runner.run(self._resources.aclose())

    def change(self, **settings: Any) -> None:
        """Sets fields of the chat. If the model cannot be loaded with them, they are undone."""
        before, changed = self.chat, replace(self.chat, **settings)
        if launch_options(changed.parameters) != launch_options(before.parameters):
            self._move(changed, self.connection.place)
        else:
            self.chat = changed
            if self._is_open and changed.think != before.think:
                self._load()
        # A chat with no turn yet is not recorded, so that it does not hide the last real one.
        if self.records.has_current:
            self.save()

    def switch(self, reference: str, place: Place) -> None:
        """A new chat with these settings, but the other model's own system message."""
        self._move(replace(self.chat, model=reference, system=None, messages=[]), place)
        self._start_afresh()

    def clear(self) -> None:
        """Deletes the chat's record and snapshots. Its settings go on in a new one."""
        had_record = self.records.has_current
        self.records.delete_current()
        self._forget(self.records.conversation)
        self.chat.messages.clear()
        self._start_afresh()
        if had_record:
            self.save()

    def require_vision(self) -> None:
        if not self.connection.sees_images:
            raise InputError(
                f"{self.chat.model} cannot see images. Use a vision model, with its mmproj file."
            )

    def question(self, typed: str) -> Message:
        """Only what the user typed is searched for images: piped text must not open files."""
        mentions = find_images(typed)
        if self.connection.sees_images:
            for written in mentions.missing:
                text = f"There is no file {written}, so it is sent as text. Check the path."
                show_note(Note("image-missing", text, "warning"))
        if mentions.found or self.attachments:
            self.require_vision()
        images = (*self.attachments, *map(_added, mentions.found))
        return Message("user", mentions.text, images)

    def request(self, question: Message, piped: str) -> dict[str, object]:
        chat = self.chat
        # A first single answer has no old turns to spare, so nothing may be left out of it.
        if chat.truncate is None and self.records.kind is not Kind.CHAT and not chat.messages:
            chat = replace(chat, truncate=False)
        return chat.request(self.connection.place.name, _preceded(question, piped))

    def answer(
        self, question: Message, remedies: Remedies, waited: float = 0, piped: str = ""
    ) -> None:
        """The turn joins the chat once any of the answer was shown, however the reply ends.

        `piped` goes before the question, but into neither the record nor a snapshot.
        """
        if not self._is_open:
            self.open(self.connection.place)
        self.connection.client.join_conversation(
            self.records.conversation, allows_saving=self.records.recording and not piped
        )
        chat, summary = self.chat, None
        display = ReplyDisplay(hide_thinking=chat.hide_thinking, word_wrap=chat.word_wrap)
        try:
            summary = self.runner.run(
                http.stream_chat(
                    self.connection.client,
                    self.request(question, piped),
                    display.add,
                    lambda headers: self.reports.show(headers, remedies),
                )
            )
        finally:
            reply = display.message()
            if summary or reply.text:
                chat.messages += [_preceded(question, PIPED_MARK if piped else ""), reply]
                self.attachments = []
                self.save()
            display.close()
        limit = chat.parameters.get("num_predict", self.connection.place.reply_limit())
        show_cut_reply(summary, limit, remedies)
        if chat.verbose:
            show_speeds(summary, waited)
        with suppress(StokerError):  # The answer stands, even if the server has gone since.
            self._show_new_notes()

    def save(self) -> None:
        """A full disk must not end the chat."""
        try:
            pruned = self.records.save(self.chat)
        except OSError as error:
            text = f"The chat could not be recorded ({error}), so --continue will miss this turn."
            show_note(Note("not-recorded", text, "warning"))
            return
        for conversation in pruned:
            self._forget(conversation)

    def _forget(self, conversation: str) -> None:
        """Deletes its snapshots on this machine and at the server; either may have made some."""
        from stoker.kvcache.snapshots import forget_conversation

        try:
            forget_conversation(self.settings.paths, conversation)
            if self._is_open:
                self.runner.run(self.connection.client.forget(conversation))
        except (StokerError, OSError) as error:
            text = (
                f"A deleted chat may still have a snapshot: {str(error).rstrip('.')}. "
                "`stoker cache clear` on the server's machine deletes all."
            )
            show_note(Note("not-forgotten", text, "warning"))

    def _start_afresh(self) -> None:
        self.attachments, self.reports = [], HeaderReports()
        self.records.start_another()

    def _move(self, chat: Chat, place: Place) -> None:
        """After a failure the chat is as it was, and its next message opens its model again."""
        before = self.chat, self.connection
        self.chat = chat
        try:
            self.open(place)
            if self.connection.embeds:
                raise InputError(f"{chat.model} is an embedding model, so it cannot chat.")
        except BaseException:
            self.chat, self.connection = before
            self.close()
            raise

    def _load(self) -> None:
        chat, client = self.chat, self.connection.client
        # With a keep_alive of 0 this request would unload the model.
        terms = chat.terms(self.connection.place.name) | {"keep_alive": chat.keep_alive or None}
        try:
            with loading():
                if self.connection.embeds:
                    self.runner.run(http.load_embedder(client, terms))
                else:
                    self.runner.run(http.load(client, terms | {"think": chat.think}))
        except ServerError as error:
            if "is a reranker" in str(error):
                raise reranker_refused(chat.model) from error
            if not (chat.think and "does not support thinking" in str(error)):
                raise
            text = f"{chat.model} does not support thinking, so it answers without."
            show_note(Note("no-thinking", text, "warning"))
            chat.think = None
            self._load()

    def _show_new_notes(self) -> None:
        for note in self.runner.run(self.connection.client.notes(self.connection.place.name)):
            if note not in self._told:
                self._told.add(note)
                show_note(note)


def _preceded(message: Message, text: str) -> Message:
    return replace(message, text="\n\n".join(filter(None, (text, message.text))))


def _added(path: Path) -> str:
    image = read_image(path)
    show_note(Note("image-added", f"Added the image {path}"))
    return image
