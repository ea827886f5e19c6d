"""Chooses between one answer, one vector and a chat in the terminal."""

import asyncio
import io
import json
import sys
from contextlib import closing

from stoker.cli.address import with_address
from stoker.cli.chat.display import Remedies
from stoker.cli.chat.options import Options, open_chat
from stoker.cli.chat.piped import read_piped
from stoker.cli.chat.session import Session
from stoker.cli.terminal import show
from stoker.client.images import read_image
from stoker.client.records import ChatRecords
from stoker.client.wire import ContextFullError
from stoker.errors import InputError, StokerError
from stoker.settings import load_settings

_REMEDIES = Remedies("Send less, or give a larger --ctx-size.", "Raise --max-tokens.")


def start(options: Options) -> None:
    settings = with_address(load_settings(), options.host, options.port)
    records = ChatRecords(settings.paths, recording=not (options.no_history or settings.no_history))
    chat, prompt = open_chat(options, settings, records)
    images = [read_image(path) for path in options.images]
    in_terminal = sys.stdin is not None and sys.stdin.isatty()
    piped = ""
    if sys.stdin is not None and not in_terminal and options.wants_input is not False:
        piped = read_piped(optional=bool(prompt or images) and not options.wants_input)
    is_one_shot = bool(prompt.strip() or piped.strip() or not in_terminal)
    if is_one_shot and not (prompt.strip() or piped.strip() or images):
        raise InputError("There is nothing to answer. Give a PROMPT, or pipe text in.")
    _prepare_output()
    with asyncio.Runner() as runner, closing(Session(settings, chat, records, runner)) as session:
        session.connect()
        if images:
            session.require_vision()
            session.attachments = images
        if session.connection.embeds:
            _embed(session, "\n\n".join(filter(None, (piped, prompt))))
        elif is_one_shot:
            _answer_once(session, prompt, piped)
        else:
            from stoker.cli.chat.repl import converse

            converse(session)


def _prepare_output() -> None:
    """Redirected output is UTF-8 on every platform, and no character is fatal in a terminal."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")


def _embed(session: Session, text: str) -> None:
    if not text.strip():
        raise InputError(
            f"{session.chat.model} is an embedding model, so it cannot chat. "
            "Give it a PROMPT, or pipe text in."
        )
    connection = session.connection
    vector = session.runner.run(connection.client.embed(connection.served_as, text))
    show(json.dumps(vector, separators=(",", ":")))


def _answer_once(session: Session, prompt: str, piped: str) -> None:
    try:
        session.answer(session.question(prompt, piped), _REMEDIES)
    except ContextFullError as error:
        kept = " The chat is kept as it was." if session.chat.messages else ""
        raise StokerError(f"{error}{kept} {_REMEDIES.more_room}") from error
