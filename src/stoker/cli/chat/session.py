"""A chat joined to a server and to its record."""

import asyncio
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker.cli.chat.connect import (
    Connection,
    connect,
    launch_options,
    loading,
    require_gpu,
    reranker_refused,
)
from stoker.cli.chat.display import ReplyDisplay
from stoker.cli.chat.finding import Finder
from stoker.cli.chat.places import Place, Served
from stoker.cli.chat.reports import HeaderReports, Remedies, show_cut_reply, show_speeds
from stoker.cli.terminal import show_note
from stoker.client import inference
from stoker.client.chat import PIPED_MARK, Chat, Message
from stoker.client.images import find_images, read_image
from stoker.client.records import ChatRecords, Kind
from stoker.client.wire import ServerError
from stoker.errors import InputError, StokerError
from stoker.notes import Note
from stoker.settings import Settings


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
                inference.stream_chat(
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
                    self.runner.run(inference.load_embedder(client, terms))
                else:
                    self.runner.run(inference.load(client, terms | {"think": chat.think}))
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
