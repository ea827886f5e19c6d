"""A model that really calls tools makes a call and uses its result, in every dialect."""

import json

import ollama
import pytest

from benchmarks import tiny_model
from tests.support.granite import granite_gguf
from tests.support.server import serving

QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NAMED = {"name": "get_weather", "description": "Get the weather in a city."}
FUNCTION = {**NAMED, "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = ("get_weather", {"city": "Oslo"})
RESULT = "17 degrees"
LONGEST = 32


@pytest.fixture(scope="module")
def granite(engine_env):
    with serving("-m", granite_gguf(), "-c", 1024, "--temp", 0, env=engine_env) as running:
        yield running


def test_chat_completions(granite, openai_for):
    def ask(*messages):
        with openai_for(granite).chat.completions.stream(
            model="granite", messages=messages, tools=TOOLS, max_tokens=LONGEST
        ) as stream:
            return stream.until_done().current_completion_snapshot.choices[0]

    first = ask(QUESTION)
    (call,) = first.message.tool_calls
    assert first.finish_reason == "tool_calls"
    assert (call.function.name, json.loads(call.function.arguments)) == CALL
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    assert "17" in ask(QUESTION, first.message.model_dump(), result).message.content


def test_responses(granite, openai_for):
    def ask(*items):
        tools = [{"type": "function", **FUNCTION}]
        with openai_for(granite).responses.stream(
            model="granite", input=list(items), tools=tools, max_output_tokens=LONGEST
        ) as stream:
            return stream.get_final_response()

    (call,) = ask(QUESTION).output
    assert (call.name, json.loads(call.arguments)) == CALL
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    assert "17" in ask(QUESTION, call, result).output_text


def test_messages(granite, anthropic_for):
    def ask(*messages):
        tools = [{**NAMED, "input_schema": SCHEMA}]
        with anthropic_for(granite).messages.stream(
            model="granite", messages=messages, tools=tools, max_tokens=LONGEST
        ) as stream:
            return stream.get_final_message()

    first = ask(QUESTION)
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", *CALL)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert "17" in ask(QUESTION, *turns).content[0].text


def test_ollama(granite):
    def ask(*messages):
        client = ollama.Client(granite.url, trust_env=False)
        return client.chat("granite", messages, tools=TOOLS, options={"num_predict": LONGEST})

    first = ask(QUESTION).message
    (call,) = first.tool_calls
    assert (call.function.name, call.function.arguments) == CALL
    result = {"role": "tool", "tool_name": call.function.name, "content": RESULT}
    assert "17" in ask(QUESTION, first, result).message.content


def test_a_template_that_asks_for_calls_and_renders_none_is_completed(tmp_path, monkeypatch):
    template = (
        "{% if tools %}{{ tools | tojson }} Call them in <tool_call> tags.\n{% endif %}"
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    monkeypatch.setattr(tiny_model, "_TEMPLATE", template)
    schema = {**SCHEMA, "properties": {"city": {"const": "Oslo"}}, "additionalProperties": False}
    tools = [{"type": "function", "function": {**NAMED, "parameters": schema}}]
    with serving("-m", tiny_model.write_tiny_model(tmp_path / "tiny.gguf")) as server:
        forced = {"tool_choice": {"type": "function", "function": {"name": "get_weather"}}}
        body = {"messages": [QUESTION], "tools": tools, "max_tokens": 200, **forced}
        message = server.call("/v1/chat/completions", body).json["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": RESULT}
        body = {"messages": [QUESTION, message, result], "tools": tools}
        prompt = server.call("/apply-template", body).json["prompt"]
    assert '<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call>' in prompt
