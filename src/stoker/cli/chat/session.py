"""A chat joined to a server and to its record."""

import asyncio
import time
from contextlib import AsyncExitStack
from pathlib import Path

from stoker.cli.chat.connect import Connection, connect
from stoker.cli.chat.display import Remedies, ReplyDisplay, show_ending
from stoker.cli.terminal import show_note
from stoker.client.chat import Chat, Message
from stoker.client.images import find_images, read_image
from stoker.client.records import ChatRecords
from stoker.errors import InputError
from stoker.facts.reports import Note
from stoker.settings import Settings


class Session:
    """Each step runs on `runner`, which turns Ctrl-C into a cancellation and KeyboardInterrupt."""

    connection: Connection

    def __init__(
        self, settings: Settings, chat: Chat, records: ChatRecords, runner: asyncio.Runner
    ) -> None:
        self.chat = chat
        self.records = records
        self.runner = runner
        self.attachments: list[str] = []
        """Images that go with each message until one is answered."""
        self._settings = settings
        self._resources = AsyncExitStack()

    def connect(self) -> None:
        """Lets go of any earlier server first, so that two copies of a model are never loaded."""
        self.close()
        self.connection = connect(self._settings, self.chat, self.runner, self._resources)

    def close(self) -> None:
        self.runner.run(self._resources.aclose())

    def require_vision(self) -> None:
        if not self.connection.sees_images:
            raise InputError(
                f"{self.chat.model} cannot see images. Use a vision model, with its mmproj file."
            )

    def question(self, typed: str, piped: str = "") -> Message:
        """Only what the user typed is searched for images: piped text must not open files."""
        mentions = find_images(typed)
        if self.connection.sees_images:
            for written in mentions.missing:
                text = f"There is no file {written}, so it is sent as text. Check the path."
                show_note(Note("image-missing", text, "warning"))
        if mentions.found or self.attachments:
            self.require_vision()
        images = (*self.attachments, *map(_added, mentions.found))
        return Message("user", "\n\n".join(filter(None, (piped, mentions.text))), images)

    def answer(self, question: Message, remedies: Remedies) -> None:
        """The turn joins the chat once any of the answer was shown, however the reply ends."""
        display = ReplyDisplay(hide_thinking=self.chat.hide_thinking)
        request = self.chat.request(self.connection.served_as, question)
        began, ending = time.monotonic(), None
        try:
            ending = self.runner.run(self.connection.client.chat(request, display.add))
        finally:
            reply = display.message()
            if ending or reply.text:
                self.chat.messages += [question, reply]
                self.attachments = []
                self.save()
            display.close()
        if self.chat.think not in (None, "false") and not reply.thinking:
            show_note(Note("no-thinking", "The model did not think; it may not be able to."))
        show_ending(self.chat, ending, time.monotonic() - began, remedies)

    def save(self) -> None:
        """A full disk must not end the chat."""
        try:
            self.records.save(self.chat)
        except OSError as error:
            text = f"The chat could not be recorded ({error}), so --continue will miss this turn."
            show_note(Note("not-recorded", text, "warning"))


def _added(path: Path) -> str:
    image = read_image(path)
    show_note(Note("image-added", f"Added the image {path}"))
    return image
