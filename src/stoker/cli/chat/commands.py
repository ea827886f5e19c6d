"""The slash commands of the terminal chat."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass

from stoker.cli.chat.session import Session
from stoker.cli.terminal import show_status
from stoker.client.parameters import PARAMETERS
from stoker.errors import InputError, StokerError

LEAVING = ("/bye", "/exit")
_KEYS = {
    '"""': "Begin and end a message of several lines",
    "Alt-Enter": "Start a new line",
    "Up, Down, Ctrl-R": "Recall what you typed",
    "Ctrl-C": "Stop the reply",
    "PATH.png": "Show the model an image (PNG, JPEG, GIF or BMP)",
}


@dataclass(frozen=True)
class Command:
    names: tuple[str, ...]
    arguments: str
    summary: str
    action: Callable[[Session, str], None]
    """Given the text after the name. Raises EOFError to end the chat, as Ctrl-D does."""


def _leave(session: Session, text: str) -> None:
    raise EOFError


def _clear(session: Session, text: str) -> None:
    had_record = session.records.has_current
    session.chat.messages.clear()
    session.attachments = []
    session.records.start_another()
    if had_record:
        session.save()
    show_status("Cleared the conversation; its settings stay.")


def _help(session: Session, text: str) -> None:
    rows = {f"{', '.join(each.names)} {each.arguments}": each.summary for each in COMMANDS} | _KEYS
    width = max(map(len, rows)) + 2
    for name, summary in rows.items():
        show_status(f"  {name:{width}}{summary}")


def _set_system(session: Session, text: str) -> None:
    if not text:
        raise InputError('Give the message after /set system, or "" to remove it.')
    session.chat.system = None if text == '""' else unquoted(text)
    _keep_settings(session)
    show_status("Set the system message." if session.chat.system else "Removed the system message.")


def _set_parameter(session: Session, text: str) -> None:
    try:
        name, first, *more = shlex.split(text)
    except ValueError:
        raise InputError(
            "Write /set parameter NAME VALUE, with any quotes closed. "
            f"The names are {', '.join(PARAMETERS)}."
        ) from None
    context_size = session.chat.context_size
    session.chat.set_parameter(name, [first, *more])
    if session.chat.context_size != context_size:
        try:
            session.connect()
        except (StokerError, KeyboardInterrupt):
            session.chat.context_size = context_size
            session.connect()
            raise
    _keep_settings(session)
    show_status(f"Set {name} to {' '.join([first, *more])}.")


def _keep_settings(session: Session) -> None:
    """A chat with no turn yet is not recorded, so that it does not hide the last real one."""
    if session.records.has_current:
        session.save()


COMMANDS = (
    Command(("/set system",), "TEXT", "Set the system message", _set_system),
    Command(("/set parameter",), "NAME VALUE", "Set temperature, num_ctx, ...", _set_parameter),
    Command(("/clear",), "", "Forget the conversation, keep the settings", _clear),
    Command(LEAVING, "", "Leave (also Ctrl-D)", _leave),
    Command(("/?", "/help"), "", "Show this list", _help),
)


def unquoted(text: str) -> str:
    """The text inside triple quotes, if it is in them."""
    if len(text) >= len('""""""') and text.startswith('"""') and text.endswith('"""'):
        return text[3:-3].strip("\n")
    return text


def is_command(line: str) -> bool:
    """A first word with a second slash or a dot is a path."""
    return line.startswith("/") and not {"/", ".", "\\"} & set(line.split()[0][1:])


def run_command(session: Session, line: str) -> None:
    for command in COMMANDS:
        for name in map(str.split, command.names):
            words = line.split(maxsplit=len(name))
            if [word.lower() for word in words[: len(name)]] == name:
                return command.action(session, "".join(words[len(name) :]))
    raise InputError(f"There is no command {' '.join(line.split()[:2])!r}. Type /? for the list.")
