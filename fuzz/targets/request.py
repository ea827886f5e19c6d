"""A request to the real server, behind which is a stub of an engine. An input is `ROUTE\\nBODY`.

The answer is a whole reply, or a refusal in the dialect's shape; never a failure of the server.
"""

import asyncio
import json
import logging
import re
import tempfile
from pathlib import Path
from random import Random

import aiohttp

from fuzz.bodies import BODIES
from fuzz.models import LLAMA, gguf_file, stub_engine
from fuzz.mutators import json_mutator
from fuzz.samples import FAMILIES, MESSAGES
from fuzz.target import Target, scratch
from stoker import inference, server
from stoker.fetch.create import Creation, create_model
from stoker.models.model import OPTIONS, ModelfileInstructions
from stoker.notes import ignore_progress
from stoker.server import serve
from stoker.server.config import read_command_line
from stoker.settings import load_settings

_CHAT = {
    "tokenizer.chat_template": "tools tool_call </think>",
    "tokenizer.ggml.tokens": [*(f"<0x{byte:02X}>" for byte in range(256)), "<|im_end|>"],
    "tokenizer.ggml.token_type": [6] * 256 + [3],
}
_MODELS = {
    "jinja": (gguf_file("llama", LLAMA, _CHAT), ModelfileInstructions()),
    "go": (
        gguf_file("llama", LLAMA, _CHAT),
        ModelfileInstructions(FAMILIES["qwen"], "Be kind.", {"stop": ("a",)}, tuple(MESSAGES[1:5])),
    ),
    "embedder": (gguf_file("bert", LLAMA | {"pooling_type": 1}, {}), ModelfileInstructions()),
    "reranker": (gguf_file("bert", LLAMA | {"pooling_type": 4}, {}), ModelfileInstructions()),
}
_FOLDERS = [Path(package.__path__[0]) for package in (server, inference)]
_SOURCES = (path.read_text("utf-8") for folder in _FOLDERS for path in folder.rglob("*.py"))
_WORDS = sorted({*OPTIONS, *_MODELS, *re.findall(r'"([a-z_$]{1,30})"', "".join(_SOURCES))})
_WORDS += ["<|im_end|>", "[img]", "[img-0]", "data:,", "{{ .Prompt }}", "5m", "a " * 3000]
_SEEDS = [(route, json.dumps(body).encode()) for route, bodies in BODIES.items() for body in bodies]
_mutate_body = json_mutator([body for _, body in _SEEDS], _WORDS)
_STREAM_ENDINGS = rb'\[DONE\]|"done":true|"stop":true|message_stop|response\.(in)?complete|"error"'
_DOES_NOT_FIT = 507


class _Failures(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.errors: list[BaseException] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1]:
            self.errors.append(record.exc_info[1])


async def _start() -> tuple[object, aiohttp.ClientSession]:
    settings, socket = load_settings(), str(Path(tempfile.gettempdir(), "server.sock"))
    for name, (weights, instructions) in _MODELS.items():
        creation = Creation(files={"m.gguf": scratch("m.gguf", weights)}, instructions=instructions)
        create_model(name, creation, settings, ignore_progress)
    config = read_command_line(["--host", socket], {}, settings, stub_engine())
    running = serve.running(config, None, ())
    await (await running.__aenter__()).ready.wait()
    connector = aiohttp.UnixConnector(socket)
    return running, aiohttp.ClientSession("http://localhost", connector=connector)


async def _ask(route: str, body: bytes) -> None:
    async with _session.post(route, data=body) as response:
        reply, status = await response.read(), response.status
    assert status < 500 or status == _DOES_NOT_FIT, reply
    if response.content_type != "application/json":
        lines = [line.removeprefix(b"data: ") for line in reply.splitlines()]
        assert all(json.loads(line) for line in lines if line.startswith(b"{"))
        assert re.search(_STREAM_ENDINGS, reply.strip().splitlines()[-1]), reply
    elif status >= 400:
        error = json.loads(reply)["error"]
        assert isinstance(error if route.startswith("/api/") else error["message"], str)
    else:
        json.loads(reply)


def _check(data: bytes) -> None:
    line, _, body = data.partition(b"\n")
    if (route := line.decode("latin-1")) in BODIES:
        try:
            _loop.run_until_complete(_ask(route, body))
        finally:
            if _failures.errors:
                raise AssertionError("The server failed") from _failures.errors.pop()


def _mutate(data: bytes, dice: Random) -> bytes:
    route, _, body = data.partition(b"\n")
    if route.decode("latin-1") not in BODIES or dice.random() < 0.02:
        route = dice.choice(list(BODIES)).encode()
    return route + b"\n" + _mutate_body(body, dice)


_failures = _Failures()
logging.getLogger().addHandler(_failures)
_loop = asyncio.new_event_loop()
_server, _session = _loop.run_until_complete(_start())

TARGET = Target(_check, [f"{route}\n".encode() + body for route, body in _SEEDS], _WORDS, _mutate)
