"""The requests that are sent to both Ollama and stoker, in this order.

None makes either server call another host, which is why the account routes are not among them.
"""

import base64
import hashlib
import io

from PIL import Image

from tests.support.exchanges import Case
from tests.support.requests import CAPITAL, CITY_SCHEMA, COLOUR, user

CHATML = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n"
)
# The small model cannot call a tool or think by itself, so these templates begin it for it.
WITH_TOOLS = (
    "{{ if .Tools }}<|im_start|>system\nFunctions: {{ range .Tools }}{{ json . }}{{ end }}"
    "<|im_end|>\n{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}"
    '{{ if .ToolCalls }}{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", '
    '"arguments": {{ .Function.Arguments }}}{{ end }}{{ end }}<|im_end|>\n{{ end }}'
    "<|im_start|>assistant\n"
)
WITH_THINKING = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n"
    "{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n{{ if .Think }}<think>{{ end }}"
)
WITH_INSERT = "{{ if .Suffix }}{{ .Suffix }}\n{{ .Prompt }}{{ else }}{{ .Prompt }}{{ end }}"
DERIVED = {
    "plain": {"from": "chat", "template": CHATML, "parameters": {"stop": ["<|im_end|>"]}},
    "tooled": {"from": "plain", "template": WITH_TOOLS},
    "thinker": {"from": "plain", "template": WITH_THINKING},
    "coder": {"from": "plain", "template": WITH_INSERT},
    "pirate": {
        "from": "plain",
        "system": "You are a pirate.",
        "license": "MIT",
        "parameters": {"temperature": 0},
        "messages": [*user("Hello"), {"role": "assistant", "content": "Ahoy"}],
    },
}

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "required": ["city"],
            "properties": {"city": {"type": "string"}},
        },
    },
}
WEATHER_CALL = {"function": {"name": "get_weather", "arguments": {"unit": "C", "city": "Paris"}}}
CALL_SCHEMA = {
    "type": "object",
    "properties": {"name": {"const": "get_weather"}, "arguments": {"const": {"city": "Paris"}}},
    "required": ["name", "arguments"],
}
"""As a `format`, it makes any model write a call in the manner of `WITH_TOOLS`."""
AFTER_A_CALL = [
    *user("Weather in Paris?"),
    {"role": "assistant", "tool_calls": [WEATHER_CALL]},
    {"role": "tool", "tool_name": "get_weather", "content": "Sunny"},
]
SHORT = {"num_predict": 3, "temperature": 0}
BEGUN = "The capital of France is"
LONG_TEXT = "word " * 600


def create_derived(server):
    for name, body in DERIVED.items():
        reply = server.call("/api/create", {"model": name, "stream": False, **body})
        assert reply.status == 200, reply.text


def picture(kind="PNG", colour="red"):
    buffer = io.BytesIO()
    Image.new("RGB", (64, 64), colour).save(buffer, kind)
    return base64.b64encode(buffer.getvalue()).decode()


def _chat(values=(), **fields):
    body = {"model": "plain", "messages": user(CAPITAL), "options": SHORT, "stream": False}
    return Case("/api/chat", body | fields, values=values)


def _generate(values=(), **fields):
    body = {"model": "plain", "prompt": CAPITAL, "options": SHORT, "stream": False}
    return Case("/api/generate", body | fields, values=values)


def _rendered(case, **fields):
    return case(("_debug_info.rendered_template",), _debug_render_only=True, **fields)


def _embed(**fields):
    body = {"model": "embed", "input": "A cat."}
    return Case("/api/embed", body | fields, values=("prompt_eval_count",))


def _get(path, **headers):
    return Case(path, method="GET", headers=headers)


def _preflight(origin):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    return Case("/api/chat", method="OPTIONS", headers=headers)


_COUNTS = ("prompt_eval_count", "eval_count")
_ENOUGH = {"num_predict": 60, "temperature": 0}
_BLOB = b"not a model"
_BLOB_PATH = f"/api/blobs/sha256:{hashlib.sha256(_BLOB).hexdigest()}"
_ABSENT_BLOB_PATH = f"/api/blobs/sha256:{'0' * 64}"

_SERVER = {
    "root": _get("/"),
    "root head": Case("/", method="HEAD"),
    "version": _get("/api/version"),
    "version head": Case("/api/version", method="HEAD"),
    "status": _get("/api/status"),
    "unknown route": _get("/api/nothing"),
    "method get chat": _get("/api/chat"),
    "method post tags": Case("/api/tags"),
    "method post delete": Case("/api/delete", {"model": "absent"}),
    "method head generate": Case("/api/generate", method="HEAD"),
    "origin localhost": _get("/api/version", Origin="http://localhost:3000"),
    "origin app": _get("/api/version", Origin="vscode-webview://abc"),
    "origin listed": _get("/api/version", Origin="https://a.listed.example"),
    "origin foreign": _get("/api/version", Origin="https://other.example"),
    "origin lookalike": _get("/api/version", Origin="http://localhost.other.example"),
    "origin extension": _get("/api/version", Origin="chrome-extension://abc"),
    "preflight local": _preflight("http://127.0.0.1:8080"),
    "preflight foreign": _preflight("https://other.example"),
    "host localhost": _get("/api/version", Host="localhost:11434"),
    "host internal": _get("/api/version", Host="host.docker.internal:11434"),
    "host private address": _get("/api/version", Host="192.168.1.5"),
    "host public address": _get("/api/version", Host="8.8.8.8"),
    "host foreign": _get("/api/version", Host="other.example"),
}
_CHAT = {
    "chat load": _chat(messages=[], stream=None),
    "chat whole": _chat(_COUNTS),
    "chat streamed": _chat(_COUNTS, stream=None),
    "chat to its end": _chat(format={"const": "Paris"}, options=_ENOUGH),
    "chat stop word": _chat(("message.content",), options=_ENOUGH | {"stop": ["France"]}),
    "chat as the CLI sends it": _chat(format="", tools=[], keep_alive=None, think=None),
    "chat names in any case": Case(
        "/api/chat",
        {"Model": "plain", "MESSAGES": [{"Role": "USER", "Content": "Hi"}], "Options": SHORT},
    ),
    "chat unknown fields": _chat(num_ctx=512, colour="red", options=SHORT | {"numctx": 1}),
    "chat null content": _chat(messages=[{"role": "system", "content": None}, *user("Hi")]),
    "chat half a surrogate pair": _chat(messages=user("Hi \ud83d")),
    "chat name with tag and case": _chat(model="PLAIN:latest"),
    "chat json": _chat(format="json"),
    "chat schema": _chat(format=CITY_SCHEMA, options=_ENOUGH),
    "chat logprobs": _chat(logprobs=True),
    "chat top logprobs streamed": _chat(logprobs=True, top_logprobs=2, stream=True),
    "chat tool call": _chat(model="tooled", tools=[WEATHER], format=CALL_SCHEMA, options=_ENOUGH),
    "chat tool call streamed": _chat(
        model="tooled", tools=[WEATHER], format=CALL_SCHEMA, options=_ENOUGH, stream=True
    ),
    "chat tools with logprobs": _chat(model="tooled", tools=[WEATHER], logprobs=True, stream=True),
    "chat tool result": _chat(model="tooled", tools=[WEATHER], messages=AFTER_A_CALL),
    "chat thinks unasked": _chat(model="thinker"),
    "chat thinking streamed": _chat(model="thinker", think=True, stream=True),
    "chat thinking off": _chat(model="thinker", think=False),
    "chat think false without thinking": _chat(think=False),
    "chat keep_alive duration": _chat(keep_alive="1h30m"),
    "chat keep_alive for ever": _chat(keep_alive=-1),
    "chat rendered": _rendered(_chat),
    "chat rendered with the model's messages": _rendered(_chat, model="pirate"),
    "chat rendered with its own system": _rendered(
        _chat, model="pirate", messages=[{"role": "system", "content": "Be brief."}, *user("Hi")]
    ),
    "chat rendered with tools": _rendered(
        _chat, model="tooled", tools=[WEATHER], messages=AFTER_A_CALL
    ),
    "chat no body": Case("/api/chat"),
    "chat no model": _chat(model=""),
    "chat null body": Case("/api/chat", b"null"),
    "chat absent model": _chat(model="absent"),
    "chat invalid name": _chat(model="a b"),
    "chat with an embedder": _chat(model="embed"),
    "chat no tools": _chat(tools=[WEATHER]),
    "chat no thinking": _chat(think=True),
    "chat no thinking before no tools": _chat(think="high", tools=[WEATHER]),
    "chat top_logprobs before absent model": _chat(model="absent", top_logprobs=21),
    "chat bad think": _chat(think="hard"),
    "chat malformed: cut short": Case("/api/chat", b'{"model": '),
    "chat malformed: array": Case("/api/chat", []),
    "chat malformed: messages a string": _chat(messages="Hi"),
    "chat malformed: content in parts": _chat(messages=user([{"type": "text", "text": "Hi"}])),
    "chat malformed: stream a string": _chat(stream="false"),
    "chat malformed: keep_alive a word": _chat(keep_alive="soon"),
    "chat malformed: keep_alive a boolean": _chat(keep_alive=True),
    "chat malformed: image not base64": _chat(messages=[{"role": "user", "images": ["cat.png"]}]),
    "chat malformed: arguments a string": _chat(
        messages=[{"role": "assistant", "tool_calls": [{"function": {"arguments": "{}"}}]}]
    ),
    "chat keep_alive without a unit": _chat(keep_alive="300"),
    "chat bad option type": _chat(options={"temperature": "hot"}),
    "chat bad option stop": _chat(options={"stop": "."}),
    "chat bad format": _chat(format="xml"),
    "chat image without vision": _chat(messages=[{**user(COLOUR)[0], "images": [picture()]}]),
}
_GENERATE = {
    "generate load": _generate(prompt="", stream=None),
    "generate whole": _generate(_COUNTS),
    "generate streamed": _generate(stream=None),
    "generate as the CLI sends it": _generate(suffix="", system="", template="", images=[]),
    "generate raw": _generate(_COUNTS, raw=True, prompt=BEGUN),
    "generate raw streamed with logprobs": _generate(
        raw=True, prompt=BEGUN, logprobs=True, stream=True
    ),
    "generate top logprobs": _generate(logprobs=True, top_logprobs=3),
    "generate context": _generate(_COUNTS, context=[1, 4093, 198, 26843, 2, 198]),
    "generate suffix": _generate(model="coder", prompt="def one():", suffix="return 1"),
    "generate schema": _generate(format=CITY_SCHEMA, options=_ENOUGH),
    "generate thinking": _generate(model="thinker"),
    "generate rendered with system": _rendered(_generate, model="pirate", system="Be brief."),
    "generate rendered with template": _rendered(_generate, template="Q: {{ .Prompt }} A:"),
    "generate rendered with context": _rendered(_generate, model="pirate", context=[26843]),
    "generate rendered with suffix": _rendered(_generate, model="coder", suffix="end"),
    "generate rendered raw": _rendered(_generate, raw=True),
    "generate no body": Case("/api/generate"),
    "generate no model": _generate(model=""),
    "generate absent model": _generate(model="absent"),
    "generate invalid name": _generate(model="a b"),
    "generate with an embedder": _generate(model="embed"),
    "generate raw with system": _generate(raw=True, system="Be brief."),
    "generate raw before no thinking": _generate(raw=True, context=[1], think=True),
    "generate no insert": _generate(suffix="end"),
    "generate negative top_logprobs": _generate(top_logprobs=-1),
    "generate malformed: prompt a number": _generate(prompt=5),
    "generate bad template": _generate(template="{{ if }}"),
}
_EMBED = {
    "embed load": _embed(input=""),
    "embed empty list": _embed(input=[]),
    "embed one": _embed(),
    "embed several": _embed(input=["A cat.", "A dog barks."]),
    "embed an empty text among others": _embed(input=["A cat.", ""]),
    "embed dimensions": _embed(dimensions=8),
    "embed more dimensions than there are": _embed(dimensions=1000),
    "embed cut": _embed(input=LONG_TEXT),
    "embed not to be cut": _embed(input=LONG_TEXT, truncate=False),
    "embed number": _embed(input=5),
    "embed tokens before absent model": _embed(model="absent", input=[1, 2]),
    "embed absent model": _embed(model="absent"),
    "embed no model": _embed(model=""),
    "embed no body": Case("/api/embed"),
    "embed with a generator": _embed(model="plain"),
    "embeddings one": Case("/api/embeddings", {"model": "embed", "prompt": "A cat."}),
    "embeddings empty": Case("/api/embeddings", {"model": "embed"}),
    "embeddings too long": Case("/api/embeddings", {"model": "embed", "prompt": LONG_TEXT}),
    "embeddings absent model": Case("/api/embeddings", {"model": "absent", "prompt": "A"}),
    "embeddings no model": Case("/api/embeddings", {"prompt": "A"}),
    "embeddings with a generator": Case("/api/embeddings", {"model": "plain", "prompt": "A"}),
}
_MANAGE = {
    "tags": _get("/api/tags"),
    "tags head": Case("/api/tags", method="HEAD"),
    "ps": _get("/api/ps"),
    "show": Case("/api/show", {"model": "pirate"}, values=("system", "template")),
    "show by name": Case("/api/show", {"name": "tooled"}, values=("capabilities[]",)),
    "show embedder": Case("/api/show", {"model": "embed"}, values=("capabilities[]",)),
    "show absent model": Case("/api/show", {"model": "absent"}),
    "show no model": Case("/api/show", {}),
    "show no body": Case("/api/show"),
    "create streamed": Case("/api/create", {"model": "made", "from": "plain", "system": "Hi"}),
    "create whole": Case(
        "/api/create", {"model": "made", "from": "plain", "stream": False}, values=("status",)
    ),
    "create invalid name": Case("/api/create", {"model": "a b", "from": "plain"}),
    "create from nothing": Case("/api/create", {"model": "empty", "stream": False}),
    "copy": Case("/api/copy", {"source": "made", "destination": "copied"}),
    "copy absent model": Case("/api/copy", {"source": "absent", "destination": "copied"}),
    "copy invalid name": Case("/api/copy", {"source": "made", "destination": "a b"}),
    "delete": Case("/api/delete", {"model": "copied"}, "DELETE"),
    "delete by name": Case("/api/delete", {"name": "made"}, "DELETE"),
    "delete absent model": Case("/api/delete", {"model": "copied"}, "DELETE"),
    "delete no body": Case("/api/delete", method="DELETE"),
    "blob absent": Case(_ABSENT_BLOB_PATH, method="HEAD"),
    "blob upload": Case(_BLOB_PATH, _BLOB),
    "blob upload again": Case(_BLOB_PATH, _BLOB),
    "blob present": Case(_BLOB_PATH, method="HEAD"),
    "blob wrong digest": Case(_ABSENT_BLOB_PATH, _BLOB),
    "blob invalid digest": Case("/api/blobs/md5:1", _BLOB),
    "pull invalid name": Case("/api/pull", {"model": "a b"}),
    "pull no body": Case("/api/pull"),
    "push no model": Case("/api/push", {}),
    "chat unload": _chat(messages=[], keep_alive=0),
    "generate unload": _generate(model="embed", prompt="", keep_alive="0"),
}
CASES = _SERVER | _CHAT | _GENERATE | _EMBED | _MANAGE
ORIGINS = "https://*.listed.example"
