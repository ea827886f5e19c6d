"""The slash commands of the terminal chat: their table, its help, and their completion."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from stoker.cli.chat import model_commands, set_commands
from stoker.cli.chat.session import Session
from stoker.cli.terminal import show_status
from stoker.client.chat import THINK_LEVELS
from stoker.errors import InputError
from stoker.models.model import OPTIONS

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
    return Command(f"/set {mode}", summary, partial(set_commands.switch, mode, values))


def _part(part: str, summary: str) -> Command:
    return Command(f"/show {part}", summary, partial(model_commands.show_part, part))


COMMANDS = (
    _group("/set", "Change a setting of this chat"),
    Command(
        "/set parameter",
        "Set temperature, num_ctx, ...",
        set_commands.parameter,
        "NAME VALUE",
        tuple(OPTIONS),
    ),
    Command("/set system", 'Set the system message; "" removes it', set_commands.system, "TEXT"),
    Command("/set format", "Answer in JSON", set_commands.reply_format, "json|SCHEMA", ("json",)),
    _switch("noformat", "Answer in free text", reply_format=None),
    Command("/set think", "Think before answering", set_commands.think, "[LEVEL]", THINK_LEVELS),
    _switch("nothink", "Answer without thinking", think=False),
    _switch("verbose", "Show counts and speeds after each reply", verbose=True),
    _switch("quiet", "Leave them out", verbose=False),
    _switch("wordwrap", "Break lines between words", word_wrap=True),
    _switch("nowordwrap", "Leave line breaks to the terminal", word_wrap=False),
    Command("/set history", "Record this chat", partial(set_commands.history, True)),
    Command("/set nohistory", "Stop recording it", partial(set_commands.history, False)),
    _group("/show", "Show information about the model"),
    _part("info", "Show the model's details"),
    _part("license", "Show its license"),
    _part("modelfile", "Show its Modelfile"),
    _part("parameters", "Show its parameters, and those of this chat"),
    _part("system", "Show the system message"),
    _part("template", "Show its prompt template"),
    Command("/list", "List the models", model_commands.list_models, "[PREFIX]"),
    Command("/load", "Start a chat with another model", model_commands.load, "MODEL"),
    Command("/save", "Save this chat and its settings as a model", model_commands.save, "MODEL"),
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
