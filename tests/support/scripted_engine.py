"""An engine whose reply follows words in the prompt, and that logs each request to generate.

Run as `scripted_engine.py LOG ...`, it listens on the Unix socket of `--host`. A token is a byte.
The words are THINK, CALL, COPY, LONG, WORD, WRONG, FAIL, BREAK and FULL.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

CHAT = "/v1/chat/completions"
TOKEN = {"id": 1, "token": "a", "bytes": [97], "logprob": -0.5}
PROBABILITIES = [TOKEN | {"top_logprobs": [TOKEN, TOKEN | {"token": "b"}]}]
USAGE = {"prompt_tokens": 9, "completion_tokens": 3, "total_tokens": 12}
USAGE["prompt_tokens_details"] = {"cached_tokens": 2}
TIMINGS = {"cache_n": 2, "prompt_n": 7, "prompt_ms": 4, "predicted_n": 3, "predicted_ms": 6}
FULL = {"code": 400, "message": "Full", "type": "exceed_context_size_error"}
FULL |= {"n_prompt_tokens": 9000, "n_ctx": 4096}


def flag(*names):
    return next((sys.argv[sys.argv.index(n) + 1] for n in names if n in sys.argv), "1")


def tokens(content):
    if isinstance(content, str):
        return list(content.encode())
    return [token for part in content for token in ([part] if type(part) is int else tokens(part))]


def rendered(body):
    def text(content):
        return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)

    return "".join(f"<{m['role']}>{text(m.get('content') or '')}\n" for m in body["messages"])


def texts(body, script):
    schema = json.dumps([body.get("response_format"), body.get("json_schema")])
    if '"arguments"' in schema:
        return ['{"name": "now", ', '"arguments": {"zone"', ': "UTC"}}']
    if "object" in schema:
        return ['{"a": ', "true}" if "WRONG" in script else "1}"]
    return ["<", "\u2060|im_end|>"] if "COPY" in script else ["So", " it is"]


def reason(script):
    return "length" if "LONG" in script else "stop"


def chat_choice(body, script):
    deltas = [{"role": "assistant", "content": None}]
    deltas += [{"reasoning_content": "Hm"}] if "THINK" in script else []
    deltas += [{"content": text} for text in texts(body, script)]
    if "CALL" not in script or body.get("tool_choice") != "auto":
        return deltas, reason(script)
    for index in range(2):
        call = {"index": index, "id": f"c{index}", "type": "function"}
        deltas.append({"tool_calls": [call | {"function": {"name": "now", "arguments": "{"}}]})
        deltas.append({"tool_calls": [{"index": index, "function": {"arguments": '"zone":"Z"}'}}]})
    return deltas, "tool_calls"


def envelope(kind, *choices):
    common = {"id": "chatcmpl-x", "created": 1, "model": "m", "system_fingerprint": "b1"}
    return common | {"object": kind, "choices": list(choices)}


def chat(body, script):
    deltas, ending = chat_choice(body, script)
    logprobs = {"logprobs": {"content": PROBABILITIES}}
    logprobs = logprobs if body.get("logprobs") or body.get("n_probs") else {}
    verbose = {"__verbose": {"stopping_word": "END" * ("WORD" in script)}}
    verbose = verbose if body.get("verbose") else {}
    if not body.get("stream"):
        message = {"role": "assistant", "content": "".join(texts(body, script))}
        said = {"message": message, "finish_reason": ending, **logprobs}
        whole = envelope("chat.completion", *(said | {"index": n} for n in range(body.get("n", 1))))
        return whole | {"usage": USAGE, "timings": TIMINGS} | verbose
    chunks, kind = [], "chat.completion.chunk"
    for index in range(body.get("n", 1)):
        for delta in deltas:
            choice = {"index": index, "delta": delta, "finish_reason": None}
            if "role" not in delta:
                chunks.append(envelope(kind, choice | logprobs) | {"timings": TIMINGS})
            elif body.get("return_progress"):
                chunks.append(envelope(kind, choice) | {"prompt_progress": {"total": 9}})
            else:
                chunks.append(envelope(kind, choice))
        last = envelope(kind, {"index": index, "delta": {}, "finish_reason": ending}) | verbose
        if body.get("stream_options", {}).get("include_usage"):
            chunks.append(last)
            last = envelope(kind) | {"usage": USAGE}
        chunks.append(last | {"timings": TIMINGS})
    return chunks


def completions(body, script):
    logprobs = {"content": PROBABILITIES} if body.get("n_probs") else None
    prompts = len(body["prompt"]) if isinstance(body["prompt"], list) else 1
    chunks = []
    for index in range(body.get("n", 1) * prompts):
        choice = {"index": index, "logprobs": logprobs, "finish_reason": None}
        chunks += [envelope("text_completion", choice | {"text": t}) for t in texts(body, script)]
        last = choice | {"text": "", "logprobs": None, "finish_reason": reason(script)}
        chunks.append(envelope("text_completion", last) | {"usage": USAGE, "timings": TIMINGS})
    return chunks


def native(body, script):
    said = texts(body, script)
    if "THINK" in script and "json_schema" not in body:
        said = ["<think>", "Hm"] + ([] if body.get("stop") == ["</think>"] else ["</think>", *said])
    if "CALL" in script and "json_schema" not in body:
        said += ['<tool_call>{"name":"now",', '"arguments":{"zone":"Z"}}</tool_call>'] * 2
    common = {"timings": TIMINGS, "tokens_evaluated": 9, "tokens_predicted": 3}
    logprobs = {"completion_probabilities": PROBABILITIES} if body.get("n_probs") else {}
    stop = "word" if "WORD" in script else "limit" if "LONG" in script else "eos"
    last = common | {"content": "", "stop": True, "stop_type": stop, "model": "m"}
    last |= {"stopping_word": "END" * ("WORD" in script), "prompt": "PSM", "tokens_cached": 11}
    if not body.get("stream"):
        return last | {"content": "".join(said)}
    events = [*(common | logprobs | {"content": text, "stop": False} for text in said), last]
    return [event | {"index": index} for index in range(body.get("n", 1)) for event in events]


GENERATORS = {CHAT: chat, "/v1/completions": completions, "/completion": native, "/infill": native}
OTHERS = {
    "/health": lambda _: {},
    "/props": lambda _: {
        "default_generation_settings": {"n_ctx": int(flag("-c", "--ctx-size"))},
        "total_slots": int(flag("-np", "--parallel")),
        "chat_template": "tools tool_calls <think>"
        * (b"</think>" in Path(flag("-m")).read_bytes()),
        "modalities": {"vision": True},
    },
    "/v1/models": lambda _: {"data": [{"meta": {"n_vocab": 257}}]},
    "/tokenize": lambda body: {"tokens": tokens(body["content"])},
    "/detokenize": lambda body: {"content": bytes(body["tokens"]).decode(errors="replace")},
    "/apply-template": lambda body: {"prompt": rendered(body)},
    f"{CHAT}/input_tokens": lambda body: {"input_tokens": len(rendered(body))},
}


def answer(path, body):
    if path in OTHERS:
        return 200, json.dumps(OTHERS[path](body))
    if path not in GENERATORS:
        return 501, json.dumps({"error": {"message": "Not supported"}})
    with Path(sys.argv[1]).open("a") as log:
        print(json.dumps([path, body]), file=log)
    script = json.dumps([body.get("messages"), body.get("prompt")])
    if "FULL" in script:
        return 400, json.dumps({"error": FULL})
    if "FAIL" in script or body.get("reasoning_effort") == "odd":
        return 500, json.dumps({"error": {"message": "Jinja Exception: bad reasoning effort"}})
    reply = GENERATORS[path](body, script)
    if not body.get("stream"):
        return 200, json.dumps(reply)
    if "BREAK" in script:
        reply[2:] = [{"error": {"code": 500, "message": "Broken"}}]
    ending = "data: [DONE]\n\n" if path.startswith("/v1/") else ""
    return 200, "".join(f"data: {json.dumps(event)}\n\n" for event in reply) + ending


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = answer(self.path, json.loads(data or "null"))
        head = f"HTTP/1.1 {status} \r\nConnection: close\r\nContent-Length: {len(reply)}\r\n\r\n"
        self.wfile.write((head + reply).encode())

    def do_GET(self):
        self.do_POST()


if __name__ == "__main__":
    ThreadingUnixStreamServer(flag("--host"), Handler).serve_forever()
