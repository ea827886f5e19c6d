"""Answers as llama-server does, at once and always alike. A token is a byte.

It is run as a script, on the Unix socket that `--host` names.
"""

import base64
import json
import struct
import sys
from http.server import BaseHTTPRequestHandler
from socketserver import UnixStreamServer
from typing import Any

Json = dict[str, Any]

_VOCABULARY = 260
_SAID = ["<think>", "Hm", "</think>", "So", '<tool_call>{"name":"now",', '"arguments":{}}']
_FORCED = ['{"name":"now",', '"arguments":{}}']
_CALL = {"index": 0, "id": "c", "type": "function", "function": {"name": "now", "arguments": "{}"}}
_TOKEN = {"id": 1, "token": "a", "bytes": [97], "logprob": -0.5}
_PROBABILITIES = [_TOKEN | {"top_logprobs": [_TOKEN]}]
_USAGE = {"prompt_tokens": 9, "completion_tokens": 3, "total_tokens": 12}
_TIMINGS = {"cache_n": 0, "prompt_n": 9, "prompt_ms": 1, "predicted_n": 3, "predicted_ms": 1}
_TIMINGS |= {"prompt_per_second": 9000, "predicted_per_second": 3000}


def _flag(*names: str) -> str:
    return next((sys.argv[sys.argv.index(n) + 1] for n in names if n in sys.argv), "1")


def _tokens(content: Any) -> list[int]:
    if isinstance(content, str):
        return list(content.encode())
    return [token for part in content for token in ([part] if type(part) is int else _tokens(part))]


def _rendered(body: Json) -> str:
    def text(content: Any) -> str:
        return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)

    return "".join(f"<{m['role']}>{text(m.get('content') or '')}\n" for m in body["messages"])


def _inputs(given: Any) -> list[list[int]]:
    is_batch = isinstance(given, list) and not any(type(item) is int for item in given)
    if given == []:
        raise ValueError('"prompt" must not be empty')
    return [_tokens(each) for each in (given if is_batch else [given])]


def _choices(body: Json, prompts: int = 1) -> range:
    count: Any = body.get("n_cmpl", body.get("n", 1))
    if not 0 < count <= int(_flag("-np", "--parallel")):
        raise ValueError("n_cmpl cannot be greater than the number of slots")
    return range(count * prompts)


def _chat(body: Json) -> list[Json] | Json:
    _rendered(body)
    texts = _FORCED if body.get("response_format") else _SAID
    deltas: list[Json] = [{"role": "assistant"}, {"reasoning_content": "Hm"}]
    deltas += [{"content": text} for text in texts]
    deltas += [{"tool_calls": [_CALL]}] if body.get("tool_choice") == "auto" else []
    logprobs = {"content": _PROBABILITIES} if body.get("logprobs") else None
    if not body.get("stream"):
        message = {"role": "assistant", "content": "".join(texts)}
        said = {"message": message, "logprobs": logprobs, "finish_reason": "stop"}
        return _envelope([said | {"index": index} for index in _choices(body)]) | {"usage": _USAGE}
    parts: list[Json] = [{"delta": delta, "logprobs": logprobs} for delta in deltas]
    parts.append({"delta": {}, "finish_reason": "stop"})
    chunks = [_envelope([part | {"index": index}]) for index in _choices(body) for part in parts]
    return [*chunks, _envelope([]) | {"usage": _USAGE}]


def _envelope(choices: list[Json]) -> Json:
    return {"id": "i", "object": "o", "created": 0, "choices": choices, "timings": _TIMINGS}


def _completions(body: Json) -> list[Json]:
    logprobs = {"content": _PROBABILITIES} if body.get("n_probs") else None
    said = {"text": "So", "logprobs": logprobs, "finish_reason": "stop"}
    indexes = _choices(body, len(_inputs(body["prompt"])))
    return [_envelope([said | {"index": index}]) | {"usage": _USAGE} for index in indexes]


def _native(body: Json) -> list[Json] | Json:
    prompt = body.get("prompt", "")
    indexes = _choices(body, 1 if isinstance(prompt, dict) else len(_inputs(prompt)))
    common: Json = {"timings": _TIMINGS, "tokens_evaluated": 9, "tokens_predicted": 3}
    common |= {"completion_probabilities": _PROBABILITIES} if body.get("n_probs") else {}
    last = common | {"content": "", "stop": True, "stop_type": "eos", "stopping_word": ""}
    last["prompt"] = "<prefix><suffix><middle>"
    if not body.get("stream"):
        return last
    events = [*(common | {"content": text, "stop": False} for text in _SAID), last]
    return [event | {"index": index} for index in indexes for event in events]


def _embeddings(body: Json) -> Json:
    inputs = _inputs(body["input"] if "input" in body else body["content"])
    if max(map(len, inputs)) > int(_flag("-c", "--ctx-size")):
        raise ValueError("input is too large to process")
    vector: object = [0.6, 0, 0.8]
    if body.get("encoding_format") == "base64":
        vector = base64.b64encode(struct.pack("<3f", 0.6, 0, 0.8)).decode()
    data = [{"index": index, "embedding": vector} for index in range(len(inputs))]
    return {"data": data, "usage": _USAGE}


def _rows(body: Json) -> list[Json]:
    return [item | {"embedding": [[0.6, 0, 0.8]]} for item in _embeddings(body)["data"]]


def _rerank(body: Json) -> Json | list[Json]:
    documents = _inputs([body["query"], *body["documents" if "documents" in body else "texts"]])[1:]
    results = [{"index": index, "relevance_score": 0.5} for index in range(len(documents))]
    return {"results": results, "usage": _USAGE} if "documents" in body else results


def _tokenize(body: Json) -> Json:
    tokens = _tokens(body["content"])
    pieces = [{"id": token, "piece": chr(token) if token < 128 else [token]} for token in tokens]
    return {"tokens": pieces if body.get("with_pieces") else tokens}


def _props(_: None) -> Json:
    return {
        "default_generation_settings": {"n_ctx": int(_flag("-c", "--ctx-size"))},
        "total_slots": int(_flag("-np", "--parallel")),
        "chat_template": "tools tool_calls <think>",
        "modalities": {"vision": True, "audio": True},
    }


_ROUTES: dict[str, Any] = {
    "/health": lambda _: {},
    "/props": _props,
    "/v1/models": lambda _: {"data": [{"meta": {"n_vocab": _VOCABULARY}}]},
    "/lora-adapters": lambda _: {"success": True},
    "/tokenize": _tokenize,
    "/detokenize": lambda body: {"content": bytes(body["tokens"]).decode(errors="replace")},
    "/apply-template": lambda body: {"prompt": _rendered(body)},
    "/v1/chat/completions/input_tokens": lambda body: {"input_tokens": len(_rendered(body))},
    "/v1/chat/completions": _chat,
    "/v1/completions": _completions,
    "/completion": _native,
    "/infill": _native,
    "/v1/embeddings": _embeddings,
    "/embeddings": _rows,
    "/v1/rerank": _rerank,
}
_NEEDED_FLAGS: dict[object, set[str]] = {
    _embeddings: {"--embedding", "--embeddings"},
    _rows: {"--embedding", "--embeddings"},
    _rerank: {"--rerank", "--reranking"},
}


def _answer(path: str, data: bytes) -> tuple[int, str]:
    route = _ROUTES.get(path)
    if route is None or (route in _NEEDED_FLAGS and _NEEDED_FLAGS[route].isdisjoint(sys.argv)):
        return 501, json.dumps({"error": {"message": "This server does not support that"}})
    try:
        body = json.loads(data or "null")
        reply = route(body)
    except Exception as error:  # What cannot be read is refused, as by the real one.
        return 400, json.dumps({"error": {"message": repr(error)}})
    if route in (_chat, _completions, _native) and body.get("stream"):
        ending = "" if route is _native else "data: [DONE]\n\n"
        return 200, "".join(f"data: {json.dumps(event)}\n\n" for event in reply) + ending
    return 200, json.dumps(reply)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = _answer(self.path, data)
        head = f"HTTP/1.1 {status} \r\nConnection: close\r\nContent-Length: {len(reply)}\r\n\r\n"
        self.wfile.write((head + reply).encode())  # At once, so that it is read alike each time.

    def do_GET(self) -> None:
        self.do_POST()


if __name__ == "__main__":
    UnixStreamServer(_flag("--host"), _Handler).serve_forever()
