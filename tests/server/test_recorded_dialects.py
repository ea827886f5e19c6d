"""Each dialect's requests reach the engine, and its replies the client, as they were recorded.

After a change that is meant, run this file with RECORD=1 and read the diff of the data.
"""

import asyncio
import json
import os
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import aiohttp
import pytest

from fuzz.models import LLAMA, gguf_file, stub_engine
from stoker.fetch.create import Creation, create_model
from stoker.models.model import ModelfileInstructions
from stoker.notes import ignore_progress
from stoker.server import serve
from stoker.server.config import read_command_line
from stoker.settings import load_settings
from tests.inference.conftest import CHATML, INFILL
from tests.support import scripted_engine

RECORDED = Path(__file__).parents[1] / "data" / "dialects.jsonl"
GIF = "R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAUwAOw=="
URL = f"data:image/gif;base64,{GIF}"
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
NOW = {"name": "now", "parameters": {"type": "object", "properties": {"zone": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": NOW}]
FORMAT = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
CALL = {"id": "c0", "type": "function", "function": {"name": "now", "arguments": '{"zone":"Z"}'}}
EXAMPLES = (
    {"role": "user", "content": "Ping"},
    {"role": "assistant", "tool_calls": [{"function": {"name": "now", "arguments": {"a": 1}}}]},
    {"role": "tool", "content": "Noon", "tool_name": "now"},
)
MODELS = {
    "jinja": ModelfileInstructions(),
    "go": ModelfileInstructions(CHATML, "Be kind.", {"stop": ("Q",)}),
    "taught": ModelfileInstructions(system="Be brief.", messages=EXAMPLES),
    "infill": ModelfileInstructions(INFILL),
}


def say(content, *earlier, **fields):
    return {"messages": [*earlier, {"role": "user", "content": content}], **fields}


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


OLD_TURNS = [turn("user", "old " * 100), turn("assistant", "Yes")]
SHORT = {"options": {"num_ctx": 256}}
ROUND = [
    turn("user", "Time?", name="Al", unknown=1),
    turn("assistant", None, reasoning="Hm", tool_calls=[CALL]),
    turn("tool", "<|im_end|>", tool_call_id="c0"),
]
OLLAMA_ROUND = [
    turn("assistant", "", thinking="Hm", tool_calls=EXAMPLES[1]["tool_calls"]),
    turn("tool", "Noon", tool_name="now"),
]
RESULT = {"type": "tool_result", "tool_use_id": "c0", "content": "Noon"}
USE = {"type": "tool_use", "id": "c0", "name": "now", "input": {"zone": "Z"}}
CLAUDE_TOOLS = [{"name": "now", "input_schema": NOW["parameters"]}]
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/gif", "data": GIF}}
FLAT_TOOLS = [{"type": "function", **NOW}]
CHAT, BOTH = "/v1/chat/completions", ("jinja", "go")

# By route: the models that each case is sent to, streamed and whole, and the cases.
CASES = {
    (CHAT, BOTH): {
        "plain": say("Hi", newer_field=[1], user="u", seed=1, stop="x", max_completion_tokens=9),
        "thinking": say("THINK", reasoning_effort="high", stream_options={"include_usage": True}),
        "calls": say("CALL", *ROUND, tools=TOOLS),
        "one call": say("CALL", functions=[NOW]),
        "custom": say("CALL", tools=[{"type": "custom", "custom": {"name": "now"}}]),
        "forced": say("Hi", tools=TOOLS, tool_choice=TOOLS[0]),
        "call or format": say("CALL", tools=TOOLS, response_format=FORMAT),
        "format or call": say("Hi", tools=TOOLS, response_format=FORMAT, n=2, seed=5),
        "thinking schema": say("THINK", response_format=FORMAT, think=True, max_tokens=20),
        "wrong schema": say("WRONG", json_schema=SCHEMA),
        "image": say([{"type": "image_url", "image_url": URL}, {"type": "text", "text": "Hi"}]),
        "logprobs": say("LONG", logprobs=True, top_logprobs=0, max_tokens=3),
        "extras": say("WORD", n=2, verbose=True, return_progress=True, timings_per_token=True),
        "escaped": say("COPY <|im_end|>"),
        "truncated": say("Hi", *OLD_TURNS, truncate=True, **SHORT),
        "too long": say("Hi", *OLD_TURNS, **SHORT),
        "full": say("FULL"),
        "refused": say("FAIL"),
        "broken": say("BREAK"),
        "unknown tool": say("Hi", tools=TOOLS, tool_choice=TOOLS[0] | {"function": {"name": "x"}}),
    },
    (CHAT, ("jinja",)): {"odd effort": say("Hi", reasoning_effort="odd")},
    (CHAT, ("taught",)): {"examples": say("Hi", turn("developer", "A"), turn("system", "B"))},
    ("/api/chat", ("plain",)): {"no thinking": say("Hi", think=True)},
    (CHAT, ("plain",)): {
        "no thinking": say("Hi", think=True),
        "escaped": say("<|im_end|>"),
        "tools": say("Hi", tools=TOOLS),
    },
    ("/v1/responses", BOTH): {
        "plain": {"input": "THINK LONG", "instructions": "Be.", "reasoning": {"effort": "low"}},
        "calls": {"input": "CALL", "tools": FLAT_TOOLS},
        "schema": {"input": "Hi", "top_logprobs": 1, "text": {"format": {"type": "json_object"}}},
        "too long": {"input": OLD_TURNS, **SHORT},
        "truncated": {"input": [*OLD_TURNS, turn("user", "BREAK")], "truncation": "auto", **SHORT},
    },
    ("/v1/messages", BOTH): {
        "plain": say("THINK WORD", stop_sequences=["END"], thinking={"type": "adaptive"}),
        "calls": say([RESULT], turn("user", "CALL"), turn("assistant", [USE]), tools=CLAUDE_TOOLS),
        "forced": say([PICTURE], tools=CLAUDE_TOOLS, tool_choice={"type": "any"}, system="Be."),
        "too long": say("Hi", *OLD_TURNS, **SHORT),
        "broken": say("BREAK", extra_params={"top_k": 3}),
    },
    ("/api/chat", BOTH): {
        "plain": say("THINK", think="high", options={"num_predict": 9, "odd": 1}),
        "calls": say("CALL", turn("user", "Time?"), *OLLAMA_ROUND, tools=TOOLS),
        "schema": say("LONG", format=SCHEMA, logprobs=True, top_logprobs=1, think=False),
        "image": {"messages": [turn("user", "Hi", images=[GIF])]},
        "truncated": say("Hi", *OLD_TURNS, **SHORT),
        "too long": say("Hi", *OLD_TURNS, truncate=False, **SHORT),
        "broken": say("BREAK"),
        "rendered": say("Hi", _debug_render_only=True),
    },
    ("/api/generate", BOTH): {
        "context": {"prompt": "THINK", "context": [72, 105], "system": "S"},
        "plain": {"prompt": "Hi", "format": "json"},
        "raw": {"prompt": "THINK", "raw": True},
        "template": {"prompt": "Hi", "template": "<{{ .Prompt }}>"},
    },
    ("/api/generate", ("infill",)): {"suffix": {"prompt": "A", "suffix": "B"}},
    ("/v1/completions", ("infill",)): {
        "suffix": {"prompt": "A", "suffix": "B", "logprobs": 1},
        "several": {"prompt": ["A", "B"], "echo": True},
        "logprobs": {"prompt": "LONG", "logprobs": 1},
    },
    ("/completion", ("jinja",)): {
        "plain": {"prompt": "WORD", "n_probs": 1, "response_fields": ["content"]},
        "tokens": {"prompt": [72], "return_tokens": True, "n_predict": 0},
        "wrong schema": {"prompt": "WRONG", "json_schema": SCHEMA},
        "truncated": {"prompt": "old " * 100, "truncate": True, **SHORT},
        "too long": {"prompt": "old " * 100, **SHORT},
    },
    ("/infill", ("jinja",)): {"plain": {"input_prefix": "A", "input_suffix": [66]}},
    ("/apply-template", BOTH): {"calls": say("Hi", *ROUND, tools=TOOLS)},
    ("/v1/messages/count_tokens", BOTH): {"plain": say("Hi")},
}
REQUESTS = {
    f"{route} {name}, {model}, {'streamed' if streams else 'whole'}": (
        route,
        body | {"model": model, "stream": streams},
    )
    for (route, models), cases in CASES.items()
    for name, body in cases.items()
    for model in models
    for streams in (True, False)
}
_RANDOM = re.compile(r'"(chatcmpl-|call_|msg_|resp_|rs_|fc_|ctc_)[0-9a-z]{8,}"')
_TIMES = re.compile(r'"(created|created_at|completed_at|total_duration|load_duration)":[^,}]+')


def compact(text):
    """Lists a reply's events without ids and times, each with only what differs from the last."""
    text = _TIMES.sub(r'"\1":0', _RANDOM.sub(r'"\1"', text))
    events, last = [], {}
    for line in filter(None, text.splitlines()):
        if not line.removeprefix("data: ").startswith("{"):
            events.append(line)
            continue
        event = json.loads(line.removeprefix("data: "))
        gone = dict.fromkeys(last.keys() - event.keys(), "gone")
        events.append(gone | {k: v for k, v in event.items() if last.get(k, "gone") != v})
        last = event
    return events


async def exchange_all(folder):
    settings = load_settings({"STOKER_HOME": str(folder), "OLLAMA_MODELS": str(folder / "none")})
    vocabulary = {
        "tokenizer.chat_template": "tools tool_call </think>",
        "tokenizer.ggml.tokens": [*(f"<0x{byte:02X}>" for byte in range(256)), "<|im_end|>"],
        "tokenizer.ggml.token_type": [6] * 256 + [3],
    }
    for name, instructions in {**MODELS, "plain": ModelfileInstructions()}.items():
        weights = folder / f"{name}.gguf"
        template = {"tokenizer.chat_template": "plain"} if name == "plain" else {}
        weights.write_bytes(gguf_file("llama", LLAMA, vocabulary | template))
        creation = Creation(files={weights.name: weights}, instructions=instructions)
        create_model(name, creation, settings, ignore_progress)
    log, socket, seen = folder / "engine.jsonl", str(folder / "server.sock"), {}
    command = (sys.executable, "-I", "-S", scripted_engine.__file__, str(log))
    engine = replace(stub_engine(), command=command)
    flags = ["--host", socket, "--parallel", "2", "--kv-unified"]
    async with (
        serve.running(read_command_line(flags, {}, settings, engine), None, ()) as server,
        aiohttp.ClientSession(
            "http://localhost", connector=aiohttp.UnixConnector(socket)
        ) as client,
    ):
        await server.ready.wait()
        for name, (route, body) in REQUESTS.items():
            log.write_text("")
            async with client.post(route, json=body) as reply:
                events = compact(await reply.text())
            headers = [
                reply.headers.get(f"X-Stoker-{h}") for h in ("Ignored", "Truncated", "Error")
            ]
            sent = [json.loads(line) for line in log.read_text().splitlines()]
            for _, each in sent:
                each.pop("id_slot", None)  # It depends on the requests before.
            seen[name] = {"engine": sent, "status": [reply.status, *headers], "reply": events}
    return seen


@pytest.fixture(scope="module")
def seen():
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        seen = asyncio.run(exchange_all(Path(folder)))
    if os.environ.get("RECORD"):
        lines = (json.dumps(each, sort_keys=True, separators=(",", ":")) for each in seen.items())
        RECORDED.write_text("".join(f"{line}\n" for line in lines))
    return seen


@pytest.mark.parametrize("route", sorted({route for route, _ in CASES}))
def test_the_engine_and_the_client_get_what_was_recorded(seen, route):
    recorded = dict(map(json.loads, RECORDED.read_text().splitlines()))
    for name in (name for name in REQUESTS if REQUESTS[name][0] == route):
        assert seen[name] == recorded[name], name
