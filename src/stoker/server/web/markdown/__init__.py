"""Turns a reply's Markdown into a tree of elements, which the page builds with DOM calls.

`syntax` adapts markdown-it to what models write, `tree` makes the elements, and `__main__` does
both in a process of its own. A lexer's pattern can backtrack for minutes while it holds the GIL,
so a thread would not protect the server.
"""

import contextlib
import subprocess
import sys

import msgspec

from stoker.errors import InputError

MOST_SECONDS = 5


class Renderer:
    """Starts the process when it is needed, and it ends with the server. For one thread."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def render(self, text: str) -> msgspec.Raw:
        if self._process is None or self._process.poll() is not None:
            command = [sys.executable, "-P", "-m", __name__]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(OSError):
            process.stdin.write(msgspec.json.encode(text) + b"\n")
            process.stdin.flush()
            if (answer := process.stdout.readline()).endswith(b"\n"):
                return msgspec.Raw(answer)
        process.communicate()
        raise InputError(f"Rendering the text takes over {MOST_SECONDS} s. Show it as plain text.")
