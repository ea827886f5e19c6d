import asyncio
import http.server
import json
import threading

import aiohttp
import pytest

from tests.support.requests import user
from tests.support.server import serving

PROMPT = {"model": "chat", "prompt": "The capital of France is", "temperature": 0, "n_predict": 1}


def test_completion(server):
    assert server.call("/completion", PROMPT).json["content"] == " Paris"
    events = server.call("/completions", PROMPT | {"stream": True}).events
    assert "".join(event["content"] for event in events) == " Paris"
    assert events[-1]["timings"]["predicted_n"] == 1


@pytest.mark.parametrize("path", ["/completion", "/v1/completions"])
def test_a_schema_holds_or_is_refused(server, path):
    decimal = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}  # Pydantic's.
    tags = {"type": "array", "items": decimal, "uniqueItems": True}
    schema = {"type": "object", "properties": {"tags": tags}, "required": ["tags"]}
    reply = server.call(path, PROMPT | {"json_schema": schema, "n_predict": 12}).json
    text = reply["choices"][0]["text"] if "choices" in reply else reply["content"]
    assert "".join(text.split()).startswith('{"tags"')
    assert server.call(path, PROMPT | {"json_schema": {"type": "nonsense"}}).status == 400


def test_returned_tokens_include_parts_of_characters(server):
    body = PROMPT | {"grammar": 'root ::= "😀😀"', "return_tokens": True, "n_predict": 20}
    reply = server.call("/completion", body).json
    assert len(reply["tokens"]) == reply["tokens_predicted"] > 3


def test_response_fields_choose_among_nested_fields(server):
    fields = ["content", "generation_settings/n_predict", "absent", "content/absent"]
    reply = server.call("/completion", PROMPT | {"response_fields": fields}).json
    assert reply == {"content": " Paris", "generation_settings/n_predict": 1}


def test_tokenize_and_back(server):
    tokens = server.call("/tokenize", {"model": "chat", "content": "Grüße 🌍"}).json["tokens"]
    assert server.call("/detokenize?model=chat", {"tokens": tokens}).json["content"] == "Grüße 🌍"


def test_a_token_outside_the_vocabulary_is_the_callers_fault(server):
    assert server.call("/detokenize?model=chat", {"tokens": [999_999]}).status == 400


def test_apply_template_and_count(server):
    body = {"model": "chat", "messages": user("Hi")}
    prompt = server.call("/apply-template", body).json["prompt"]
    assert prompt.endswith("Hi<|im_end|>\n<|im_start|>assistant\n")
    tokens = server.call("/tokenize", {"model": "chat", "content": prompt}).json["tokens"]
    assert server.call("/v1/chat/completions/input_tokens", body).json["input_tokens"] == len(
        tokens
    )


def test_infill(server, engine_env):
    body = {"model": "chat", "input_prefix": "def f(", "input_suffix": "):", "n_predict": 3}
    assert "not supported by this model" in server.call("/infill", body).error
    ids = [
        f"tokenizer.ggml.fim_{k}_token_id=int:{n}"
        for n, k in enumerate(("pre", "suf", "mid", "sep"), 3)
    ]
    flags = ("-m", "chat", "-c", 512, "-b", 64, "--override-kv", ",".join(ids))
    with serving(*flags, env=engine_env) as coder:
        prefix, suffix = "start " + "x " * 100, " y" * 50 + " end"  # More than a batch.
        body |= {"input_prefix": prefix, "input_suffix": suffix, "prompt": "def"}
        body["input_extra"] = [{"filename": "a.py", "text": "import os"}]
        assert coder.call("/infill", body).json["prompt"] == (
            "<reponame>myproject\n<filename>a.py\nimport os<filename>filename\n"
            f"<repo_name>{prefix}def<reponame>{suffix}<file_sep>"
        )
        body["input_prefix"] = "x " * 600 + "near"
        assert '"truncate": true' in coder.call("/infill", body).error
        cut = coder.call("/infill", body | {"truncate": True})
        assert "x neardef" in cut.json["prompt"]
        assert int(cut.headers["X-Stoker-Truncated"]) > 150


def test_state_routes(server):
    slots = server.call("/slots?model=chat").json
    assert server.call("/props?model=chat").json["total_slots"] == len(slots)
    assert server.call("/lora-adapters?model=chat").json == []
    assert server.call("/lora-adapters?model=chat", []).json == {"success": True}
    assert server.call("/props").json["role"] == "router"
    states = {
        model["id"]: model["status"]["value"] for model in server.call("/models").json["data"]
    }
    assert states["chat:latest"] == "loaded"


@pytest.mark.parametrize(
    "path",
    ["/slots/0?action=save", "/props", "/tools", "/cors-proxy", "/models", "/tts"],
)
def test_routes_to_the_engines_files_and_network_do_not_exist(server, path):
    assert server.call(path, {"model": "chat", "filename": "x"}).status in (404, 405)


def test_no_dialect_makes_the_engine_fetch_a_url(server):
    fetched = []

    class Recorder(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Recorder) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{host.server_port}/a.png"
        image = [{"type": "image_url", "image_url": {"url": url}}]
        for path, body in {
            "/v1/chat/completions": {"messages": user(image)},
            "/apply-template": {"messages": user([{"input_audio": {"data": url}}])},
            "/v1/responses": {"input": user([{"type": "input_image", "image_url": url}])},
            "/v1/messages": {
                "messages": user([{"type": "image", "source": {"type": "url", "url": url}}])
            },
            "/v1/embeddings": {"input": [{"content": image}]},
            "/rerank": {"query": "q", "documents": [{"image": [url]}]},
        }.items():
            reply = server.call(path, {"model": "vision", **body})
            assert (reply.status, "base64" in reply.error) == (400, True), path
        host.shutdown()
    assert fetched == []


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b" ", "no body"),
        (b"{", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"prompt": "x"}', "`model` is required"),
        (b'{"model": 3}', "`model` must be a string"),
        (b'{"model": "chat"}', "`prompt` is required"),
    ],
    ids=range(8),
)
def test_bad_bodies(server, body, cause):
    reply = server.call("/completion", body)
    assert (reply.status, cause in reply.error) == (400, True), reply.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_body_as_an_editor_saved_it(server, encoding):
    body = json.dumps(PROMPT, indent=1).replace("\n", "\r\n").encode(encoding)
    assert server.call("/completion", body).json["content"] == " Paris"


def shape(value):
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    return [shape(item) for item in value] if isinstance(value, list) else type(value)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/completion", {"prompt": "One, two,", "stop": [" five"], "return_tokens": False}),
        (
            "/completion",
            {
                "prompt": ["One, two,", "A, B,"],
            },
        ),
        ("/v1/completions", {"prompt": "One, two,", "n": 2}),
        ("/v1/chat/completions", {"messages": user("Count to ten."), "n": 2}),
    ],
)
def test_a_whole_reply_is_the_one_that_the_engine_itself_would_give(tool_server, path, fields):
    body = {"grammar": 'root ::= "three four five six"', **fields}
    # An earlier request for logprobs may have started a second one.
    engine = min(tool_server.engines(), key=lambda process: process.create_time())

    async def ask_the_engine():
        connector = aiohttp.UnixConnector(engine.cmdline()[-1])
        async with aiohttp.ClientSession("http://localhost", connector=connector) as session:
            return await (await session.post(path, json=body)).json()

    direct, relayed = asyncio.run(ask_the_engine()), tool_server.call(path, body).json
    assert shape(relayed) == shape(direct)
    pairs = zip(relayed, direct, strict=True) if isinstance(direct, list) else [(relayed, direct)]
    for ours, theirs in pairs:
        for key in ("content", "tokens", "stop_type", "choices", "object"):
            assert ours.get(key) == theirs.get(key)
