"""The members of `/set`."""

import shlex
from collections.abc import Mapping

from stoker.cli.chat.session import Session
from stoker.cli.chat.values import read_format, read_parameter, read_think, unquoted
from stoker.cli.terminal import show_status
from stoker.errors import InputError
from stoker.models.model import OPTIONS


def switch(mode: str, values: Mapping[str, object], session: Session, text: str) -> None:
    session.change(**values)
    show_status(f"Set '{mode}' mode.")


def history(is_kept: bool, session: Session, text: str) -> None:
    session.records.recording = is_kept
    show_status(f"Set '{'history' if is_kept else 'nohistory'}' mode.")


def system(session: Session, text: str) -> None:
    if not text:
        raise InputError('Give the message after /set system, or "" to remove it.')
    session.change(system=None if text == '""' else unquoted(text))
    show_status(
        "Set system message." if session.chat.system else "Removed this chat's system message."
    )


def reply_format(session: Session, text: str) -> None:
    if not text:
        raise InputError("Give json or a JSON schema after /set format.")
    session.change(reply_format=read_format(text))
    show_status(f"Set format to '{text}' mode.")


def think(session: Session, text: str) -> None:
    session.change(think=read_think(text or "true"))
    if session.chat.think is not None:
        show_status(f"Set 'think' mode to '{text}'." if text else "Set 'think' mode.")


def parameter(session: Session, text: str) -> None:
    words = _words(text)
    if len(words) < 2:
        raise InputError(f"Write /set parameter NAME VALUE. The names are {', '.join(OPTIONS)}.")
    if given := read_parameter(words[0], words[1:]):
        session.change(parameters=session.chat.parameters | given)
        show_status(f"Set parameter '{words[0]}' to '{', '.join(words[1:])}'")


def _words(text: str) -> list[str]:
    """Quotes group words. A backslash, or a quote left open, is part of a stop string."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
    try:
        return list(lexer)
    except ValueError:
        return text.split()
