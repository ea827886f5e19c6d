"""The slash commands of the terminal chat: their table, its help, and their completion.

The members of `/set`.

The slash commands about models: `/show`, `/list`, `/load` and `/save`.
"""

import shlex
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from stoker.cli import models as model_views
from stoker.cli.run.history import THINK_LEVELS
from stoker.cli.run.inputs import read_format, read_parameter, read_think, unquoted
from stoker.cli.run.session import Session
from stoker.cli.terminal import show, show_status
from stoker.client.names import anchored, canonical
from stoker.describe import parameter_lines
from stoker.errors import InputError, NotFoundError
from stoker.models.model import OPTIONS, ModelfileInstructions
from stoker.models.names import parse_name
from stoker.models.store import Store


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


_ABSENT = {"license": "license", "system": "system message", "template": "prompt template"}


def show_part(part: str, session: Session, text: str) -> None:
    """As in Ollama, the chat's own system message and parameters are part of what is shown."""
    chat, place = session.chat, session.connection.place
    if part == "parameters":
        _show_parameters("Model", place.describe(ModelfileInstructions()).parameters)
        _show_parameters("User", parameter_lines(chat.parameters))
        return
    shown = place.describe(
        ModelfileInstructions(system=chat.system or "", parameters=chat.parameters)
    )
    if part == "info":
        model_views.show_info(shown)
    elif value := getattr(shown, part):
        show(value.removesuffix("\n") + "\n")
    else:
        show_status(f"No {_ABSENT.get(part, part)} was specified for this model.")


def _show_parameters(owner: str, lines: str) -> None:
    show(f"{owner} defined parameters:\n{textwrap.indent(lines or 'None.', '  ')}\n")


def list_models(session: Session, text: str) -> None:
    session.connection.place.show_list(text)


def load(session: Session, text: str) -> None:
    if not text:
        raise InputError("Write /load MODEL. /list shows the models.")
    reference = anchored(text.strip("\"'"), Store(session.settings.paths))
    show_status(f"Loading model '{text}'")
    try:
        place = session.finder.find(reference)
    except NotFoundError:
        raise NotFoundError(
            f"Couldn't find model '{text}'. /list shows the models, and `stoker pull` gets more."
        ) from None
    session.switch(reference, place)
    show_model_messages(session)


def save(session: Session, text: str) -> None:
    if not text:
        raise InputError("Write /save MODEL, with a name for the new model.")
    parse_name(text)
    chat, place = session.chat, session.connection.place
    # New messages replace those of the base, and with none they are inherited.
    turns = [message.as_json() for message in chat.messages]
    messages = (*place.messages(), *turns) if turns else ()
    place.save_as(
        text,
        ModelfileInstructions(
            system=chat.system or "", parameters=chat.parameters, messages=messages
        ),
    )
    show_status(f"Created new model '{text}'")
    if canonical(text) == canonical(place.name):
        # The turns are now the model's own, and would reach it twice.
        session.switch(text, session.finder.find(text))


def show_model_messages(session: Session) -> None:
    for message in session.connection.place.messages():
        if message.get("role") == "user":
            show_status(f">>> {message.get('content', '')}")
        elif message.get("role") == "assistant":
            show_status(f"{message.get('content', '')}\n")


LEAVING = ("/bye", "/exit")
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


@dataclass(frozen=True)
class Command:
    name: str
    """One word, or two for a member of a group such as `/set`."""
    summary: str
    action: Callable[[Session, str], None]
    """Given the text after the name. Raises EOFError to end the chat, as Ctrl-D does."""
    arguments: str = ""
    choices: tuple[str, ...] = ()
    """What Tab offers for the first argument."""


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
        if session.connection.sees_images:
            show_status("Put an image's path in a message to show it to the model.")


def _group(name: str, summary: str) -> Command:
    def list_members(session: Session, text: str) -> None:
        if text:
            raise _unknown(f"{name} {text.split()[0]}")
        _show_commands(_members(name))

    return Command(name, summary, list_members)


def _members(group: str) -> list[Command]:
    return [command for command in COMMANDS if command.name.startswith(f"{group} ")]


def _show_commands(commands: Iterable[Command]) -> None:
    rows = {f"{each.name} {each.arguments}".strip(): each.summary for each in commands}
    _show_rows("Available Commands:", rows)


def _show_rows(title: str, rows: dict[str, str]) -> None:
    width = max(map(len, rows)) + 3
    show_status("\n".join([title, *(f"  {name:{width}}{text}" for name, text in rows.items()), ""]))


def _switch(mode: str, summary: str, **values: object) -> Command:
    return Command(f"/set {mode}", summary, partial(switch, mode, values))


def _part(part: str, summary: str) -> Command:
    return Command(f"/show {part}", summary, partial(show_part, part))


COMMANDS = (
    _group("/set", "Change a setting of this chat"),
    Command(
        "/set parameter",
        "Set temperature, num_ctx, ...",
        parameter,
        "NAME VALUE",
        tuple(OPTIONS),
    ),
    Command("/set system", 'Set the system message; "" removes it', system, "TEXT"),
    Command("/set format", "Answer in JSON", reply_format, "json|SCHEMA", ("json",)),
    _switch("noformat", "Answer in free text", reply_format=None),
    Command("/set think", "Think before answering", think, "[LEVEL]", THINK_LEVELS),
    _switch("nothink", "Answer without thinking", think=False),
    _switch("verbose", "Show counts and speeds after each reply", verbose=True),
    _switch("quiet", "Leave them out", verbose=False),
    _switch("wordwrap", "Break lines between words", word_wrap=True),
    _switch("nowordwrap", "Leave line breaks to the terminal", word_wrap=False),
    Command("/set history", "Record this chat", partial(history, True)),
    Command("/set nohistory", "Stop recording it", partial(history, False)),
    _group("/show", "Show information about the model"),
    _part("info", "Show the model's details"),
    _part("license", "Show its license"),
    _part("modelfile", "Show its Modelfile"),
    _part("parameters", "Show its parameters, and those of this chat"),
    _part("system", "Show the system message"),
    _part("template", "Show its prompt template"),
    Command("/list", "List the models", list_models, "[PREFIX]"),
    Command("/load", "Start a chat with another model", load, "MODEL"),
    Command("/save", "Save this chat and its settings as a model", save, "MODEL"),
    Command("/clear", "Delete the conversation, keep the settings", _clear),
    Command("/bye", "Leave (also /exit and Ctrl-D)", _leave),
    Command(
        "/?", "Show help (also /help)", _help, "[set|show|shortcuts]", ("set", "show", "shortcuts")
    ),
)
_BY_NAME = {command.name: command for command in COMMANDS}
_BY_NAME |= {"/exit": _BY_NAME["/bye"], "/help": _BY_NAME["/?"]}


def is_command(line: str) -> bool:
    """A first word with a second slash or a dot is a path."""
    return line.startswith("/") and not {"/", ".", "\\"} & set(line.split()[0][1:])


def run_command(session: Session, line: str) -> None:
    for length in (2, 1):
        words = line.split(maxsplit=length)
        if command := _BY_NAME.get(" ".join(words[:length]).lower()):
            return command.action(session, "".join(words[length:]))
    raise _unknown(line.split()[0])


def _unknown(name: str) -> InputError:
    return InputError(f"Unknown command {name!r}. Type /? for help.")


def next_words(before: list[str]) -> list[str]:
    """What may follow the words of a command that are typed so far."""
    phrases = [
        [*name.split(), *choice]
        for name, command in _BY_NAME.items()
        for choice in [[word] for word in command.choices] or [[]]
    ]
    depth = len(before)
    return sorted({words[depth] for words in phrases if words[:depth] == before and words[depth:]})
