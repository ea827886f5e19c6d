"""What the differential test cannot see: values, headers, the log, and what only stoker does."""

import base64
import json
import math
import re
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import pytest

from tests.support.ollama_cases import AFTER_A_CALL, LONG_TEXT, SHORT, WEATHER, picture
from tests.support.requests import CAPITAL, CITY_SCHEMA, user
from tests.support.server import serving, wait_until

TEMPLATE = Path(__file__).parents[2] / "data/tools-and-thinking.jinja"
DOCUMENTS = ["Bananas are yellow.", "Paris is the capital of France.", "Cats sleep a lot."]


def chat(server, **fields):
    body = {"model": "chat", "messages": user(CAPITAL), "options": SHORT, "stream": False}
    return server.call("/api/chat", body | fields)


def embed(server, texts, **fields):
    return server.call("/api/embed", {"model": "embed", "input": texts, **fields})


def loaded(server):
    return {model["name"] for model in server.call("/api/ps").json["models"]}


def test_the_version_is_plain_and_stokers_own_is_in_a_header(server):
    reply = server.call("/api/version")
    assert re.fullmatch(r"\d+\.\d+\.\d+", reply.json["version"])
    assert reply.headers["Server"].startswith("stoker/")


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/api/me"),
        ("POST", "/api/signout"),
        ("DELETE", "/api/user/keys/abc"),
        ("POST", "/api/experimental/web_search"),
        ("POST", "/api/experimental/web_fetch"),
        ("GET", "/api/experimental/model-recommendations"),
    ],
)
def test_the_cloud_is_not_offered(server, method, path):
    reply = server.call(path, method=method)
    assert reply.status == 403
    assert "not offered" in reply.json["error"]


def test_what_is_ignored_is_named_each_time_and_logged_once(server):
    options = SHORT | {"nmu_ctx": 9, "mirostat": 1, "keep_alive": 5, "tfs_z": None, "a\r\nb": 1}
    for _ in range(2):
        reply = chat(server, options=options, temperature=1, max_tokens=1)
        named = "nmu_ctx, mirostat, keep_alive, a%0D%0Ab, temperature, max_tokens"
        assert (reply.headers["X-Stoker-Ignored"], reply.json["eval_count"]) == (named, 3)
    for advice in (
        r"'nmu_ctx'.*Did you mean `num_ctx`",
        r"'mirostat'.*retired",
        r"'keep_alive'.*beside `options`",
        r"'temperature'.*belongs in `options`",
        r"'max_tokens'.*`options.num_predict`",
    ):
        assert len(re.findall(advice, server.log)) == 1
    assert "X-Stoker-Ignored" not in chat(server).headers


def test_a_seed_repeats_a_reply(server):
    def sample(seed):
        options = {"seed": seed, "temperature": 2, "top_p": 1, "num_predict": 6}
        return chat(server, options=options).json["message"]["content"]

    assert sample(1) == sample(1) != sample(2)


@pytest.mark.parametrize("model", ["chat", "plain"], ids=["jinja", "go"])
def test_a_schema_holds_despite_keywords_that_a_grammar_cannot_express(server, model):
    item = {"oneOf": [{"type": "string", "format": "binary"}, {"type": "string", "maxLength": 3}]}
    tags = {"type": "array", "items": item, "uniqueItems": True, "minItems": 1}
    schema = {"type": "object", "properties": {"tags": tags}, "required": ["tags"]}
    reply = chat(server, model=model, format=schema, options={"num_predict": 12, "top_k": 1})
    assert re.match(r'\s*\{\s*"tags"', reply.json["message"]["content"])
    assert chat(server, model=model, format={"type": "nonsense"}).status == 400


def test_a_schema_admits_no_other_keys_unless_it_merges_objects(server):
    def written(schema):
        asked = user('Repeat this: {"a": 1, "b": 2, "c": 3}')
        options = {"num_predict": 40, "top_k": 1}
        reply = chat(server, model="plain", messages=asked, format=schema, options=options)
        return json.loads(reply.json["message"]["content"])

    a, b = ({"type": "object", "properties": {k: {"const": 1}}, "required": [k]} for k in "ab")
    assert written(a) == {"a": 1}
    assert written({"allOf": [a, b]}).items() >= {"a": 1, "b": 1}.items()


def test_keep_alive_loads_expires_and_unloads(server):
    def load(keep_alive):
        body = {"model": "embed", "keep_alive": keep_alive}
        assert server.call("/api/embed", body).json["embeddings"] == []

    load("200ms")
    wait_until(lambda: "embed:latest" not in loaded(server))
    load(-1)
    assert "embed:latest" in loaded(server)
    server.call("/api/generate", {"model": "embed", "keep_alive": 0})
    assert "embed:latest" not in loaded(server)


def test_a_long_chat_is_cut_and_says_so_unless_told_not_to(server):
    long = {
        "messages": user("word " * 100) * 3 + user(CAPITAL),
        "options": SHORT | {"num_ctx": 128},
    }
    cut, refused = chat(server, stream=True, **long), chat(server, truncate=False, **long)
    assert int(cut.headers["X-Stoker-Truncated"]) > 200
    assert cut.lines[-1]["prompt_eval_count"] < 128
    assert refused.status == 400
    assert "exceeds the context length" in refused.json["error"]


def test_a_full_queue_is_503_and_a_dead_engine_the_last_line(models_home):
    limits = {"OLLAMA_NUM_PARALLEL": 1, "OLLAMA_MAX_QUEUE": 1}
    with (
        serving(env={"STOKER_HOME": models_home, **limits}) as server,
        ThreadPoolExecutor() as pool,
    ):
        body = {"model": "chat", "prompt": "1, 2, 3, 4,", "raw": True, "options": {"top_k": 1}}
        with server.open("/api/generate", body) as response:
            assert json.loads(response.readline())["done"] is False
            refused = next(as_completed(pool.submit(chat, server) for _ in range(2))).result()
            server.engines()[0].kill()
            last = json.loads(response.read().splitlines()[-1])
        assert (refused.status, refused.json["error"][:11]) == (503, "server busy")
        assert list(last) == ["error"]
        assert "cut off" in last["error"]


@pytest.mark.parametrize(
    ("image", "fault"),
    [
        (f"data:image/png;base64,{picture()}", "illegal base64"),
        (base64.b64encode(b"plain text").decode(), "unknown type"),
        (base64.b64encode(b"RIFF1234WEBPVP8 broken").decode(), "damaged WebP"),
    ],
    ids=["data URI", "text", "WebP"],
)
def test_a_bad_image_is_named(server, image, fault):
    reply = server.call("/api/generate", {"model": "vision", "prompt": "Hi", "images": [image]})
    assert reply.status == 400
    assert fault in reply.json["error"]


def test_a_cut_input_is_reported_and_keeps_its_closing_token(server):
    cut = embed(server, ["A cat.", LONG_TEXT + "the end"], truncate=True)
    fitting = embed(server, "word " * 510, truncate=False)
    assert cut.headers["X-Stoker-Truncated"] == "92"
    assert "dropped 92 tokens" in server.log
    assert "X-Stoker-Truncated" not in fitting.headers
    assert cut.json["embeddings"][1] == pytest.approx(fitting.json["embeddings"][0], abs=1e-4)
    assert embed(server, "word " * 511, truncate=False).status == 400


def test_num_ctx_limits_an_input(server):
    for tokens in (16, 3):
        reply = embed(server, "größe " * 40, options={"num_ctx": tokens}, truncate=True)
        assert reply.json["prompt_eval_count"] == tokens
    assert embed(server, "größe", options={"num_ctx": 1}, truncate=True).status == 400


def test_a_batch_keeps_its_order_and_dimensions_are_normalised(server):
    texts = [f"Text {'number ' * n}é" if n % 2 else f"Text {n}" for n in range(12)]
    together = embed(server, texts, dimensions=32).json["embeddings"]
    for index in (0, 5, 11):
        (alone,) = embed(server, texts[index]).json["embeddings"]
        expected = [value / math.hypot(*alone[:32]) for value in alone[:32]]
        assert together[index] == pytest.approx(expected, abs=5e-3)


@pytest.mark.full
def test_a_generator_embeds_in_batches_up_to_its_context(models_home):
    with serving(env={"STOKER_HOME": models_home, "STOKER_MAX_MEMORY": "720M"}) as server:
        reply = embed(server, "word " * 900, model="chat", options={"num_ctx": 768}, truncate=True)
        assert reply.json["prompt_eval_count"] == 767
        assert reply.headers["X-Stoker-Truncated"] == "134"


@pytest.mark.full
def test_a_reply_passes_the_end_of_the_context_only_with_shift(models_home):
    options = {"num_predict": 130, "num_ctx": 256, "top_k": 1}
    counting = ", ".join(map(str, range(1, 40)))
    body = {"model": "chat", "prompt": counting, "raw": True, "options": options, "stream": False}
    with serving(env={"STOKER_HOME": models_home}) as server:
        ended = server.call("/api/generate", body).json
        assert ended["prompt_eval_count"] + ended["eval_count"] <= 256
        assert server.call("/api/generate", body | {"shift": True}).json["eval_count"] == 130


def test_a_reranker_does_not_embed(server):
    reply = embed(server, "A cat.", model="rerank")
    assert (reply.status, "/api/rerank" in reply.json["error"]) == (400, True)


@pytest.mark.parametrize(
    ("model", "method"), [("rerank", None), ("embed", "cosine"), ("chat", "query_likelihood")]
)
def test_every_kind_of_model_reranks_and_tokenizes(server, model, method):
    for query, best in (("What is France's capital?", 1), ("Which fruit is yellow?", 0)):
        body = {"model": model, "query": query, "top_n": 2}
        reply = server.call("/api/rerank", body | {"documents": DOCUMENTS}).json
        first, second = reply["results"]
        assert (first["index"], reply.get("method")) == (best, method)
        assert first["relevance_score"] > second["relevance_score"]
    assert server.call("/v1/rerank", body | {"texts": DOCUMENTS}).json[0]["index"] == 0
    tokens = server.call("/api/tokenize", {"model": model, "content": "a cat"}).json["tokens"]
    text = server.call("/api/detokenize", {"model": model, "tokens": tokens}).json["content"]
    assert text.strip() == "a cat"


def test_a_generator_reranks_where_tokens_split_characters(server):
    body = {
        "model": "chat",
        "query": '"黄色"的水果 🍌',
        "documents": ["猫在睡觉。", "香蕉是黄色的水果 🍌"],
    }
    assert server.call("/api/rerank", body).json["results"][0]["index"] == 1


@pytest.fixture(scope="module")
def jinja(models_home):
    """One model, under a Jinja template that has tools and thinking."""
    flags = ("-m", "chat", "-c", 1024, "--chat-template-file", TEMPLATE)
    with serving(*flags, env={"STOKER_HOME": models_home}) as running:
        yield running


def test_jinja_gets_calls_in_their_key_order_and_earlier_thinking(jinja):
    messages = [AFTER_A_CALL[0], AFTER_A_CALL[1] | {"thinking": "Ask."}, AFTER_A_CALL[2]]
    reply = chat(jinja, messages=messages, tools=[WEATHER], _debug_render_only=True)
    prompt = reply.json["_debug_info"]["rendered_template"]
    assert '"arguments": {"unit": "C", "city": "Paris"}' in prompt
    assert "<think>\nAsk.\n</think>" in prompt
    assert prompt.endswith("assistant\n<think>\n")


def test_jinja_thinks_unless_told_not_to(jinja):
    assert chat(jinja).json["message"]["thinking"]
    message = chat(jinja, think=False).json["message"]
    assert (bool(message["content"]), "thinking" in message) == (True, False)


def test_jinja_streams_a_call_whole_and_with_logprobs(jinja):
    example = [AFTER_A_CALL[0], AFTER_A_CALL[1] | {"thinking": " "}]
    asked = {"messages": example * 4 + example[:1], "tools": [WEATHER], "think": False}
    options = {"temperature": 0, "num_predict": 60, "stop": ["</tool_call>"]}
    lines = chat(jinja, options=options, stream=True, logprobs=True, **asked).lines
    (call,) = [call for line in lines for call in line["message"].get("tool_calls", ())]
    assert re.fullmatch("call_[a-z0-9]{8}", call["id"])
    assert (call["function"]["name"], call["function"]["index"]) == ("get_weather", 0)
    assert call["function"]["arguments"]["city"] == "Paris"
    assert any("logprobs" in line for line in lines)
    assert lines[-1]["done_reason"] == "stop"


def test_jinja_may_call_a_tool_beside_a_format(jinja):
    example = [AFTER_A_CALL[0], AFTER_A_CALL[1] | {"thinking": " "}]
    asked = {"messages": example * 4 + example[:1], "tools": [WEATHER], "think": False}
    options = {"temperature": 0, "num_predict": 60, "stop": ["</tool_call>"]}
    reply = chat(jinja, format=CITY_SCHEMA, options=options, **asked)
    assert reply.json["message"]["tool_calls"][0]["function"]["name"] == "get_weather"
    assert "X-Stoker-Ignored" not in reply.headers


def test_a_caller_that_may_not_manage_for_want_of_a_key_keeps_its_keep_alive(server):
    body = {"model": "chat", "prompt": "Hi", "options": {"num_predict": 1}, "keep_alive": "1000h"}
    assert server.call("/api/generate", body, {"X-Forwarded-For": "192.0.2.7"}).status == 200
    waits = [model["expires_in"] or 0 for model in server.call("/stoker/ps").json["models"]]
    server.call("/stoker/stop", {"model": "chat"})
    assert 999 * 3600 < max(waits) <= 1000 * 3600
