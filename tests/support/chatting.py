"""A scripted server for replies that no small model gives, and a real terminal to type into."""

import contextlib
import fcntl
import json
import os
import pty
import re
import select
import struct
import subprocess
import termios
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.commands import STOKER

DONE = b"data: [DONE]\n\n"


def event(**chunk):
    return f"data: {json.dumps(chunk)}\n\n".encode()


def piece(text, field="content"):
    return event(choices=[{"delta": {field: text}}])


def ending(reason="stop", **usage):
    counts = event(choices=[], usage=usage) if usage else b""
    return event(choices=[{"delta": {}, "finish_reason": reason}]) + counts + DONE


def line(**fields):
    return f"{json.dumps(fields)}\n".encode()


def said(text, field="content"):
    return line(message={field: text}, done=False)


def done(reason="stop", **counts):
    return line(done=True, done_reason=reason, **counts)


_DETAILS = dict.fromkeys(["parent_model", "format", "family", "parameter_size"], "")
_SHOWN = {
    "details": {**_DETAILS, "families": None, "quantization_level": ""},
    "model_info": {},
    "capabilities": ["completion", "vision", "thinking"],
    "modified_at": "2026-01-01T00:00:00Z",
}


class _Handler(BaseHTTPRequestHandler):
    def version_string(self):
        return self.server.signature

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.keys.append(self.headers["Authorization"])
        self._send(200, [line(id="scripted", data=[{"id": "scripted"}], notes=[])])

    def do_DELETE(self):
        self.server.deleted.append(self.path)
        self._send(200, [line(deleted=0)])

    def do_POST(self):
        self.server.keys.append(self.headers["Authorization"])
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/api/show":
            self._send(200, [line(**_SHOWN)])
        elif request.get("messages") == []:
            self._send(200, [done("load")])
        else:
            self.server.requests.append(request)
            self.server.request_headers.append(self.headers)
            reply = self.server.reply
            parts = reply(request) if callable(reply) else reply
            self._send(self.server.status, parts, self.server.headers)

    def _send(self, status, parts, headers=()):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            for part in parts:
                self.wfile.write(part)


@contextlib.contextmanager
def scripted_server(reply=None, *, status=200, signature="stoker/0.0.0"):
    """Serves the model `scripted`. `reply` is a list of bytes, or makes one from the request."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.reply = reply or [said("Fine."), done()]
        server.status, server.signature = status, signature
        server.requests, server.keys, server.headers = [], [], {}
        server.request_headers, server.deleted = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Terminal:
    """`stoker` on a pseudo-terminal that controls it, so that Ctrl-C is a real signal."""

    def __init__(self, *args, stdout=None, columns=400):
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", 50, columns, 0, 0))
        self._unread = b""
        # A named engine keeps stoker from offering a faster one.
        settings = {"STOKER_ENGINE": "embedded", "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        self.process = subprocess.Popen(
            [*STOKER, *map(str, args)],
            env={**os.environ, **settings},
            stdin=slave,
            stdout=stdout or slave,
            stderr=slave,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, pattern, seconds=120):
        """Reads up to the pattern, and returns all that was read."""
        deadline = time.monotonic() + seconds
        while not (found := re.search(pattern.encode(), self._unread)):
            waiting = max(0, deadline - time.monotonic())
            assert select.select([self._master], [], [], waiting)[0], self._unread
            try:
                received = os.read(self._master, 65536)
            except OSError:
                received = b""
            assert received, self._unread
            self._unread += received
        read, self._unread = self._unread[: found.end()], self._unread[found.end() :]
        assert b"Traceback" not in read, read
        return read.decode(errors="replace")

    def prompt(self):
        return self.expect("Send a message")

    def say(self, keys):
        """Types at the prompt, and returns what was shown before the next one."""
        self.type(f"{keys}\r")
        self.expect(r"\x1b\[\?2004l")  # prompt_toolkit ends bracketed paste as a prompt closes.
        return self.prompt()

    def leave(self, keys="/bye\r"):
        self.type(keys)
        self.expect(r"\x1b\[\?2004l")
        assert self.process.wait(60) == 0
