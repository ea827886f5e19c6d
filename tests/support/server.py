"""A real `stoker serve` on a free loopback port."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import psutil

from stoker.engine.log import GATHER_SECONDS
from tests.support.commands import STOKER

_PROBES = {}


@dataclass
class Reply:
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def error(self):
        return self.json["error"]["message"]

    @property
    def lines(self):
        return [json.loads(line) for line in self.text.splitlines() if line.strip()]

    @property
    def events(self):
        data = (line[6:] for line in self.text.splitlines() if line.startswith("data: "))
        return [json.loads(payload) for payload in data if payload != "[DONE]"]


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log_path: Path

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def engine_log(self):
        """Of the engine that was started last, once the lines that it has written are copied."""
        time.sleep(3 * GATHER_SECONDS)
        return Path(re.findall(r"\(log: (.*)\)", self.log)[-1]).read_text()

    def open(self, path, body=None, headers=None, method=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers or {}, method=method)
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        except urllib.error.HTTPError as error:
            return error

    def call(self, path, body=None, headers=None, method=None):
        with self.open(path, body, headers, method) as response:
            return Reply(response.status, response.headers, response.read().decode())

    def engines(self):
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if "--host" in _command_line(child)]


def _command_line(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def _sharing_probes(home):
    """Spares a new home the probe of the embedded engine. stoker checks that it is current."""
    folder = Path(home, "cache/engine-probes")
    with contextlib.suppress(OSError):  # Some tests make the home unwritable.
        if _PROBES and not folder.exists():
            for path in (Path(home), folder.parent, folder):
                path.mkdir(mode=0o700, exist_ok=True)
            for name, record in _PROBES.items():
                (folder / name).write_bytes(record)
    yield
    with contextlib.suppress(OSError):
        for path in folder.glob("*.json"):
            if b"xllamacpp" in (record := path.read_bytes()) and path.name not in _PROBES:
                _PROBES[path.name] = record


@contextlib.contextmanager
def serving(*args, env=None, wait=True, health="/health", command="serve"):
    env = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
    with (
        _sharing_probes(env["STOKER_HOME"]),
        tempfile.TemporaryDirectory() as folder,
        Path(folder, "log").open("wb") as log,
    ):
        process = subprocess.Popen(
            [*STOKER, command, "--port", "0", *map(str, args)],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        server = Server("", process, Path(log.name))

        def alive():
            assert process.poll() is None, server.log
            return True

        try:
            listening = r"Listening on (https?://[^/\s]+)"
            server.url = wait_until(lambda: re.search(listening, server.log) or not alive())[1]
            if wait:
                wait_until(lambda: alive() and server.call(health).status == 200)
            yield server
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
        assert "Traceback" not in server.log, server.log
