"""Ollama's own libraries and LangChain's, on real models."""

import asyncio
import base64
import json
import math
import shutil
import subprocess
from pathlib import Path
from typing import Literal

import ollama
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM
from pydantic import BaseModel

from tests.support.models import TEST_CACHE
from tests.support.ollama_cases import BEGUN, CALL_SCHEMA, WEATHER, picture
from tests.support.requests import CAPITAL, COLOUR, user

GREEDY = {"temperature": 0, "num_predict": 8}
ENOUGH = {"temperature": 0, "num_predict": 60}
NPM_VERSION = "0.6.4"


class Answer(BaseModel):
    city: Literal["Paris"]


def get_weather(city: str) -> str:
    """The weather in a city."""
    return f"Sunny in {city}"


@pytest.fixture
def client(server):
    return ollama.Client(server.url, trust_env=False)


@pytest.mark.parametrize("model", ["chat", "plain"], ids=["jinja", "go"])
def test_python_chats_whole_and_streamed(client, model):
    whole = client.chat(model, user(CAPITAL), options=GREEDY)
    *parts, last = client.chat(model, user(CAPITAL), options=GREEDY, stream=True)
    assert "Paris" in whole.message.content
    assert "".join(part.message.content for part in parts) == whole.message.content
    assert (last.done, last.eval_count) == (True, whole.eval_count)
    assert last.prompt_eval_count == whole.prompt_eval_count  # Cached tokens count too.
    assert last.total_duration > last.load_duration + last.eval_duration


def test_python_generates_and_goes_on_from_a_context(client):
    first = client.generate("chat", CAPITAL, options=GREEDY)
    second = client.generate("chat", "And of Italy?", context=first.context, options=GREEDY)
    assert "Paris" in first.response
    assert second.context[: len(first.context)] == first.context
    assert second.prompt_eval_count > len(first.context)
    assert "Paris" in client.generate("chat", BEGUN, raw=True, options=GREEDY).response


def test_python_calls_a_function_and_returns_its_result(client):
    asked = {"model": "tooled", "tools": [get_weather]}
    messages = user("Weather in Paris?")
    reply = client.chat(messages=messages, format=CALL_SCHEMA, options=ENOUGH, **asked)
    (call,) = reply.message.tool_calls
    result = {"role": "tool", "tool_name": "get_weather"}
    messages += [reply.message, result | {"content": get_weather(**call.function.arguments)}]
    assert (call.function.name, reply.done_reason) == ("get_weather", "stop")
    assert client.chat(messages=messages, options=GREEDY, **asked).done


def test_python_gets_structure_thinking_and_logprobs(client):
    reply = client.chat("chat", user(CAPITAL), format=Answer.model_json_schema(), options=ENOUGH)
    assert Answer.model_validate_json(reply.message.content).city == "Paris"
    assert client.chat("thinker", user(CAPITAL), think=True, options=GREEDY).message.thinking
    reply = client.generate("chat", CAPITAL, logprobs=True, top_logprobs=2, options=GREEDY)
    assert "".join(token.token for token in reply.logprobs) == reply.response
    assert {len(token.top_logprobs) for token in reply.logprobs} == {2}


@pytest.mark.full
def test_python_shows_a_picture(client):
    reply = client.generate("vision", COLOUR, images=[base64.b64decode(picture())], options=GREEDY)
    assert "red" in reply.response.lower()


def test_python_raises_ollamas_errors(client):
    with pytest.raises(ollama.ResponseError, match="model 'absent' not found") as error:
        next(client.chat("absent", user("Hi"), stream=True))
    assert error.value.status_code == 404
    with pytest.raises(ollama.ResponseError, match="does not support tools"):
        client.chat("chat", user("Hi"), tools=[WEATHER])


def test_python_manages_models(client):
    client.create("mine", from_="plain", system="Be brief.", parameters={"top_k": 5})
    assert client.copy("mine", "yours").status == "success"
    assert "top_k" in client.show("yours").parameters
    assert {"mine:latest", "yours:latest"} <= {model.model for model in client.list().models}
    assert client.generate("yours").done_reason == "load"
    assert "yours:latest" in {model.model for model in client.ps().models}
    assert [client.delete(name).status for name in ("mine", "yours")] == ["success"] * 2


def test_python_asynchronously_and_side_by_side(server):
    async def streamed(client):
        parts = await client.chat("chat", user(CAPITAL), options=GREEDY, stream=True)
        return "".join([part.message.content async for part in parts])

    async def ask():
        async with ollama.AsyncClient(server.url, trust_env=False) as client:
            return await asyncio.gather(
                streamed(client),
                client.generate("plain", CAPITAL, options=GREEDY),
                client.embed("embed", ["A cat.", "A dog."]),
                client.embeddings("embed", "A cat."),
            )

    text, generated, several, one = asyncio.run(ask())
    assert "Paris" in text
    assert "Paris" in generated.response
    assert one.embedding == pytest.approx(several.embeddings[0], abs=1e-3)


@pytest.fixture
def langchain(server):
    def connect(model, kind=ChatOllama, **fields):
        return kind(model=model, base_url=server.url, validate_model_on_init=True, **fields)

    return connect


def test_langchain_chats_and_streams(langchain):
    model = langchain("chat", **GREEDY)
    reply = model.invoke(CAPITAL)
    assert "Paris" in reply.content
    assert reply.usage_metadata["output_tokens"] == 8
    assert "".join(part.content for part in model.stream(CAPITAL)) == reply.content
    assert langchain("chat", OllamaLLM, **GREEDY).invoke(CAPITAL) == reply.content


def test_langchain_calls_tools(langchain):
    model = langchain("tooled", format=CALL_SCHEMA, **ENOUGH).bind_tools([get_weather])
    asked = HumanMessage("Weather in Paris?")
    reply = model.invoke([asked])
    (call,) = reply.tool_calls
    assert (call["name"], call["args"]) == ("get_weather", {"city": "Paris"})
    result = ToolMessage(get_weather(**call["args"]), tool_call_id=call["id"])
    after = langchain("tooled", **GREEDY).bind_tools([get_weather]).invoke([asked, reply, result])
    assert after.usage_metadata["input_tokens"] > reply.usage_metadata["input_tokens"]


def test_langchain_gets_structure_and_reasoning(langchain):
    structured = langchain("chat", **ENOUGH).with_structured_output(Answer)
    assert structured.invoke(CAPITAL) == Answer(city="Paris")
    reply = langchain("thinker", reasoning=True, **GREEDY).invoke(CAPITAL)
    assert reply.additional_kwargs["reasoning_content"]


def test_langchain_embeds(langchain):
    embedder = langchain("embed", OllamaEmbeddings)
    kitten, tax = embedder.embed_documents(["The kitten is napping.", "Tax law changed."])
    cat = embedder.embed_query("A cat sleeps.")
    assert math.dist(cat, kitten) < math.dist(cat, tax) - 0.3


@pytest.mark.full
def test_langchain_shows_a_webp_picture(langchain):
    image = {"type": "image_url", "image_url": f"data:image/webp;base64,{picture('WEBP', 'blue')}"}
    message = HumanMessage([{"type": "text", "text": COLOUR}, image])
    assert "blue" in langchain("vision", **GREEDY).invoke([message]).content.lower()


@pytest.fixture(scope="module")
def npm_folder():
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("node and npm are not on PATH, so Ollama's JavaScript library cannot run")
    folder = TEST_CACHE / f"npm-ollama-{NPM_VERSION}"
    if not (folder / "node_modules/ollama").exists():
        folder.mkdir(parents=True, exist_ok=True)
        options = ["--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"]
        command = ["npm", "install", "--prefix", folder, *options, f"ollama@{NPM_VERSION}"]
        subprocess.run(command, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize(
    "image", [None, pytest.param(picture(), marks=pytest.mark.full)], ids=["text", "picture"]
)
def test_javascript(server, npm_folder, image):
    given = {"host": server.url, "tool": WEATHER, "callSchema": CALL_SCHEMA, "picture": image}
    result = subprocess.run(
        ["node", "--input-type=module", "-", json.dumps(given)],
        input=Path(__file__).with_name("client.mjs").read_text(),
        cwd=npm_folder,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (result.returncode, result.stdout) == (0, "done\n"), result.stderr
