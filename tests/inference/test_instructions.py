"""A model's system prompt, messages, parameters and Go template, through the real engine."""

import base64
import io
import json

import openai
import pytest
from PIL import Image

from tests.support.requests import CAPITAL, CITY_SCHEMA, COLOUR, ZONE_SCHEMA, user

TOOLS = [{"type": "function", "function": {"name": "get_time", "parameters": ZONE_SCHEMA}}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY_SCHEMA}}
CALL = '<tool_call>{"name": "get_time", "arguments": {"zone": "UTC"}}</tool_call>'


def saying(text):
    """The small model neither thinks nor calls by itself."""
    return {"grammar": f"root ::= {json.dumps(text)}"}


def rendered(server, model, messages, **fields):
    reply = server.call("/apply-template", {"model": model, "messages": messages, **fields})
    assert reply.status == 200, reply.text
    return reply.json["prompt"]


def test_system_and_messages_go_first(instructed):
    prompt = rendered(instructed, "taught", user("Hi"))
    assert prompt.index("Be brief.") < prompt.index("Ping") < prompt.index("Pong")
    own = [{"role": "system", "content": "Rhyme."}, *user("Hi")]
    assert "Be brief." not in rendered(instructed, "taught", own)


def test_parameters_apply_until_the_request_overrides_them(ask, instructed):
    prompt = {"model": "taught", "prompt": "Paris is the capital of"}
    assert instructed.call("/v1/completions", prompt).json["choices"][0]["text"] == ""
    native = instructed.call("/completion", prompt | {"stop": [], "ignore_eos": True}).json
    assert (native["content"][:7], native["tokens_predicted"]) == (" France", 12)
    extra = {"options": {"num_predict": 2}}
    assert ask("taught", user(CAPITAL), extra, max_tokens=None).usage.completion_tokens == 2
    assert ask("taught", user(CAPITAL), extra, max_tokens=1).usage.completion_tokens == 1


def test_a_go_template_answers_with_usage_and_logprobs(ask, instructed):
    reply = ask("go", user(CAPITAL), logprobs=True, top_logprobs=2, max_tokens=8)
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert (choice.finish_reason, reply.object) == ("length", "chat.completion")
    assert "".join(token.token for token in choice.logprobs.content) == choice.message.content
    assert len(choice.logprobs.content[0].top_logprobs) == 2
    body = {"model": "go", "messages": user(CAPITAL)}
    counted = instructed.call("/v1/chat/completions/input_tokens", body).json["input_tokens"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (counted, 8)


def test_a_go_template_streams_and_makes_several_choices(ask):
    chunks = list(ask("go", user(CAPITAL), stream=True, stream_options={"include_usage": True}))
    assert "Paris" in "".join(c.choices[0].delta.content or "" for c in chunks[:-1])
    assert chunks[-1].usage.completion_tokens == chunks[-1].timings["predicted_n"]
    reply = ask("go", user(CAPITAL), n=2, max_tokens=1)
    assert [choice.message.content for choice in reply.choices] == ["The", "The"]


def test_a_begun_reply_is_continued(ask):
    begun = [*user(CAPITAL), {"role": "assistant", "content": "The capital of France is"}]
    assert ask("go", begun, max_tokens=1).choices[0].message.content == " Paris"


def test_a_tool_loop_is_rendered_with_object_arguments_and_the_tools_name(instructed):
    call = {"id": "a", "function": {"name": "get_time", "arguments": '{"a": 2}'}}
    messages = [
        *user("Time?"),
        {"role": "assistant", "reasoning": "Ask.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "noon"},
    ]
    prompt = rendered(instructed, "go", messages, tools=TOOLS)
    assert prompt.startswith("<|im_start|>system\nget_time;")
    assert '<think>Ask.</think><tool_call>{"name": "get_time", "arguments": {"a":2}}' in prompt
    assert prompt.endswith("get_time: noon<|im_end|>\n<|im_start|>assistant\n")
    call["function"]["arguments"] = "{"
    refusal = instructed.call("/apply-template", {"model": "go", "messages": messages})
    assert (refusal.status, refusal.json["error"]["param"]) == (400, "messages")


def test_thinking_and_a_call_are_parsed_for_every_dialect(ask, claude):
    forced = saying(f"<think>Hm.</think>{CALL}")
    choice = ask("go", user("Time?"), forced, tools=TOOLS, max_tokens=90).choices[0]
    assert (choice.message.reasoning, choice.message.reasoning_content) == ("Hm.", "Hm.")
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"zone": "UTC"}
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "")
    tools = [{"name": "get_time", "input_schema": ZONE_SCHEMA}]
    with claude.messages.stream(
        model="go", messages=user("Time?"), tools=tools, max_tokens=90, extra_body=forced
    ) as stream:
        message = stream.get_final_message()
    thought, use = message.content
    assert (thought.thinking, use.input) == ("Hm.", {"zone": "UTC"})
    assert message.stop_reason == "tool_use"


def test_a_forced_call(ask):
    choice = ask("go", user("Time?"), tools=TOOLS, tool_choice="required").choices[0]
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"zone": "UTC"}


def test_a_schema_holds_after_the_thinking_or_without_any(ask):
    extra = {"reasoning": {"effort": "xhigh"}, "thinking_budget_tokens": 3}
    reply = ask("go", user(CAPITAL), extra, response_format=FORMAT)
    assert reply.choices[0].message.reasoning
    assert json.loads(reply.choices[0].message.content) == {"city": "Paris"}
    unthinking = ask("go", user(CAPITAL), response_format=FORMAT).choices[0].message
    assert json.loads(unthinking.content) == {"city": "Paris"}
    cut = ask("go", user(CAPITAL), {"think": "max"}, response_format=FORMAT, max_tokens=2)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 2)


def test_thinking_ends_at_its_tag_and_both_passes_are_counted(instructed):
    template = "{{ range .Messages }}The capital of{{ .Thinking }} Paris{{ end }}"
    template = f"{{{{ if false }}}}{template}{{{{ end }}}}France. The capital of"
    body = {"model": "go", "prompt": ".", "template": template, "format": CITY_SCHEMA}
    lines = instructed.call("/api/generate", body | {"options": {"top_k": 1}}).lines
    assert "".join(line.get("thinking", "") for line in lines).strip().endswith(" is")
    assert json.loads("".join(line["response"] for line in lines))["city"]
    assert lines[-1]["prompt_eval_count"] == 5
    assert lines[-1]["eval_count"] >= 3 + len([line for line in lines if line["response"]])


def test_special_tokens_that_the_parser_needs_are_kept(instructed):
    tags = "{{ range .Messages }}<|im_start|>{{ .Thinking }}<repo_name>{{ end }}"
    # After this text the model opens a turn, with a token that the engine would not show.
    text = "user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n<|im_start|>user\nHi"
    template = f"{{{{ if false }}}}{tags}{{{{ end }}}}<|im_start|>{text}<|im_end|>\n"
    body = {"model": "go", "prompt": ".", "template": template, "stream": False}
    reply = instructed.call("/api/generate", body | {"options": {"num_predict": 5, "top_k": 1}})
    assert reply.json["thinking"].startswith("assistant")


def test_the_go_template_says_what_has_no_place(ask):
    with pytest.raises(openai.BadRequestError, match="no place"):
        ask("infill", user("Hi"), tools=TOOLS)
    with pytest.raises(openai.BadRequestError, match="does not support thinking"):
        ask("infill", user("Hi"), {"think": True})
    assert ask("infill", user("Hi"), reasoning_effort="low", max_tokens=1).usage.completion_tokens


def test_beside_tools_the_reply_is_a_call_or_fits_the_schema(ask):
    fields = {"tools": TOOLS, "response_format": FORMAT}
    assert json.loads(ask("go", user(CAPITAL), **fields).choices[0].message.content)["city"]
    call = {"id": "c1", "type": "function", "function": {"name": "get_time", "arguments": "{}"}}
    example = [*user("Time?"), {"role": "assistant", "tool_calls": [call]}]
    choice = ask("go", example * 4 + example[:1], **fields).choices[0]
    assert choice.message.tool_calls[0].function.name == "get_time"


def test_a_suffix_on_openais_completions(instructed):
    body = {"model": "infill", "prompt": "The capital of France is", "suffix": ".", "top_k": 1}
    reply = instructed.call("/v1/completions", body | {"max_tokens": 1}).json
    assert (reply["object"], reply["choices"][0]["text"]) == ("text_completion", " Paris")
    events = instructed.call("/v1/completions", body | {"max_tokens": 1, "stream": True}).events
    assert "".join(event["choices"][0]["text"] for event in events) == " Paris"


def test_a_context_holds_the_conversation(instructed):
    body = {"model": "taught", "prompt": "Hi", "stream": False, "options": {"num_predict": 2}}
    first = instructed.call("/api/generate", body).json
    assert len(first["context"]) == first["prompt_eval_count"] + first["eval_count"]
    body |= {"context": first["context"], "stream": True}
    second = instructed.call("/api/generate", body).lines[-1]["context"]
    assert second[: len(first["context"])] == first["context"]
    text = instructed.call("/detokenize", {"model": "taught", "tokens": second}).json["content"]
    assert (text.count("Ping"), text.count("user\nHi")) == (1, 2)
    assert instructed.call("/api/generate", body | {"context": [10**7]}).status == 400


def test_an_unreadable_jinja_template_does_not_matter_and_bos_comes_once(ask, instructed):
    reply = ask("odd", user(CAPITAL), max_tokens=8)
    assert "Paris" in reply.choices[0].message.content
    text = {"model": "odd", "content": rendered(instructed, "odd", user(CAPITAL))}
    assert reply.usage.prompt_tokens == len(instructed.call("/tokenize", text).json["tokens"])


def test_images_reach_the_model_where_their_tags_are(ask, instructed):
    buffer = io.BytesIO()
    Image.new("RGB", (64, 64), "red").save(buffer, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    image = {"type": "image_url", "image_url": url}
    texts = [{"type": "text", "text": text} for text in ("a [img] b", "c")]
    prompt = rendered(instructed, "pictures", user([image, image, texts[0], image, texts[1]]))
    assert "User:[img-1]a [img-0] b\n\n[img-2]\n\nc<" in prompt
    messages = user([image, {"type": "text", "text": COLOUR}])
    reply = ask("pictures", messages, max_tokens=3)
    assert "red" in reply.choices[0].message.content.lower()
    body = {"model": "pictures", "messages": messages}
    counted = instructed.call("/v1/chat/completions/input_tokens", body).json["input_tokens"]
    assert abs(counted - reply.usage.prompt_tokens) <= 2
