"""A chat with its settings, and the records that `--continue` resumes: one private file each."""

import hashlib
import secrets
import time
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from stoker.client.model import CallOptions, ClientMessage
from stoker.files import load_record, load_renewable, save_record
from stoker.models.names import plain_name
from stoker.settings import Paths

PIPED_MARK = "[Piped input, not recorded]"
"""It stands in a recorded message for the text that was piped in."""

KEPT_CHATS = 500
KEPT_INPUTS = 200
_MAX_INPUT_CHARACTERS = 20_000
_FORMAT = 1


@dataclass
class RecordedChat(CallOptions):
    """A conversation and its settings, as recorded. What is unset is left to the model."""

    model: str
    """A name, or an absolute path."""
    system: str | None = None
    hide_thinking: bool = False
    verbose: bool = False
    word_wrap: bool = True
    messages: list[ClientMessage] = field(default_factory=list)
    """Without the model's own, which the server puts first."""


@dataclass(frozen=True)
class _Inputs:
    entries: list[str]


class RecordKind(IntEnum):
    """Where a chat was held. Each kind is pruned apart, so a script pushes out nobody's chats."""

    CHAT = 0
    """It was held in the terminal chat."""
    ANSWER = 1
    """Its questions were given on a command line in a terminal."""
    SCRIPT = 2
    """No terminal saw any of it."""


class _Record(NamedTuple):
    """The parts of a file's name, `MOMENT-CONVERSATION[-KIND]-TAG.json`. The newest sorts last."""

    path: Path
    moment: int
    conversation: str
    kind: RecordKind

    @classmethod
    def at(cls, path: Path) -> "_Record":
        moment, conversation, mark = path.name.split("-")[:3]
        kind = RecordKind.__members__.get(mark.upper(), RecordKind.CHAT)
        return cls(path, int(moment), conversation, kind)


class ChatRecords:
    """Reads any chat, and keeps the file of the one in progress."""

    def __init__(
        self, paths: Paths, *, recording: bool, kind: RecordKind = RecordKind.CHAT
    ) -> None:
        self._folder = paths.data / "chats"
        self._inputs = self._folder / "inputs.json"
        self.recording = recording
        self.kind = kind
        """What this process makes. A resumed record keeps its own kind if that comes earlier."""
        self.start_another()

    def start_another(self) -> None:
        """Leaves the current chat's file as it is; the next save makes a new one."""
        self._current: _Record | None = None
        self.conversation = secrets.token_hex(8)
        """A server files the chat's snapshots under this id."""

    @property
    def has_current(self) -> bool:
        return self._current is not None

    def has_chat_with(self, model: str) -> bool:
        return bool(self._records(model))

    def resume(self, model: str | None) -> RecordedChat | None:
        """Loads the last chat, or the last with `model`. In a terminal, a script's comes last."""
        records = self._records(model)
        if self.kind is not RecordKind.SCRIPT:
            records.sort(key=lambda record: record.kind is not RecordKind.SCRIPT)
        for record in reversed(records):
            if chat := load_record(record.path, RecordedChat, _FORMAT):
                self._current, self.conversation = record, record.conversation
                return chat
        return None

    def save(self, chat: RecordedChat) -> list[str]:
        """Returns the ids of the old chats that it pruned.

        Each save takes a new name, so two processes that resume one chat both keep theirs.
        """
        if not self.recording:
            return []
        self._make_folder()
        older, replaced = self._records(), self._current
        kind = min(self.kind, replaced.kind) if replaced else self.kind
        # The order must hold even if the clock is set back.
        moment = max(time.time_ns(), older[-1].moment + 1 if older else 0)
        mark = "" if kind is RecordKind.CHAT else f"-{kind.name.lower()}"
        path = self._folder / f"{moment:020}-{self.conversation}{mark}-{_tag(chat.model)}.json"
        save_record(path, chat, _FORMAT)
        self._current = _Record.at(path)
        if replaced:
            replaced.path.unlink(missing_ok=True)
        pruned = [old for old in older if old.kind is kind and old != replaced][: 1 - KEPT_CHATS]
        for old in pruned:
            old.path.unlink(missing_ok=True)
        return [old.conversation for old in pruned]

    def delete_current(self) -> None:
        if self._current:
            self._current.path.unlink(missing_ok=True)

    def inputs(self) -> list[str]:
        """Returns what was typed at the prompt, oldest first."""
        record = load_renewable(self._inputs, _Inputs, _FORMAT)
        return record.entries if record else []

    def add_input(self, text: str) -> None:
        if self.recording and len(text) <= _MAX_INPUT_CHARACTERS:
            self._make_folder()
            save_record(self._inputs, _Inputs([*self.inputs(), text][-KEPT_INPUTS:]), _FORMAT)

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _records(self, model: str | None = None) -> list[_Record]:
        pattern = f"{'[0-9]' * 20}-*-{_tag(model) if model else '*'}.json"
        return [_Record.at(path) for path in sorted(self._folder.glob(pattern))]


def _tag(model: str) -> str:
    return hashlib.sha256(plain_name(model).encode(errors="replace")).hexdigest()[:16]
