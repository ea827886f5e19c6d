"""Joins a chat to its model and to its record on disk."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from stoker.cli.models import parameter_rows
from stoker.cli.run import display
from stoker.cli.run.history import PIPED_MARK, ChatRecords, RecordedChat, RecordKind
from stoker.cli.run.inputs import find_images, read_image
from stoker.cli.terminal import inform, show_json, show_notes, warn
from stoker.client.http import Client, Summary
from stoker.client.management import RemoteModels
from stoker.client.model import CallOptions, ClientMessage, ModelClient
from stoker.connect import Connector, FoundModel
from stoker.describe import Shown, cached_facts
from stoker.errors import InputError, ServerError, StokerError
from stoker.models.model import OPTIONS, Options, OptionValue
from stoker.notes import Note


class Session:
    """One chat in progress. It is the same on a running server and on a private one.

    Each request runs on `runner`, which turns Ctrl-C into a cancellation and KeyboardInterrupt.
    """

    description: Shown
    """What the server says of the model. `open` sets it."""

    def __init__(
        self, chat: RecordedChat, records: ChatRecords, connector: Connector, found: FoundModel
    ) -> None:
        self.settings = connector.settings
        self.runner = connector.runner
        self.chat = chat
        self.records = records
        self.connector = connector
        self.found = found
        self.attachments: list[str] = []
        """Images that go with each message until one is answered."""
        self._reports = display.HeaderReports()
        self._model: ModelClient | None = None
        self._told: set[Note] = set()

    @property
    def embeds(self) -> bool:
        return "embedding" in self.description.capabilities

    @property
    def sees_images(self) -> bool:
        return "vision" in self.description.capabilities

    @property
    def remedies(self) -> display.Remedies:
        if self.embeds:
            return display.EMBEDDING
        is_chat = self.records.kind is RecordKind.CHAT
        return display.TERMINAL_CHAT if is_chat else display.COMMAND_LINE

    @property
    def remote(self) -> RemoteModels | None:
        """The store that the model came from, unless that is this user's."""
        return None if self.found.local else RemoteModels(self.settings)

    @property
    def model_messages(self) -> Sequence[Mapping[str, Any]]:
        """The model's own messages. Only its files have them whole, with images and tool calls."""
        local = self.found.local
        return local.instructions.messages if local else self.description.messages

    def open(self) -> ModelClient:
        """Returns the model's client, after connecting and loading it if that is still to do."""
        if self._model:
            return self._model
        engine = None
        if local := self.found.local:
            if cached_facts(local.identity, local.weights).kind == "rerank":
                raise _reranker_refused(local.name)
            from stoker.cli.engine import choose_engine

            engine = choose_engine(self.settings)
            # The server logs its notes as warnings, and they are shown once already.
            logging.getLogger("stoker").setLevel(logging.ERROR)
        with _loading():
            model = self.connector.connect(self.found, self.chat.parameters, engine)
        self.description = self.runner.run(model.describe())
        self._load(model)
        self._model = model
        return model

    def change(self, **settings: Any) -> None:
        """Sets fields of the chat. If the model cannot be loaded with them, they are undone."""
        before, self.chat = self.chat, replace(self.chat, **settings)
        try:
            if _load_options(self.chat) != _load_options(before):
                self._load(self.open())
        except BaseException:
            self.chat = before
            raise
        # A chat with no turn yet is not recorded, so that it does not hide the last real one.
        if self.records.has_current:
            self.save()

    def switch(self, reference: str, found: FoundModel) -> None:
        """Starts a chat with another model and its system message. The other settings stay.

        After a failure the chat is as it was, and its next message opens its model again.
        """
        before = self.chat, self.found, self.description
        self.found = found
        self.chat = replace(self.chat, model=reference, system=None, messages=[])
        self._model = None
        try:
            self.open()
            if self.embeds:
                raise InputError(f"{reference} is an embedding model, so it cannot chat.")
        except BaseException:
            self.chat, self.found, self.description = before
            self._model = None
            self.connector.disconnect()
            raise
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
        if not self.sees_images:
            raise InputError(
                f"{self.chat.model} cannot see images. Use a vision model, with its mmproj file."
            )

    def question(self, typed: str) -> ClientMessage:
        """Makes a message of typed text and the images it names. Piped text must not open files."""
        mentions = find_images(typed)
        if self.sees_images:
            for written in mentions.missing:
                warn(f"There is no file {written}, so it is sent as text. Check the path.")
        if mentions.found or self.attachments:
            self.require_vision()
        images = (*self.attachments, *map(_added, mentions.found))
        return ClientMessage("user", mentions.text, images)

    def request(
        self, question: ClientMessage, piped: str
    ) -> tuple[list[ClientMessage], CallOptions]:
        """Returns the messages and the options of the request that asks `question`."""
        chat = self.chat
        # A first single answer has no old turns to spare, so nothing may be left out of it.
        if chat.truncate is None and self.records.kind is not RecordKind.CHAT and not chat.messages:
            chat = replace(chat, truncate=False)
        system = [ClientMessage("system", chat.system)] if chat.system else []
        return [*system, *chat.messages, _preceded(question, piped)], chat

    def answer(
        self, question: ClientMessage, waited: float = 0, piped: str = "", *, as_json: bool = False
    ) -> None:
        """Asks a question and shows the reply, as it arrives or else whole as JSON.

        The turn joins the chat once any of the answer was shown, however the reply ends. `piped`
        goes before the question, but into neither the record nor a snapshot.
        """
        model, chat, summary = self.open(), self.chat, None
        model.client.join_conversation(
            self.records.conversation, allows_saving=self.records.recording and not piped
        )
        screen = display.ReplyDisplay(hide_thinking=chat.hide_thinking, word_wrap=chat.word_wrap)
        answer, thinking = list[str](), list[str]()

        def on_text(piece: str, is_thinking: bool) -> None:
            (thinking if is_thinking else answer).append(piece)
            if not as_json:
                screen.add(piece, is_thinking)

        messages, options = self.request(question, piped)
        try:
            summary = self.runner.run(model.chat(messages, options, on_text, self.show_losses))
        finally:
            reply = ClientMessage("assistant", "".join(answer), thinking="".join(thinking))
            if summary or (reply.text and not as_json):
                chat.messages += [_preceded(question, PIPED_MARK if piped else ""), reply]
                self.attachments = []
                self.save()
            screen.close()
        if as_json:
            counts = {name: getattr(summary, name) for name in Summary.__struct_fields__}
            message = (replace(reply, thinking="") if chat.hide_thinking else reply).as_json()
            show_json({"model": model.name, "message": message, **counts})
        display.show_length_limit(summary, self._reply_limit(), self.remedies)
        if chat.verbose:
            display.show_speeds(summary, waited)
        with suppress(StokerError):  # The answer stands, even if the server has gone since.
            self._show_new_notes(model)

    def show_losses(self, headers: Mapping[str, str]) -> None:
        self._reports.show(headers, self.remedies)

    def save(self) -> None:
        """Records the chat. A failure is only a warning, since a full disk must not end it."""
        try:
            pruned = self.records.save(self.chat)
        except OSError as error:
            warn(f"The chat could not be recorded ({error}), so --continue will miss this turn.")
            return
        for conversation in pruned:
            self._forget(conversation)

    def _forget(self, conversation: str) -> None:
        """Deletes a chat's snapshots here and at the server, since either may have made some."""
        from stoker.kvcache.snapshots import forget_conversation

        try:
            forget_conversation(self.settings.paths, conversation)
            if self._model:
                self.runner.run(self._model.client.forget(conversation))
        except (StokerError, OSError) as error:
            warn(
                f"A deleted chat may still have a snapshot: {str(error).rstrip('.')}. "
                "`stoker cache clear` on the server's machine deletes all."
            )

    def _start_afresh(self) -> None:
        self.attachments, self._reports = [], display.HeaderReports()
        self.records.start_another()

    def _reply_limit(self) -> OptionValue | None:
        own = dict(parameter_rows(self.description)).get("num_predict", "")
        return self.chat.parameters.get("num_predict", int(own) if own.isdecimal() else None)

    def _load(self, model: ModelClient) -> None:
        """Has the server load the model for the chat's settings, and shows what it noted."""
        chat = self.chat
        try:
            with _loading():
                self.runner.run(model.load(chat, embeds=self.embeds))
        except ServerError as error:
            if error.code == "reranker":
                raise _reranker_refused(chat.model) from error
            if not (chat.think and error.code == "no-thinking"):
                raise
            warn(f"{chat.model} does not support thinking, so it answers without.")
            chat.think = None
            self._load(model)
            return
        if self.settings.requires_gpu and not self.found.local:
            self.runner.run(_require_gpu(model.client, model.name))
        self._show_new_notes(model)

    def _show_new_notes(self, model: ModelClient) -> None:
        for note in self.runner.run(model.client.notes(model.name)):
            if note not in self._told:
                self._told.add(note)
                show_notes(note)


def _load_options(chat: RecordedChat) -> tuple[Options, bool | str | None]:
    """Returns the settings that a server acts on, or refuses, when it loads the model."""
    launch = {name: value for name, value in chat.parameters.items() if OPTIONS[name].shapes_launch}
    return launch, chat.think


def _reranker_refused(name: str) -> InputError:
    return InputError(
        f"{name} is a reranker: it scores documents, and cannot chat. "
        "Start `stoker serve` and POST a query and documents to /v1/rerank."
    )


async def _require_gpu(server: Client, name: str) -> None:
    """Checks a running server after it has loaded, since it goes by its own settings."""
    from stoker.scheduler.launcher import CPU_FALLBACK, GpuRequiredError

    loaded = [status for status in await server.statuses() if status.name == name]
    if not any(status.gpu_layers for status in loaded):
        notes = (note for status in loaded for note in status.notes)
        causes = (note.text for note in notes if note.code in (CPU_FALLBACK, "gpu-unused"))
        cause = next(causes, "`stoker doctor` on its machine says why.")
        raise GpuRequiredError(f"The server at {server.url} runs {name} on the CPU. {cause}")


@contextmanager
def _loading() -> Iterator[None]:
    """Shows "Loading..." in a terminal while the block runs."""
    if not sys.stderr.isatty():
        yield
        return
    click.echo(click.style("Loading...", dim=True), nl=False, err=True)
    try:
        yield
    finally:
        click.echo("\r\x1b[K", nl=False, err=True)


def _preceded(message: ClientMessage, text: str) -> ClientMessage:
    return replace(message, text="\n\n".join(filter(None, (text, message.text))))


def _added(path: Path) -> str:
    image = read_image(path)
    inform(f"Added the image {path}")
    return image
