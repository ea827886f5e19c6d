"""From the command line to a chat, new or resumed, and the settings that reach its server."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import msgspec

from stoker.client.chat import Chat
from stoker.client.names import anchored, is_stored
from stoker.client.records import ChatRecords
from stoker.errors import InputError, NotFoundError
from stoker.files import decode_text
from stoker.settings import Settings
from stoker.store import Store
from stoker.store.names import is_hub_address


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
    no_history: bool
    wants_input: bool | None
    host: str | None
    port: int | None


def typed_text(text: str) -> str:
    """Arguments and keys that are not UTF-8 arrive as surrogates, which JSON cannot carry."""
    return decode_text(text.encode(errors="surrogateescape"), "The message")


def open_chat(options: Options, settings: Settings, records: ChatRecords) -> tuple[Chat, str]:
    """The chat, and the words that are left for the prompt."""
    words, store = list(options.words), Store(settings.paths)
    if options.resume:
        names_model = words and _names_a_model(words[0], store, records)
        chat = _resumed(records, anchored(words.pop(0), store) if names_model else None)
    elif words:
        chat = Chat(anchored(words.pop(0), store))
    else:
        raise click.UsageError("Name a MODEL (`stoker list` shows yours), or use --continue.")
    _apply(options, chat)
    return chat, typed_text(" ".join(words))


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
            chat.set_parameter(name.replace("_", "-"), [text])
    for name in ("think", "hide_thinking", "verbose"):
        if (value := getattr(options, name)) is not None:
            setattr(chat, name, value)
    if options.system is not None:
        chat.system = typed_text(options.system)
    if options.reply_format is not None:
        chat.reply_format = _schema(typed_text(options.reply_format).strip())


def _schema(text: str) -> dict[str, Any] | None:
    if text.lower() in ("", "text"):
        return None
    if text.lower() == "json":
        return {"type": "object"}
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"--format cannot be read ({error}). Give json, text or a JSON schema."
        ) from error
