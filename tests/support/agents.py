"""The real coding agents, kept from the network, and a proxy that shortens their prompts."""

import contextlib
import http.client
import json
import os
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.models import TEST_CACHE, filling_cache

PACKAGES = {
    "claude": "@anthropic-ai/claude-code@2.1.358",
    "codex": "@openai/codex@0.177.4",
    "opencode": "opencode-ai@1.19.5",
}
_ROUTES = ("/v1/messages", "/v1/responses", "/v1/chat/completions")
_SHELLS = ("Bash", "bash", "exec_command")
_LONGEST_TEXT = 200
_LONGEST_REPLY = 64


def agent_folder(name):
    """Returns the folder with the agent's program, which is installed once and kept."""
    prefix = TEST_CACHE / f"npm-{name}-{PACKAGES[name].rpartition('@')[2]}"
    programs = prefix / "node_modules/.bin"
    with filling_cache(prefix.name):
        if not (programs / name).exists():
            if not shutil.which("npm"):
                pytest.skip(f"{name} takes npm, which is not on PATH")
            options = ["--prefix", prefix, "--no-package-lock", "--no-audit", "--no-fund"]
            command = ["npm", "install", *options, PACKAGES[name]]
            subprocess.run(command, check=True, capture_output=True)
    return programs


def offline_user(home, programs):
    """Returns the variables of a new user, whose agents can reach nothing but loopback."""
    nowhere = "http://127.0.0.1:1"
    proxies = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NPM_CONFIG_PROXY")
    quiet = (
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
        "OPENCODE_DISABLE_AUTOUPDATE",
        "OPENCODE_DISABLE_MODELS_FETCH",
        "OPENCODE_DISABLE_DEFAULT_PLUGINS",
    )
    (home / ".codex").mkdir(parents=True, exist_ok=True)
    (home / ".codex/config.toml").write_text(
        "check_for_update_on_startup = false\nanalytics.enabled = false\nfeatures.plugins = false\n"
    )
    return {
        **{f"XDG_{kind}_HOME": home / kind for kind in ("CONFIG", "DATA", "CACHE", "STATE")},
        **{spelled: nowhere for name in proxies for spelled in (name, name.lower())},
        **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1"),
        **dict.fromkeys(quiet, "1"),
        "HOME": home,
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
    }


def shortened(body):
    """Keeps the shell tool and the short texts, so that a CPU reads a prompt in seconds."""
    tools = [
        tool for tool in body.get("tools", ()) if tool.get("function", tool).get("name") in _SHELLS
    ]
    for tool in (each.get("function", each) for each in tools):
        schema = tool.get("input_schema") or tool["parameters"]
        schema["properties"] = {name: {"type": "string"} for name in schema["required"]}
        tool["description"] = "Runs a shell command."
    limit = "max_output_tokens" if "input" in body else "max_tokens"
    return _without_long_texts(body) | {"tools": tools, limit: _LONGEST_REPLY}


def _without_long_texts(value):
    match value:
        case dict():
            return {key: _without_long_texts(item) for key, item in value.items()}
        case list():
            return [_without_long_texts(item) for item in value]
        case str() if len(value) > _LONGEST_TEXT:
            return "Be brief."
    return value


class _Relay(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def relay(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if (route := self.path.partition("?")[0]) in _ROUTES:
            self.server.requests.append((route, json.loads(data)))
            data = json.dumps(shortened(json.loads(data))).encode()
        headers = {**dict(self.headers.items()), "Content-Length": str(len(data))}
        headers.pop("content-length", None)
        with contextlib.closing(http.client.HTTPConnection(self.server.target)) as connection:
            connection.request(self.command, self.path, data, headers)
            response = connection.getresponse()
            reply = response.read()
        self.send_response_only(response.status)
        for name in ("Content-Type", "Server"):
            self.send_header(name, response.getheader(name, ""))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_HEAD = do_POST = relay  # noqa: N815


@contextlib.contextmanager
def shortening_proxy(server):
    """Yields a proxy, whose `requests` are the routes and the bodies as the agent sent them."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Relay) as proxy:
        proxy.target, proxy.requests = server.url.removeprefix("http://"), []
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
