"""The chat in a terminal: the prompt, its keys and history, and the loop that reads it."""

import contextlib
import re
import sys
from collections.abc import Iterable

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import History
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from stoker.cli.run.commands import (
    LEAVING,
    is_command,
    next_words,
    run_command,
    show_model_messages,
)
from stoker.cli.run.display import TERMINAL_CHAT
from stoker.cli.run.history import ChatRecords
from stoker.cli.run.inputs import typed_text, unquoted
from stoker.cli.run.session import Session
from stoker.cli.terminal import show_error, show_note, show_status
from stoker.client.wire import ContextFullError
from stoker.errors import InputError, StokerError
from stoker.files import decode_text
from stoker.notes import Note

_OPENING_QUOTES = re.compile(r'\s*(?:/set\s+system\s+)?"""', re.IGNORECASE)
_RECALLED_CHARACTERS = 400


class _LineDroppedError(Exception):
    """Stands for Ctrl-C at the prompt, as KeyboardInterrupt would break out of the event loop."""


class _EditorWantedError(Exception):
    """Closes the prompt on Ctrl-G, so that the editor has the terminal to itself."""


class _CommandCompleter(Completer):
    def get_completions(
        self, document: Document, complete_event: CompleteEvent
    ) -> Iterable[Completion]:
        typed = document.text_before_cursor.lower()
        before, _, begun = typed.rpartition(" ")
        for word in next_words(before.split()) if typed.startswith("/") else ():
            if word.startswith(begun):
                yield Completion(f"{word} ", -len(begun), display=word)


class _RecordedHistory(History):
    def __init__(self, records: ChatRecords) -> None:
        super().__init__()
        self._records = records
        try:
            self._earlier = records.inputs()
        except (StokerError, OSError) as error:
            self._earlier = []
            show_note(Note("inputs-unreadable", str(error), "warning"))

    def load_history_strings(self) -> Iterable[str]:
        return reversed(self._earlier)

    def store_string(self, string: str) -> None:
        if string.strip() in LEAVING:
            return
        # The same fault is reported when the history is loaded, or the chat is saved.
        with contextlib.suppress(StokerError, OSError):
            self._records.add_input(typed_text(string))


def converse(session: Session) -> None:
    prompt: PromptSession[str] = PromptSession(
        ">>> ",
        multiline=True,
        prompt_continuation="... ",
        placeholder=[("fg:ansibrightblack", "Send a message (/? for help)")],
        history=_RecordedHistory(session.records),
        completer=_CommandCompleter(),
        complete_style=CompleteStyle.READLINE_LIKE,
        key_bindings=_key_bindings(),
        output=create_output(sys.stderr),
        enable_suspend=True,
        interrupt_exception=_LineDroppedError,
    )
    show_model_messages(session)
    _recall(session)
    while True:
        try:
            _handle(session, typed_text(_read(session, prompt)).strip())
        except EOFError:
            return
        except _LineDroppedError:
            if not prompt.default_buffer.text:
                show_status("Use Ctrl-D or /bye to leave.")
        except KeyboardInterrupt:
            show_status("\nStopped.\n")
        except ContextFullError as error:
            kept = "The chat is kept, and Up recalls your message."
            show_error(f"{error} {kept} {TERMINAL_CHAT.more_room}")
        except (StokerError, OSError) as error:
            if isinstance(error, BrokenPipeError):
                raise
            show_error(str(error))


def _is_unfinished(text: str) -> bool:
    opening = _OPENING_QUOTES.match(text)
    return opening is not None and not text[opening.end() :].rstrip().endswith('"""')


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send_or_continue(event: KeyPressEvent) -> None:
        if _is_unfinished(event.current_buffer.text):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-g", filter=~is_searching)
    def open_editor(event: KeyPressEvent) -> None:
        event.app.exit(exception=_EditorWantedError)

    return keys


def _read(session: Session, prompt: PromptSession[str]) -> str:
    draft = ""
    while True:
        try:
            return session.runner.run(prompt.prompt_async(default=draft, handle_sigint=False))
        except _EditorWantedError:
            draft = _edited(prompt.default_buffer.text, session.settings.editor)


def _edited(text: str, editor: str | None) -> str:
    try:
        saved = click.edit(text.encode(errors="surrogateescape"), editor, require_save=False)
        return decode_text(saved or b"", "The edited message").rstrip("\n")
    except (click.ClickException, InputError) as error:
        show_error(f"{str(error).rstrip('.')}. STOKER_EDITOR names the editor.")
        return text


def _handle(session: Session, line: str) -> None:
    if is_command(line):
        run_command(session, line)
    elif (text := unquoted(line)).strip():
        session.answer(session.question(text), TERMINAL_CHAT)
        show_status("")


def _recall(session: Session) -> None:
    """Shows where a resumed chat left off."""
    if messages := session.chat.messages:
        show_status(f"Continuing with {session.chat.model} after {len(messages) // 2} turn(s):")
        for mark, message in zip((">>> ", ""), messages[-2:], strict=False):
            cut = "..." if len(message.text) > _RECALLED_CHARACTERS else ""
            show_status(f"{mark}{cut}{message.text[-_RECALLED_CHARACTERS:]}")
        show_status("")
