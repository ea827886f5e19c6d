"""A reply as it arrives: the answer on standard output, all else on standard error."""

import os
import re
import sys
from typing import TextIO

import click

from stoker.cli.chat.wrapping import WordWrapper
from stoker.cli.terminal import printable
from stoker.client.chat import Message

# Control sequences, strings such as a window title, and the short forms. Each is bounded, so that
# a stray escape cannot swallow the reply.
_CSI, _STRING, _SHORT = r"\[[0-?]{0,64}[ -/]{0,4}", r"[\]PX^_][^\x07\x1b\n]{0,512}", r"[ -/]{0,4}"
_ESCAPE = re.compile(rf"\x1b(?:{_CSI}[@-~]|{_STRING}(?:\x07|\x1b\\)|{_SHORT}[0-~])")
_UNFINISHED = re.compile(rf"\x1b(?:{_CSI}|{_STRING}\x1b?|{_SHORT})\Z")
_USUAL_COLUMNS = 80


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
    """Text for a terminal is filtered and wrapped. Redirected text stays as the model wrote it."""

    def __init__(self, *, is_thinking: bool, word_wrap: bool) -> None:
        stream = sys.stderr if is_thinking else sys.stdout
        self._is_terminal = stream is not None and stream.isatty()
        wraps = word_wrap and self._is_terminal
        self._wrapper = WordWrapper(lambda: _line_width(stream)) if wraps else None
        self.pieces: list[str] = []
        self._is_thinking = is_thinking
        self._filter = EscapeFilter()
        self._in_line = False

    def write(self, piece: str) -> None:
        text = self._filter.feed(piece) if self._is_terminal else piece
        self._echo(self._wrapper.feed(text) if self._wrapper else text)

    def end_line(self) -> None:
        text = self._filter.flush()
        self._echo(self._wrapper.feed(text) + self._wrapper.flush() if self._wrapper else text)
        if self._in_line:
            self._echo("\n")

    def _echo(self, text: str) -> None:
        if text:
            self._in_line = not text.endswith("\n")
            if self._is_thinking and self._is_terminal:
                text = click.style(text, dim=True)
            # Without `color`, click strips escape sequences from what is redirected.
            click.echo(text, nl=False, err=self._is_thinking, color=True)


def _line_width(stream: TextIO) -> int:
    """The last column stays empty, since terminals differ on where the cursor goes after it."""
    try:
        columns = os.get_terminal_size(stream.fileno()).columns
    except OSError:
        columns = 0
    return (columns or _USUAL_COLUMNS) - 1


class ReplyDisplay:
    """Shows a reply, and keeps it as the model wrote it."""

    def __init__(self, *, hide_thinking: bool, word_wrap: bool) -> None:
        self._hide_thinking = hide_thinking
        self._thinking = _Channel(is_thinking=True, word_wrap=word_wrap)
        self._answer = _Channel(is_thinking=False, word_wrap=word_wrap)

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
