"""Answers each line of standard input, a JSON string, with its tree."""

import faulthandler
import os
import signal
import sys
from pathlib import Path

import msgspec

from stoker.server.web.markdown import MOST_SECONDS
from stoker.server.web.markdown.tree import render

signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal's Ctrl-C is for the server.
with Path(os.devnull).open("w") as nowhere:
    for line in sys.stdin.buffer:
        # This watchdog needs neither the GIL nor a living server.
        faulthandler.dump_traceback_later(MOST_SECONDS, file=nowhere, exit=True)
        answer = msgspec.json.encode(render(msgspec.json.decode(line, type=str)))
        faulthandler.cancel_dump_traceback_later()
        try:
            sys.stdout.buffer.write(answer + b"\n")
            sys.stdout.buffer.flush()
        except OSError:  # The server has gone.
            os._exit(0)
