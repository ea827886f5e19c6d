"""Does what `stoker run` was asked: load, answer, embed, show the prompt, or open a chat."""

import io
import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from stoker.cli.run.display import show_speeds
from stoker.cli.run.history import PIPED_MARK, ChatRecords, RecordedChat, RecordKind
from stoker.cli.run.inputs import (
    read_format,
    read_image,
    read_keep_alive,
    read_parameter,
    read_think,
    typed_text,
)
from stoker.cli.run.session import Session
from stoker.cli.stdin import read_piped
from stoker.cli.terminal import inform, show, show_json, warn
from stoker.client.model import ClientMessage
from stoker.connect import Connector, anchored, is_stored
from stoker.errors import ContextFullError, InputError, NotFoundError, StokerError
from stoker.models.names import is_hub_address
from stoker.settings import Settings

_NOTHING_TO_ANSWER = "There is nothing to answer. Give a PROMPT, or pipe text in."


@dataclass(frozen=True)
class RunArguments:
    """The command line. None means not given, so that a resumed chat keeps its own value."""

    words: Sequence[str]
    resume: bool
    system: str | None
    images: Sequence[Path]
    temperature: str | None
    seed: str | None
    max_tokens: str | None
    ctx_size: str | None
    reply_format: str | None
    as_json: bool
    think: str | None
    hide_thinking: bool | None
    verbose: bool | None
    no_word_wrap: bool | None
    keep_alive: str | None
    truncate: bool | None
    dimensions: int | None
    insecure: bool
    show_prompt: bool
    no_history: bool
    reads_input: bool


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


def start(options: RunArguments, connector: Connector) -> None:
    settings = connector.settings
    records = ChatRecords(
        settings.paths,
        recording=not (options.no_history or settings.no_history),
        kind=RecordKind.ANSWER if os.isatty(0) or os.isatty(2) else RecordKind.SCRIPT,
    )
    chat, prompt = _open_chat(options, settings, records)
    if any(message.text.startswith(PIPED_MARK) for message in chat.messages):
        warn("Piped input is not recorded, so the model no longer sees what was piped in earlier.")
    given = _read_input(options, prompt)
    if given.opens_chat:
        records.kind = RecordKind.CHAT
    _prepare_output()
    found = connector.find_or_pull(chat.model, insecure=options.insecure)
    session = Session(chat, records, connector, found)
    if given.is_empty:
        _only_load(session, given)
    else:
        _use(session, given, options)


def _open_chat(
    options: RunArguments, settings: Settings, records: ChatRecords
) -> tuple[RecordedChat, str | None]:
    """Returns the chat, new or resumed, and the prompt if any word is left for one."""
    words = list(options.words)
    if options.resume:
        names_model = words and _names_a_model(words[0], settings, records)
        chat = _resumed(records, anchored(words.pop(0), settings) if names_model else None)
    elif words:
        chat = RecordedChat(anchored(words.pop(0), settings))
    else:
        raise click.UsageError("Name a MODEL (`stoker list` shows yours), or use --continue.")
    _apply(options, chat)
    return chat, typed_text(" ".join(words)) if words else None


def _names_a_model(word: str, settings: Settings, records: ChatRecords) -> bool:
    looks_so = " " not in word and (is_hub_address(word) or word.lower().endswith(".gguf"))
    return looks_so or records.has_chat_with(anchored(word, settings)) or is_stored(word, settings)


def _resumed(records: ChatRecords, model: str | None) -> RecordedChat:
    if chat := records.resume(model):
        return chat
    raise NotFoundError(
        f"There is no chat{f' with {model}' if model else ''} to continue. "
        f"Start one with `stoker run {model or 'MODEL'}`."
    )


def _apply(options: RunArguments, chat: RecordedChat) -> None:
    for name in ("temperature", "seed", "max_tokens", "ctx_size"):
        if (text := getattr(options, name)) is not None:
            chat.parameters |= read_parameter(name.replace("_", "-"), [text])
    for name in ("hide_thinking", "verbose", "truncate"):
        if (value := getattr(options, name)) is not None:
            setattr(chat, name, value)
    if options.no_word_wrap is not None:
        chat.word_wrap = not options.no_word_wrap
    if options.think is not None:
        chat.think = read_think(options.think)
    if options.keep_alive:
        chat.keep_alive = read_keep_alive(options.keep_alive)
    if options.system is not None:
        chat.system = typed_text(options.system)
    if options.reply_format is not None:
        chat.reply_format = read_format(typed_text(options.reply_format))


def _read_input(options: RunArguments, prompt: str | None) -> _Input:
    images = [read_image(path) for path in options.images]
    in_terminal = sys.stdin is not None and sys.stdin.isatty()
    piped = ""
    if sys.stdin is not None and not in_terminal and options.reads_input:
        piped = read_piped()
    opens_chat = in_terminal and prompt is None and not options.show_prompt
    given = _Input(prompt or "", piped, images, opens_chat, prompt == "")
    if given.is_empty and (given.prompt or piped or options.show_prompt):
        raise InputError(_NOTHING_TO_ANSWER)
    if options.as_json and (opens_chat or given.is_empty):
        raise InputError("--json prints one answer. Give a PROMPT, or pipe text in.")
    return given


def _prepare_output() -> None:
    """Makes redirected output the same on every platform, and no character fatal."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        if not sys.stdout.isatty():
            sys.stdout.reconfigure(encoding="utf-8", newline="\n")
        sys.stdout.reconfigure(errors="replace")


def _only_load(session: Session, given: _Input) -> None:
    """Loads the model, as Ollama does for an empty prompt, or for none and no terminal."""
    if (remote := session.remote) is None:
        if not given.asks_to_load:
            raise InputError(_NOTHING_TO_ANSWER)
        session.open()
        inform("The model loads, but only a server keeps it loaded. Start one with `stoker serve`.")
    elif session.chat.keep_alive == 0:
        remote.unload(session.found.name)
    else:
        session.open()
        if not given.asks_to_load:
            inform("There is nothing to answer, so the model is only loaded.")


def _use(session: Session, given: _Input, options: RunArguments) -> None:
    began = time.monotonic()
    session.open()
    waited = time.monotonic() - began
    if given.images:
        session.require_vision()
        session.attachments = given.images
    try:
        if session.embeds:
            _embed(session, given, options, waited)
        elif given.opens_chat:
            from stoker.cli.run.repl import converse

            converse(session)
        elif options.show_prompt:
            _show_prompt(session, session.question(given.prompt), given.piped, options.as_json)
        else:
            question = session.question(given.prompt)
            session.answer(question, waited, given.piped, as_json=options.as_json)
    except ContextFullError as error:
        kept = " The chat is kept as it was." if session.chat.messages else ""
        advice = "Split the text." if session.embeds else session.remedies.more_room
        cut = "" if session.chat.truncate is not None else " --truncate cuts it to fit."
        raise StokerError(f"{error}{kept} {advice}{cut}") from error


def _embed(session: Session, given: _Input, options: RunArguments, waited: float) -> None:
    chat = session.chat
    if options.show_prompt:
        raise InputError(f"{chat.model} is an embedding model, which has no prompt to show.")
    if given.opens_chat:
        raise InputError(
            f"{chat.model} is an embedding model, so it cannot chat. "
            "Give it a PROMPT, or pipe text in."
        )
    text = "\n\n".join(filter(None, (given.piped, given.prompt)))
    reply = session.runner.run(
        session.open().embed([text], chat, options.dimensions, session.show_losses)
    )
    if options.as_json:
        counts = {"prompt_eval_count": reply.prompt_eval_count}
        show_json({"model": session.found.name, "embeddings": reply.embeddings, **counts})
    else:
        for vector in reply.embeddings:
            show(json.dumps(vector, separators=(",", ":")))
    if chat.verbose:
        show_speeds(reply, waited)


def _show_prompt(session: Session, question: ClientMessage, piped: str, as_json: bool) -> None:
    """Prints the rendered prompt, byte for byte unless to a terminal."""
    prompt = session.runner.run(
        session.open().render(*session.request(question, piped), session.show_losses)
    )
    if as_json:
        show_json({"model": session.found.name, "prompt": prompt})
    elif sys.stdout.isatty():
        show(prompt)
    else:
        click.echo(prompt.encode(), nl=False)
