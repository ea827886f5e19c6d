"""The chat in a terminal. `converse` reads its prompt, and `COMMANDS` lists its slash commands."""

import contextlib
import re
import shlex
import sys
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import History
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from stoker.cli.models import create_with_progress, show_info, show_models
from stoker.cli.run import inputs
from stoker.cli.run.history import ChatRecords
from stoker.cli.run.session import Session
from stoker.cli.terminal import show, show_error, show_status, warn
from stoker.connect import anchored
from stoker.describe import parameter_lines
from stoker.errors import ContextFullError, InputError, NotFoundError, StokerError
from stoker.files import decode_text
from stoker.models.model import OPTIONS, ModelfileInstructions
from stoker.models.names import parse_name, plain_name

_OPENING_QUOTES = re.compile(r'\s*(?:/set\s+system\s+)?"""', re.IGNORECASE)
_RECALLED_CHARACTERS = 400
_ABSENT = {"license": "license", "system": "system message", "template": "prompt template"}
_LEAVING = ("/bye", "/exit")
_SHORTCUTS = {
    "Ctrl-A, Ctrl-E": "Go to the start, or the end, of the line",
    "Alt-B, Alt-F": "Go back, or forward, one word",
    "Ctrl-K, Ctrl-U": "Delete what is after, or before, the cursor",
    "Ctrl-W": "Delete the word before the cursor",
    "Alt-Enter": "Start a new line",
    "Up, Down, Ctrl-R": "Recall what you typed",
    "Tab": "Complete a command",
    "Ctrl-G": "Write the message in your editor",
    "Ctrl-L": "Clear the screen",
    "Ctrl-C": "Stop the reply, or drop the line",
    "Ctrl-D": "Leave",
}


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
            warn(str(error))

    def load_history_strings(self) -> Iterable[str]:
        return reversed(self._earlier)

    def store_string(self, string: str) -> None:
        if string.strip() in _LEAVING:
            return
        # The same fault is reported when the history is loaded, or the chat is saved.
        with contextlib.suppress(StokerError, OSError):
            self._records.add_input(inputs.typed_text(string))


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
    _show_model_messages(session)
    _recall(session)
    while True:
        try:
            _handle(session, inputs.typed_text(_read(session, prompt)).strip())
        except EOFError:
            return
        except _LineDroppedError:
            if not prompt.default_buffer.text:
                show_status("Use Ctrl-D or /bye to leave.")
        except KeyboardInterrupt:
            show_status("\nStopped.\n")
        except ContextFullError as error:
            kept = "The chat is kept, and Up recalls your message."
            show_error(f"{error} {kept} {session.remedies.more_room}")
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
    if _is_command(line):
        _run_command(session, line)
    elif (text := inputs.unquoted(line)).strip():
        session.answer(session.question(text))
        show_status("")


def _recall(session: Session) -> None:
    """Shows where a resumed chat left off."""
    if messages := session.chat.messages:
        show_status(f"Continuing with {session.chat.model} after {len(messages) // 2} turn(s):")
        for mark, message in zip((">>> ", ""), messages[-2:], strict=False):
            cut = "..." if len(message.text) > _RECALLED_CHARACTERS else ""
            show_status(f"{mark}{cut}{message.text[-_RECALLED_CHARACTERS:]}")
        show_status("")


@dataclass(frozen=True)
class SlashCommand:
    name: str
    """One word, or two for a member of a group such as `/set`."""
    summary: str
    action: Callable[[Session, str], None]
    """Takes the text after the name, and raises EOFError to end the chat, as Ctrl-D does."""
    arguments: str = ""
    choices: tuple[str, ...] = ()
    """What Tab offers for the first argument."""


def _is_command(line: str) -> bool:
    """Tells a command from a path, whose first word has a second slash or a dot."""
    return line.startswith("/") and not {"/", ".", "\\"} & set(line.split()[0][1:])


def _run_command(session: Session, line: str) -> None:
    for length in (2, 1):
        words = line.split(maxsplit=length)
        if command := _BY_NAME.get(" ".join(words[:length]).lower()):
            return command.action(session, "".join(words[length:]))
    raise _unknown(line.split()[0])


def next_words(before: list[str]) -> list[str]:
    """Returns the words that may follow those of a command that are typed so far."""
    phrases = [
        [*name.split(), *choice]
        for name, command in _BY_NAME.items()
        for choice in [[word] for word in command.choices] or [[]]
    ]
    depth = len(before)
    return sorted({words[depth] for words in phrases if words[:depth] == before and words[depth:]})


def _show_model_messages(session: Session) -> None:
    for message in session.model_messages:
        if message.get("role") == "user":
            show_status(f">>> {message.get('content', '')}")
        elif message.get("role") == "assistant":
            show_status(f"{message.get('content', '')}\n")


def _set_mode(mode: str, values: Mapping[str, object], session: Session, text: str) -> None:
    session.change(**values)
    show_status(f"Set '{mode}' mode.")


def _set_history(is_kept: bool, session: Session, text: str) -> None:
    session.records.recording = is_kept
    show_status(f"Set '{'history' if is_kept else 'nohistory'}' mode.")


def _set_system(session: Session, text: str) -> None:
    if not text:
        raise InputError('Give the message after /set system, or "" to remove it.')
    session.change(system=None if text == '""' else inputs.unquoted(text))
    show_status(
        "Set system message." if session.chat.system else "Removed this chat's system message."
    )


def _set_format(session: Session, text: str) -> None:
    if not text:
        raise InputError("Give json or a JSON schema after /set format.")
    session.change(reply_format=inputs.read_format(text))
    show_status(f"Set format to '{text}' mode.")


def _set_think(session: Session, text: str) -> None:
    session.change(think=inputs.read_think(text or "true"))
    if session.chat.think is not None:
        show_status(f"Set 'think' mode to '{text}'." if text else "Set 'think' mode.")


def _set_parameter(session: Session, text: str) -> None:
    words = _words(text)
    if len(words) < 2:
        raise InputError(f"Write /set parameter NAME VALUE. The names are {', '.join(OPTIONS)}.")
    if given := inputs.read_parameter(words[0], words[1:]):
        session.change(parameters=session.chat.parameters | given)
        show_status(f"Set parameter '{words[0]}' to '{', '.join(words[1:])}'")


def _words(text: str) -> list[str]:
    """Splits as a shell does, but a backslash or an open quote is part of a stop string."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
    try:
        return list(lexer)
    except ValueError:
        return text.split()


def _show_part(part: str, session: Session, text: str) -> None:
    """Shows part of the model with, as in Ollama, the chat's system message and parameters."""
    chat = session.chat
    if part == "parameters":
        _show_parameters("Model", session.description.parameters)
        _show_parameters("User", parameter_lines(chat.parameters))
        return
    shown = session.runner.run(session.open().describe(chat.system or "", chat.parameters))
    if part == "info":
        show_info(shown)
    elif value := getattr(shown, part):
        show(value.removesuffix("\n") + "\n")
    else:
        show_status(f"No {_ABSENT.get(part, part)} was specified for this model.")


def _show_parameters(owner: str, lines: str) -> None:
    show(f"{owner} defined parameters:\n{textwrap.indent(lines or 'None.', '  ')}\n")


def _list(session: Session, text: str) -> None:
    show_models(session.settings, session.remote, text)


def _load(session: Session, text: str) -> None:
    if not text:
        raise InputError("Write /load MODEL. /list shows the models.")
    reference = anchored(text.strip("\"'"), session.settings)
    show_status(f"Loading model '{text}'")
    try:
        found = session.connector.find(reference)
    except NotFoundError:
        raise NotFoundError(
            f"Couldn't find model '{text}'. /list shows the models, and `stoker pull` gets more."
        ) from None
    session.switch(reference, found)
    _show_model_messages(session)


def _save(session: Session, text: str) -> None:
    from stoker.fetch.create import Creation

    if not text:
        raise InputError("Write /save MODEL, with a name for the new model.")
    parse_name(text)
    chat, found = session.chat, session.found
    # New messages replace those of the base, and with none they are inherited.
    turns = [message.as_json() for message in chat.messages]
    added = ModelfileInstructions(
        system=chat.system or "",
        parameters=chat.parameters,
        messages=(*session.model_messages, *turns) if turns else (),
    )
    if found.local and found.local.origin == "file":
        paths = filter(None, (*found.local.weights, found.local.projector))
        creation = Creation(files={path.name: path for path in paths}, instructions=added)
    else:
        creation = Creation(base=found.name, instructions=added)
    create_with_progress(text, creation, session.settings, session.remote)
    show_status(f"Created new model '{text}'")
    if plain_name(text) == plain_name(found.name):
        # The turns are now the model's own, and would reach it twice.
        session.switch(text, session.connector.find(text))


def _leave(session: Session, text: str) -> None:
    raise EOFError


def _clear(session: Session, text: str) -> None:
    session.clear()
    show_status("Cleared session context. The settings stay.")


def _help(session: Session, text: str) -> None:
    topic = text.lower().removeprefix("/")
    if topic in ("shortcut", "shortcuts"):
        _show_rows("Available keyboard shortcuts:", _SHORTCUTS)
    elif members := _members(f"/{topic}"):
        _show_commands(members)
    else:
        _show_commands(command for command in COMMANDS if " " not in command.name)
        show_status('Use """ to begin and end a message of several lines.')
        if session.sees_images:
            show_status("Put an image's path in a message to show it to the model.")


def _group(name: str, summary: str) -> SlashCommand:
    def list_members(session: Session, text: str) -> None:
        if text:
            raise _unknown(f"{name} {text.split()[0]}")
        _show_commands(_members(name))

    return SlashCommand(name, summary, list_members)


def _members(group: str) -> list[SlashCommand]:
    return [command for command in COMMANDS if command.name.startswith(f"{group} ")]


def _show_commands(commands: Iterable[SlashCommand]) -> None:
    rows = {f"{each.name} {each.arguments}".strip(): each.summary for each in commands}
    _show_rows("Available Commands:", rows)


def _show_rows(title: str, rows: dict[str, str]) -> None:
    width = max(map(len, rows)) + 3
    show_status("\n".join([title, *(f"  {name:{width}}{text}" for name, text in rows.items()), ""]))


def _switch(mode: str, summary: str, **values: object) -> SlashCommand:
    return SlashCommand(f"/set {mode}", summary, partial(_set_mode, mode, values))


def _part(part: str, summary: str) -> SlashCommand:
    return SlashCommand(f"/show {part}", summary, partial(_show_part, part))


def _unknown(name: str) -> InputError:
    return InputError(f"Unknown command {name!r}. Type /? for help.")


COMMANDS = (
    _group("/set", "Change a setting of this chat"),
    SlashCommand(
        "/set parameter",
        "Set temperature, num_ctx, ...",
        _set_parameter,
        "NAME VALUE",
        tuple(OPTIONS),
    ),
    SlashCommand("/set system", 'Set the system message; "" removes it', _set_system, "TEXT"),
    SlashCommand("/set format", "Answer in JSON", _set_format, "json|SCHEMA", ("json",)),
    _switch("noformat", "Answer in free text", reply_format=None),
    SlashCommand(
        "/set think", "Think before answering", _set_think, "[LEVEL]", inputs.THINK_LEVELS
    ),
    _switch("nothink", "Answer without thinking", think=False),
    _switch("verbose", "Show counts and speeds after each reply", verbose=True),
    _switch("quiet", "Leave them out", verbose=False),
    _switch("wordwrap", "Break lines between words", word_wrap=True),
    _switch("nowordwrap", "Leave line breaks to the terminal", word_wrap=False),
    SlashCommand("/set history", "Record this chat", partial(_set_history, True)),
    SlashCommand("/set nohistory", "Stop recording it", partial(_set_history, False)),
    _group("/show", "Show information about the model"),
    _part("info", "Show the model's details"),
    _part("license", "Show its license"),
    _part("modelfile", "Show its Modelfile"),
    _part("parameters", "Show its parameters, and those of this chat"),
    _part("system", "Show the system message"),
    _part("template", "Show its prompt template"),
    SlashCommand("/list", "List the models", _list, "[PREFIX]"),
    SlashCommand("/load", "Start a chat with another model", _load, "MODEL"),
    SlashCommand("/save", "Save this chat and its settings as a model", _save, "MODEL"),
    SlashCommand("/clear", "Delete the conversation, keep the settings", _clear),
    SlashCommand("/bye", "Leave (also /exit and Ctrl-D)", _leave),
    SlashCommand(
        "/?", "Show help (also /help)", _help, "[set|show|shortcuts]", ("set", "show", "shortcuts")
    ),
)
_BY_NAME = {command.name: command for command in COMMANDS}
_BY_NAME |= {"/exit": _BY_NAME["/bye"], "/help": _BY_NAME["/?"]}
