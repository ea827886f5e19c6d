"""Breaks lines between words, in text that arrives a token at a time."""

from collections.abc import Callable

from rich.cells import get_character_cell_size

_TAB_STOP = 8


class WordWrapper:
    """Holds back the word in progress, so that nothing shown has to be erased."""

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


def _column_after(text: str, column: int) -> int:
    for character in text:
        is_tab = character == "\t"
        column += _TAB_STOP - column % _TAB_STOP if is_tab else get_character_cell_size(character)
    return column
