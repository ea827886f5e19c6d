"""Shows a reply as it arrives, and then what was truncated or ignored and how long it took.

The answer goes to standard output, and all else to standard error.
"""

import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TextIO

import click
from rich.cells import get_character_cell_size

from stoker.cli.terminal import printable, show_status, warn
from stoker.client.http import Summary
from stoker.models.model import OptionValue

_TAB_STOP = 8

# Control sequences, strings such as a window title, and the short forms. Each is bounded, so that
# a stray escape cannot swallow the reply.
_CSI, _STRING, _SHORT = r"\[[0-?]{0,64}[ -/]{0,4}", r"[\]PX^_][^\x07\x1b\n]{0,512}", r"[ -/]{0,4}"
_ESCAPE = re.compile(rf"\x1b(?:{_CSI}[@-~]|{_STRING}(?:\x07|\x1b\\)|{_SHORT}[0-~])")
_UNFINISHED = re.compile(rf"\x1b(?:{_CSI}|{_STRING}\x1b?|{_SHORT})\Z")
_USUAL_COLUMNS = 80

_SECOND = 10**9


class WordWrapper:
    """Breaks lines between words, in text that arrives a token at a time.

    It holds back the word in progress, so that nothing shown has to be erased.
    """

    def __init__(self, columns: Callable[[], int]) -> None:
        self._columns = columns
        """Asked for each piece, since a window may be resized."""
        self._column = 0
        self._gap = self._word = ""
        self._is_overlong = False
        """The word in progress fits no line, so it is left whole for the terminal to fold."""

    def feed(self, piece: str) -> str:
        width, ready = self._columns(), []
        for character in piece:
            is_wide = get_character_cell_size(character) > 1
            self._is_overlong &= not (is_wide or character in " \t\n")
            if self._is_overlong:
                ready.append(character)
            elif character == "\n":
                ready += [self._place(width), self._gap, "\n"]
                self._column, self._gap = 0, ""
            elif character in " \t":
                ready.append(self._place(width))
                self._gap += character
            elif is_wide:  # Chinese and Japanese break anywhere.
                ready.append(self._place(width))
                self._word = character
            else:
                self._word += character
                if len(self._word) > width:
                    ready.append(self._place(width))
                    self._is_overlong = True
        return "".join(ready)

    def flush(self) -> str:
        return self._place(self._columns())

    def _place(self, width: int) -> str:
        if not self._word:
            return ""
        text = self._gap + self._word
        if self._column and _column_after(text, self._column) > width:
            text, self._column = f"\n{self._word}", 0
        self._column = _column_after(text.removeprefix("\n"), self._column)
        self._gap = self._word = ""
        return text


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


class _Channel:
    """Writes the thinking or the answer: filtered and wrapped in a terminal, and else as it is."""

    def __init__(self, *, is_thinking: bool, word_wrap: bool) -> None:
        stream = sys.stderr if is_thinking else sys.stdout
        self._is_terminal = stream is not None and stream.isatty()
        wraps = word_wrap and self._is_terminal
        self._wrapper = WordWrapper(lambda: _line_width(stream)) if wraps else None
        self.has_begun = False
        self._is_thinking = is_thinking
        self._filter = EscapeFilter()
        self._in_line = False

    def write(self, piece: str) -> None:
        self.has_begun = True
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


class ReplyDisplay:
    """Shows a reply: its thinking between two marks, unless that is hidden, and then its answer."""

    def __init__(self, *, hide_thinking: bool, word_wrap: bool) -> None:
        self._hide_thinking = hide_thinking
        self._thinking = _Channel(is_thinking=True, word_wrap=word_wrap)
        self._answer = _Channel(is_thinking=False, word_wrap=word_wrap)

    def add(self, piece: str, is_thinking: bool) -> None:
        if not is_thinking:
            if self._thinking.has_begun and not self._answer.has_begun:
                self._thinking.end_line()
                self._thinking.write("...done thinking.\n\n")
            self._answer.write(piece)
        elif not self._hide_thinking:
            if not self._thinking.has_begun:
                self._thinking.write("Thinking...\n")
            self._thinking.write(piece)

    def close(self) -> None:
        self._thinking.end_line()
        self._answer.end_line()


@dataclass(frozen=True)
class Remedies:
    """The next steps to suggest, which differ between the command line and the chat."""

    more_room: str
    longer_reply: str


COMMAND_LINE = Remedies("Send less, or give a larger --ctx-size.", "Raise --max-tokens.")
TERMINAL_CHAT = Remedies(
    "Make room with `/set parameter num_ctx N`, or start afresh with /clear.",
    "Raise it with `/set parameter num_predict N`.",
)
EMBEDDING = Remedies("Without --truncate it is read whole.", "")


class HeaderReports:
    """Warns once of what the server truncated or ignored, though each turn repeats it."""

    def __init__(self) -> None:
        self._truncated = ""
        self._ignored: set[str] = set()

    def show(self, headers: Mapping[str, str], remedies: Remedies) -> None:
        before, self._truncated = self._truncated, headers.get("X-Stoker-Truncated", "")
        if self._truncated not in ("", before):
            warn(
                f"The input was truncated to fit the context: the model does not see "
                f"{self._truncated} of its tokens. {remedies.more_room}"
            )
        names = {name.strip() for name in headers.get("X-Stoker-Ignored", "").split(",")}
        if new := names - self._ignored - {""}:
            self._ignored |= new
            warn(f"The server ignored {', '.join(sorted(new))}. Its log says why.")


def show_length_limit(summary: Summary, limit: OptionValue | None, remedies: Remedies) -> None:
    """Warns of a reply that ended for its length. `limit` is the `num_predict` in force."""
    if summary.done_reason != "length":
        return
    if isinstance(limit, int) and 0 <= limit <= summary.eval_count:
        warn(f"The reply was cut at the limit of {limit} tokens. {remedies.longer_reply}")
    else:
        warn(
            f"The reply was cut after {summary.eval_count} tokens: the context is full, or the "
            f"server limits replies. {remedies.more_room}"
        )


def show_speeds(summary: Summary, loading: float) -> None:
    """Prints Ollama's rows. `loading` is the seconds that an earlier request took to load."""
    waited, cached = round(loading * _SECOND), summary.prompt_eval_cached_count
    computed = 0 if cached is None else summary.prompt_eval_count - cached
    rows = {
        "total duration": _duration(summary.total_duration + waited),
        "load duration": _duration(summary.load_duration + waited),
        "prompt eval count": _tokens(summary.prompt_eval_count),
        "prompt eval cached": _tokens(cached or 0),
        "prompt eval duration": _duration(summary.prompt_eval_duration),
        "prompt eval rate": _rate(computed, summary.prompt_eval_duration),
        "eval count": _tokens(summary.eval_count),
        "eval duration": _duration(summary.eval_duration),
        "eval rate": _rate(summary.eval_count, summary.eval_duration),
    }
    for name, value in rows.items():
        if value:
            show_status(f"{name + ':':22}{value}")


def _column_after(text: str, column: int) -> int:
    for character in text:
        is_tab = character == "\t"
        column += _TAB_STOP - column % _TAB_STOP if is_tab else get_character_cell_size(character)
    return column


def _without_escapes(text: str) -> str:
    return printable(_ESCAPE.sub("", text))


def _line_width(stream: TextIO) -> int:
    """Leaves the last column empty, since terminals differ on where the cursor goes after it."""
    try:
        columns = os.get_terminal_size(stream.fileno()).columns
    except OSError:
        columns = 0
    return (columns or _USUAL_COLUMNS) - 1


def _tokens(count: int) -> str:
    return f"{count} token(s)" if count else ""


def _rate(tokens: int, nanoseconds: int) -> str:
    return f"{tokens * _SECOND / nanoseconds:.2f} tokens/s" if tokens and nanoseconds else ""


def _duration(nanoseconds: int) -> str:
    """Formats a duration as Go does, which is what scripts parse: `52.1ms`, `1m3.5s`."""
    for unit, size in (("ns", 1), ("µs", 10**3), ("ms", 10**6)):
        if nanoseconds < size * 1000:
            return f"{nanoseconds / size:.9g}{unit}" if nanoseconds else ""
    minutes, rest = divmod(nanoseconds, 60 * _SECOND)
    seconds = f"{rest / _SECOND:.9f}".rstrip("0").rstrip(".") + "s"
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60}m{seconds}"
    return f"{minutes}m{seconds}" if minutes else seconds
