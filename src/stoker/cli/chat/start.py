"""Chooses between loading, one answer, one vector, one prompt and a chat in the terminal."""

import asyncio
import io
import json
import os
import sys
import time
from contextlib import closing
from dataclasses import dataclass, replace

import click

from stoker.cli.chat.finding import Finder
from stoker.cli.chat.options import Options, open_chat
from stoker.cli.chat.piped import read_piped
from stoker.cli.chat.places import Local, Place
from stoker.cli.chat.reports import COMMAND_LINE, EMBEDDING, show_speeds
from stoker.cli.chat.session import Session
from stoker.cli.remote import locate
from stoker.cli.terminal import show, show_note
from stoker.client import inference
from stoker.client.chat import PIPED_MARK, Message
from stoker.client.images import read_image
from stoker.client.records import ChatRecords, Kind
from stoker.client.wire import ContextFullError
from stoker.errors import InputError, StokerError
from stoker.notes import Note

_NOTHING_TO_ANSWER = "There is nothing to answer. Give a PROMPT, or pipe text in."


@dataclass(frozen=True)
class _Input:
    prompt: str
    piped: str
    images: list[str]
    opens_chat: bool
    asks_to_load: bool
    """The prompt was given, and is empty."""

    @property
    def is_empty(self) -> bool:
        return not (self.opens_chat or self.prompt.strip() or self.piped.strip() or self.images)


def start(options: Options) -> None:
    settings, remote = locate(options.host, options.port)
    if options.require_gpu:
        settings = replace(settings, requires_gpu=True)
    records = ChatRecords(
        settings.paths,
        recording=not (options.no_history or settings.no_history),
        kind=Kind.ANSWER if os.isatty(0) or os.isatty(2) else Kind.SCRIPT,
    )
    chat, prompt = open_chat(options, settings, records)
    if any(message.text.startswith(PIPED_MARK) for message in chat.messages):
        text = "Piped input is not recorded, so the model no longer sees what was piped in earlier."
        show_note(Note("piped-not-recorded", text, "warning"))
    given = _read_input(options, prompt)
    if given.opens_chat:
        records.kind = Kind.CHAT
    _prepare_output()
    with (
        asyncio.Runner() as runner,
        closing(Finder(settings, runner, is_server_elsewhere=remote is not None)) as finder,
        closing(Session(settings, chat, records, runner, finder)) as session,
    ):
        place = finder.find_or_pull(chat.model, insecure=options.insecure)
        if given.is_empty:
            _only_load(session, place, given)
        else:
            _use(session, place, given, options)


def _read_input(options: Options, prompt: str | None) -> _Input:
    images = [read_image(path) for path in options.images]
    in_terminal = sys.stdin is not None and sys.stdin.isatty()
    piped = ""
    if sys.stdin is not None and not in_terminal and options.reads_input:
        piped = read_piped()
    opens_chat = in_terminal and prompt is None and not options.show_prompt
    given = _Input(prompt or "", piped, images, opens_chat, prompt == "")
    if given.is_empty and (given.prompt or piped or options.show_prompt):
        raise InputError(_NOTHING_TO_ANSWER)
    return given


def _prepare_output() -> None:
    """Redirected output is the same on every platform, and no character is fatal in a terminal."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        if not sys.stdout.isatty():
            sys.stdout.reconfigure(encoding="utf-8", newline="\n")
        sys.stdout.reconfigure(errors="replace")


def _only_load(session: Session, place: Place, given: _Input) -> None:
    """Scripts have Ollama load a model by an empty prompt, or by none and no terminal."""
    if isinstance(place, Local):
        if not given.asks_to_load:
            raise InputError(_NOTHING_TO_ANSWER)
        session.open(place)
        text = "The model loads, but only a server keeps it loaded. Start one with `stoker serve`."
        show_note(Note("not-kept", text))
    elif session.chat.keep_alive == 0:
        place.models.unload(place.name)
    else:
        session.open(place)
        if not given.asks_to_load:
            show_note(
                Note("only-loaded", "There is nothing to answer, so the model is only loaded.")
            )


def _use(session: Session, place: Place, given: _Input, options: Options) -> None:
    began = time.monotonic()
    session.open(place)
    waited = time.monotonic() - began
    if given.images:
        session.require_vision()
        session.attachments = given.images
    try:
        if session.connection.embeds:
            _embed(session, given, options, waited)
        elif given.opens_chat:
            from stoker.cli.chat.repl import converse

            converse(session)
        elif options.show_prompt:
            _show_prompt(session, session.question(given.prompt), given.piped)
        else:
            session.answer(session.question(given.prompt), COMMAND_LINE, waited, given.piped)
    except ContextFullError as error:
        kept = " The chat is kept as it was." if session.chat.messages else ""
        advice = "Split the text." if session.connection.embeds else COMMAND_LINE.more_room
        cut = "" if session.chat.truncate is not None else " --truncate cuts it to fit."
        raise StokerError(f"{error}{kept} {advice}{cut}") from error


def _embed(session: Session, given: _Input, options: Options, waited: float) -> None:
    chat, connection = session.chat, session.connection
    if options.show_prompt:
        raise InputError(f"{chat.model} is an embedding model, which has no prompt to show.")
    if given.opens_chat:
        raise InputError(
            f"{chat.model} is an embedding model, so it cannot chat. "
            "Give it a PROMPT, or pipe text in."
        )
    text = "\n\n".join(filter(None, (given.piped, given.prompt)))
    request = chat.terms(connection.place.name) | {"input": text, "dimensions": options.dimensions}
    vector, summary = session.runner.run(
        inference.embed(
            connection.client, request, lambda headers: session.reports.show(headers, EMBEDDING)
        )
    )
    show(json.dumps(vector, separators=(",", ":")))
    if chat.verbose:
        show_speeds(summary, waited)


def _show_prompt(session: Session, question: Message, piped: str) -> None:
    """Byte for byte, unless in a terminal."""
    connection = session.connection
    prompt = session.runner.run(
        inference.render_prompt(
            connection.client,
            session.request(question, piped),
            lambda headers: session.reports.show(headers, COMMAND_LINE),
        )
    )
    if sys.stdout.isatty():
        show(prompt)
    else:
        click.echo(prompt.encode(), nl=False)
