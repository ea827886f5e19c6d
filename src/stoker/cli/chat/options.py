"""From the command line to a chat, new or resumed, and the settings that reach its server."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from stoker.cli.chat.values import (
    read_format,
    read_keep_alive,
    read_parameter,
    read_think,
    typed_text,
)
from stoker.client.chat import Chat
from stoker.client.names import anchored, is_stored
from stoker.client.records import ChatRecords
from stoker.errors import NotFoundError
from stoker.models.names import is_hub_address
from stoker.models.store import Store
from stoker.settings import Settings


@dataclass(frozen=True)
class Options:
    """None means not given, so that a resumed chat keeps its own value."""

    words: Sequence[str]
    resume: bool
    system: str | None
    images: Sequence[Path]
    temperature: str | None
    seed: str | None
    max_tokens: str | None
    ctx_size: str | None
    reply_format: str | None
    think: str | None
    hide_thinking: bool | None
    verbose: bool | None
    no_word_wrap: bool | None
    keep_alive: str | None
    truncate: bool | None
    dimensions: int | None
    insecure: bool
    require_gpu: bool
    show_prompt: bool
    no_history: bool
    reads_input: bool
    host: str | None
    port: int | None


def open_chat(
    options: Options, settings: Settings, records: ChatRecords
) -> tuple[Chat, str | None]:
    """The chat, and the prompt if any word is left for one."""
    words, store = list(options.words), Store(settings.paths)
    if options.resume:
        names_model = words and _names_a_model(words[0], store, records)
        chat = _resumed(records, anchored(words.pop(0), store) if names_model else None)
    elif words:
        chat = Chat(anchored(words.pop(0), store))
    else:
        raise click.UsageError("Name a MODEL (`stoker list` shows yours), or use --continue.")
    _apply(options, chat)
    return chat, typed_text(" ".join(words)) if words else None


def _names_a_model(word: str, store: Store, records: ChatRecords) -> bool:
    looks_so = " " not in word and (is_hub_address(word) or word.lower().endswith(".gguf"))
    return looks_so or records.has_chat_with(anchored(word, store)) or is_stored(word, store)


def _resumed(records: ChatRecords, model: str | None) -> Chat:
    if chat := records.resume(model):
        return chat
    raise NotFoundError(
        f"There is no chat{f' with {model}' if model else ''} to continue. "
        f"Start one with `stoker run {model or 'MODEL'}`."
    )


def _apply(options: Options, chat: Chat) -> None:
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
