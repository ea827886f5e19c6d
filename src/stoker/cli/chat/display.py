"""A reply as it arrives: the answer on standard output, all else on standard error."""

import re
from dataclasses import dataclass

import click

from stoker.cli.terminal import printable, show_note, show_status
from stoker.client.chat import Chat, Message
from stoker.client.http import Ending
from stoker.facts.reports import Note

# Control sequences, strings such as a window title, and the short forms. Each is bounded, so that
# a stray escape cannot swallow the reply.
_CSI, _STRING, _SHORT = r"\[[0-?]{0,64}[ -/]{0,4}", r"[\]PX^_][^\x07\x1b\n]{0,512}", r"[ -/]{0,4}"
_ESCAPE = re.compile(rf"\x1b(?:{_CSI}[@-~]|{_STRING}(?:\x07|\x1b\\)|{_SHORT}[0-~])")
_UNFINISHED = re.compile(rf"\x1b(?:{_CSI}|{_STRING}\x1b?|{_SHORT})\Z")


@dataclass(frozen=True)
class Remedies:
    """The next step differs between the command line and the chat."""

    more_room: str
    longer_reply: str


class EscapeFilter:
    """Drops escape sequences, which a model writes a token at a time."""

    def __init__(self) -> None:
        self._held = ""

    def feed(self, piece: str) -> str:
        text = self._held + piece
        unfinished = _UNFINISHED.search(text)
        cut = unfinished.start() if unfinished else len(text)
        self._held = text[cut:]
        return _without_escapes(text[:cut])

    def flush(self) -> str:
        text, self._held = self._held, ""
        return _without_escapes(text)


def _without_escapes(text: str) -> str:
    return printable(_ESCAPE.sub("", text))


class _Channel:
    def __init__(self, *, is_thinking: bool) -> None:
        self.pieces: list[str] = []
        self._is_thinking = is_thinking
        self._filter = EscapeFilter()
        self._in_line = False

    def write(self, piece: str) -> None:
        self._echo(self._filter.feed(piece))

    def end_line(self) -> None:
        self._echo(self._filter.flush())
        if self._in_line:
            self._echo("\n")

    def _echo(self, text: str) -> None:
        if text:
            self._in_line = not text.endswith("\n")
            styled = click.style(text, dim=True) if self._is_thinking else text
            click.echo(styled, nl=False, err=self._is_thinking)


class ReplyDisplay:
    """Shows a reply, and keeps it as the model wrote it."""

    def __init__(self, *, hide_thinking: bool) -> None:
        self._hide_thinking = hide_thinking
        self._thinking = _Channel(is_thinking=True)
        self._answer = _Channel(is_thinking=False)

    def add(self, piece: str, is_thinking: bool) -> None:
        channel = self._thinking if is_thinking else self._answer
        if not channel.pieces and not self._hide_thinking:
            if is_thinking:
                channel.write("Thinking...\n")
            elif self._thinking.pieces:
                self._thinking.end_line()
                self._thinking.write("...done thinking.\n\n")
        channel.pieces.append(piece)
        if not (is_thinking and self._hide_thinking):
            channel.write(piece)

    def close(self) -> None:
        self._thinking.end_line()
        self._answer.end_line()

    def message(self) -> Message:
        answer, thinking = ("".join(each.pieces) for each in (self._answer, self._thinking))
        return Message("assistant", answer, thinking=thinking)


def show_ending(chat: Chat, ending: Ending, seconds: float, remedies: Remedies) -> None:
    if ending.reason == "length":
        limit = chat.parameters.get("max_tokens")
        if ending.usage and isinstance(limit, int) and 0 <= limit <= ending.usage.completion_tokens:
            text = f"The reply was cut at the limit of {limit} tokens. {remedies.longer_reply}"
        else:
            text = (
                "The reply was cut: the context is full, or the server limits replies. "
                f"{remedies.more_room}"
            )
        show_note(Note("reply-cut", text, "warning"))
    if chat.verbose:
        _show_speeds(ending, seconds)


def _show_speeds(ending: Ending, seconds: float) -> None:
    rows = {"total duration": f"{seconds:.2f}s"}
    if timings := ending.timings:
        rows |= {
            "prompt cached": f"{timings.cache_n} token(s)",
            "prompt eval count": f"{timings.prompt_n} token(s)",
            "prompt eval duration": f"{timings.prompt_ms / 1000:.2f}s",
            "prompt eval rate": f"{timings.prompt_per_second or 0:.2f} tokens/s",
            "eval count": f"{timings.predicted_n} token(s)",
            "eval duration": f"{timings.predicted_ms / 1000:.2f}s",
            "eval rate": f"{timings.predicted_per_second or 0:.2f} tokens/s",
        }
    for name, value in rows.items():
        show_status(f"{name + ':':22}{value}")
