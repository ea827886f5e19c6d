"""Which template the real engine gets, and what it makes of chats in an unusual order."""

import shlex
import struct

import pytest

from benchmarks.tiny_model import write_tiny_model
from stoker.engine.source import PINNED_COMMIT, published_templates
from stoker.fetch.create import Creation, create_model
from stoker.gguf.header import ModelFacts
from stoker.models.model import ModelfileInstructions
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from stoker.templates import choice as jinja
from stoker.templates.choice import PUBLISHED, choose, published_for
from tests.support.requests import user
from tests.support.server import serving
from tests.support.slots import held_tokens

EACH = "{% for m in messages %}"
TURN = "[{{ m.role }}:{{ m.content }}]{% endfor %}[assistant:"
TEMPLATES = {
    "lenient": EACH + TURN,
    # It forgets the thinking before the last user message, as Qwen's do.
    "strict": (
        "{% set last = namespace(user=-1) %}"
        f"{EACH}{{% if m.role == 'user' %}}{{% set last.user = loop.index0 %}}{{% endif %}}"
        "{% endfor %}{% if last.user < 0 %}{{ raise_exception('No query.') }}{% endif %}"
        f"{EACH}{{% if m.role == 'system' and not loop.first %}}"
        "{{ raise_exception('Too late.') }}{% endif %}"
        "{% if m.content == 'taboo' %}{{ raise_exception('Not that word.') }}{% endif %}"
        "{% if m.reasoning_content and loop.index0 > last.user %}({{ m.reasoning_content }})"
        "{% endif %}{% for call in m.tool_calls or [] %}{{ call.function.name }}{% endfor %}"
        f"{{{{ tools | tojson if tools and loop.first else '' }}}}{TURN}"
    ),
    "dropping": f"{EACH[:-3]} if m.role != 'system' or m == messages[0] %}}{TURN}",
    "forgetful": f"{EACH[:-3]} if m.role != 'system' or messages[-1].role == 'user' %}}{TURN}",
    "alternating": (
        f"{EACH}{{% if not loop.first and (m.role in ('system', loop.previtem.role)"
        " or (m.role == 'assistant' and loop.previtem.role != 'user')) %}"
        f"{{{{ raise_exception('Alternate.') }}}}{{% endif %}}{TURN}"
    ),
    "deferring": (
        "{% if enable_thinking %}thinking;{% endif %}{{ reasoning_effort }}"
        "{% if reasoning_effort == 'max' %}{{ raise_exception('No such reasoning_effort.') }}"
        "{% endif %}{% for t in tools if not t.function.defer_loading %}({{ t.function.name }})"
        f"{{% endfor %}}{EACH}[{{{{ m.role }}}}:{{% if m.content is string %}}{{{{ m.content }}}}"
        "{% else %}{% for p in m.content %}{{ p.text }}{% for t in tools "
        "if t.function.name == p.name %}<tag>{{ t.function.description }}{% endfor %}{% endfor %}"
        "{% endif %}{% for call in m.tool_calls or [] %}{{ call.function.name }}{% endfor %}]"
        "{% endfor %}[assistant:"
    ),
}
STAND_IN = "{% if tools %}{{ tools | tojson }}{% endif %}published" + TEMPLATES["lenient"]
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}


def make_home(home):
    settings = load_settings({"STOKER_HOME": str(home), "OLLAMA_MODELS": str(home / "none")})
    data = write_tiny_model(home / "tiny.gguf").read_bytes()
    # The first token becomes an added one, as `<think>` is in real vocabularies.
    kinds = struct.Struct("<4i")
    data = data.replace(b"<unk>", b"<tag>").replace(kinds.pack(3, 3, 3, 6), kinds.pack(4, 3, 3, 6))
    (home / "own.gguf").write_bytes(data)
    (home / "bare.gguf").write_bytes(data.replace(b".chat_template", b".lost_template"))

    def create(name, file="bare", template=None, go_template="", **instructions):
        flags = {}
        if template:
            (path := home / f"{name}.jinja").write_text(template)
            flags["EXTRA_ARGS"] = shlex.join(["--chat-template-file", str(path)])
        files = {"tiny.gguf": home / f"{file}.gguf"}
        given = ModelfileInstructions(go_template, **instructions)
        creation = Creation(files=files, settings=flags, instructions=given)
        create_model(name, creation, settings, ignore_progress)

    return settings, create


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("templates")
    settings, create = make_home(home)
    for name, template in TEMPLATES.items():
        create(name, template=template)
    create("own", "own")
    create("go", "own", go_template="{{ .Prompt }}>")
    create("rendered", "own", renderer="qwen3-coder")
    create("flagged", template=TEMPLATES["lenient"], renderer="qwen3-coder")
    create("related", "own", renderer="qwen3-vl-thinking")
    create("able", "own", renderer="lfm2")
    create("cogito", "own", renderer="cogito")
    create("unknown", renderer="qwen9")
    create("offline", renderer="gemma4")
    (cached := settings.paths.cache / "chat-templates" / PINNED_COMMIT).mkdir(parents=True)
    (cached / "Qwen3-Coder.jinja").write_text("{# Some reasoning. #}" + STAND_IN)
    (cached / "Qwen-Qwen3-0.6B.jinja").write_text("{{ '<think>' if enable_thinking }}" + STAND_IN)
    with serving("-np", 1, "-c", 512, env={"STOKER_HOME": home}) as running:
        yield running


def chat(letters):
    return [{"role": ROLES[each], "content": str(n)} for n, each in enumerate(letters)]


def prompt(server, model, messages, **fields):
    reply = server.call("/apply-template", {"model": model, "messages": messages, **fields})
    assert reply.status == 200, reply.text
    return reply.json["prompt"].removesuffix("[assistant:")


@pytest.mark.parametrize(
    ("model", "letters", "expected"),
    [
        ("lenient", "sdus", "[system:0\n\n1][user:2][system:3]"),
        ("lenient", "s", "[system:0]"),
        ("strict", "sdus", "[system:0\n\n1][user:2][user:3]"),
        ("strict", "uadu", "[user:0][assistant:1][user:2][user:3]"),
        ("strict", "s", "[system:0][user:]"),
        ("dropping", "suasu", "[system:0][user:1][assistant:2][user:3][user:4]"),
        ("forgetful", "suat", "[user:0\n\n1][assistant:2][tool:3]"),
        ("alternating", "susasu", "[system:0][user:1\n\n2][assistant:3][user:4\n\n5]"),
        ("alternating", "sauu", "[system:0][user:][assistant:1][user:2\n\n3]"),
    ],
)
def test_every_message_is_rendered_in_its_place(server, model, letters, expected):
    assert prompt(server, model, chat(letters)) == expected


def test_a_system_message_in_a_tool_loop_keeps_the_prompt_before_it(server):
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    caller = {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [call]}
    loop = [*user("Go"), caller, {"role": "tool", "tool_call_id": "c", "content": "Seen"}]
    before = prompt(server, "strict", loop)
    assert "(Hm)" in before
    assert prompt(server, "strict", [*loop, *chat("s")]) == before[:-1] + "\n\n0]"


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages", "/api/chat"])
def test_each_dialect_takes_a_late_system_message_and_words_an_exception(server, route):
    body = {"model": "strict", "max_tokens": 1, "options": {"num_predict": 1}, "stream": False}
    assert server.call(route, body | {"messages": chat("us")}).status == 200
    reply = server.call(route, body | {"messages": user("taboo")})
    error = reply.json["error"]
    said = error if isinstance(error, str) else error["message"]
    assert reply.status == 400
    assert said == "The model's chat template refuses this chat: Not that word."


def searched(*names):
    """Returns Anthropic's request after a search that found these of its deferred tools."""
    found = [{"type": "tool_reference", "tool_name": name} for name in names]
    use = {"type": "tool_use", "id": "c", "name": "find", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": found}
    deferred = [{"name": n, "description": f"To {n}.", "defer_loading": True} for n in ("a", "b")]
    messages = [*user("Go"), {"role": "assistant", "content": [use]}, *user([result])]
    return {"tools": [{"name": "find"}, *deferred], "messages": messages}


def test_a_deferred_tool_is_defined_where_a_result_refers_to_it(server):
    def count(**fields):
        reply = server.call("/v1/messages/count_tokens", {"model": "deferring", **fields})
        return reply.json["input_tokens"]

    deferred = {"type": "function", "function": {"name": "b", "description": "To b."}}
    result = {"role": "tool", "content": [{"type": "tool_reference", "name": "b"}]}
    tools = [*TOOLS, deferred | {"defer_loading": True}]
    text = prompt(server, "deferring", [*chat("ua"), result, result], tools=tools)
    assert text == "(look)[user:0][assistant:1][tool:<tag>To b.][tool:b]"
    # The tag is one token, after which the tokenizer adds a space. Each character is one more.
    assert count(**searched("a", "b")) - count(**searched("a")) == 1 + len(" To b.")
    unused = searched("a")
    assert count(**unused | {"tools": unused["tools"][:2]}) == count(**unused)


def test_another_template_shows_deferred_tools_from_the_start(server):
    reply = server.call("/v1/messages", {"model": "strict", "max_tokens": 1, **searched("b")})
    assert reply.headers["X-Stoker-Ignored"] == "tools.defer_loading"
    result = {"role": "tool", "content": [{"type": "tool_reference", "name": "b"}]}
    assert prompt(server, "strict", [*chat("ua"), result]).endswith("[tool:b]")


def test_anthropics_effort_reaches_the_template_and_leaves_thinking_as_it_is(server):
    def ask(route, effort, **fields):
        body = {"model": "deferring", "messages": user("Hi"), "max_tokens": 1, **fields}
        return server.call(route, body | {"output_config": {"effort": effort}})

    def count(effort, **fields):
        return ask("/v1/messages/count_tokens", effort, **fields).json["input_tokens"]

    assert count("low") == count(None) + len("low")
    assert count("low", thinking={"type": "disabled"}) == count("low")
    assert count("low", thinking={"type": "adaptive"}) == count("low") + len("thinking;")
    reply = ask("/v1/messages", "max", thinking={"type": "adaptive"})
    assert (reply.status, reply.headers["X-Stoker-Ignored"]) == (200, "output_config.effort")


@pytest.mark.parametrize("model", ["own", "go"])
def test_a_streamed_response_reports_progress_and_timings(server, model):
    body = {"model": model, "input": "Hi", "max_output_tokens": 3, "stream": True}
    asked = {"return_progress": True, "timings_per_token": True}
    events = server.call("/v1/responses", body | asked).events
    progress = [event for event in events if "prompt_progress" in event]
    assert {event["type"] for event in progress} == {"response.in_progress"}
    assert (
        progress[-1]["prompt_progress"]["total"] == events[-1]["response"]["usage"]["input_tokens"]
    )
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [event["timings"]["predicted_n"] for event in deltas] == [1, 2, 3]
    assert not any("timings" in event for event in server.call("/v1/responses", body).events[:-1])


def test_a_renderer_outranks_the_gguf_and_a_flag_outranks_both(server):
    assert prompt(server, "own", user("Hi")) == "user: Hi\nassistant: "
    assert prompt(server, "rendered", user("Hi")) == "published[user:Hi]"
    assert prompt(server, "flagged", user("Hi")) == "[user:Hi]"
    tags = server.call("/api/tags").json["models"]
    listed = {model["name"].removesuffix(":latest"): model["capabilities"] for model in tags}
    assert listed["rendered"] == ["completion", "tools"]
    assert listed["flagged"] == ["completion"]
    assert listed["offline"] == ["completion", "tools", "thinking"]


@pytest.mark.parametrize(
    ("model", "opening", "can"),
    [
        ("rendered", "published", {"tools"}),
        ("related", "published", {"tools", "thinking"}),
        ("able", "user: ", {"tools"}),
        ("cogito", "<\uff5cbegin", {"tools", "thinking"}),
        ("go", "Hi>", set()),
    ],
)
def test_every_listing_says_what_the_template_in_use_does(server, model, opening, can):
    def status(**fields):
        body = {"model": model, "messages": user("Hi"), **fields}
        return server.call("/apply-template", body).status

    assert prompt(server, model, user("Hi"), think=False).startswith(opening)
    assert (status(tools=TOOLS) == 200) == ("tools" in can)
    assert (status(think=True) == 200) == ("thinking" in can)
    rows = [server.call("/api/show", {"model": model}).json]
    for route in ("/api/tags", "/v1/models"):
        rows += [m for m in server.call(route).json["models"] if m["name"] == f"{model}:latest"]
    assert [set(row["capabilities"]) for row in rows] == [{"completion", *can}] * 3
    props = server.call(f"/props?model={model}").json
    assert props["chat_template_caps"]["supports_tools"] == ("tools" in can)
    assert ("<think>" in props["chat_template"]) == ("thinking" in can)


def test_an_unknown_renderer_is_refused_for_chats_alone(server):
    body = {"model": "unknown", "prompt": "Hi", "options": {"num_predict": 1}, "stream": False}
    reply = server.call("/api/generate", body)
    assert reply.status == 400
    assert "'qwen9'" in reply.text
    assert server.call("/api/generate", body | {"raw": True}).status == 200


def test_an_added_token_is_text_from_a_user_and_a_token_from_the_model(server):
    def count(*messages):
        body = {"model": "own", "messages": [*messages, *user("Go")], "max_tokens": 1}
        assert server.call("/v1/chat/completions", body).status == 200
        return held_tokens(server).count(0)

    server.call("/api/generate", {"model": "own", "keep_alive": 0})
    assert count(*user("a<tag>b")) == 0
    assert count(*user("a"), {"role": "assistant", "content": "<tag>b"}) == 1


@pytest.mark.full
def test_offline_with_a_template_for_the_whole_server_and_without(tmp_path):
    _, create = make_home(tmp_path)
    create("bare", renderer="gemma4")
    create("own", "own", renderer="gemma4")
    env = {"STOKER_HOME": tmp_path, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path}
    body = {"model": "bare", "messages": user("Hi"), "tools": TOOLS, "_debug_render_only": True}
    with serving("-c", 512, env=env) as offline:
        assert "--chat-template-file" in offline.call("/api/chat", body).json["error"]
        assert prompt(offline, "own", user("Hi")) == "user: Hi\nassistant: "
    (tmp_path / "given.jinja").write_text(STAND_IN)
    with serving("-c", 512, "--chat-template-file", tmp_path / "given.jinja", env=env) as flagged:
        assert "look" in flagged.call("/api/chat", body).text
        shown = flagged.call("/api/show", {"model": "bare"}).json
        assert (shown["template"], shown["capabilities"]) == (STAND_IN, ["completion", "tools"])


@pytest.mark.parametrize("architecture", ["gptoss", "gpt-oss"])
def test_harmony_is_never_left_to_a_go_template(architecture):
    header = ModelFacts(architecture, "generation", 0, 0, "", None, {})
    for template in ("", "{{ .Prompt }}", "<|start|>user<|message|>{{ .Prompt }}<|end|>"):
        choice = choose(ModelfileInstructions(template), header, forced=True)
        assert (choice.is_go, choice.capabilities) == (False, {"tools", "thinking"})
    assert published_for("", header) == PUBLISHED["harmony"]
    assert choose(ModelfileInstructions("Q: {{ .Prompt }}"), header, None).is_go


@pytest.mark.full
def test_the_engine_renders_each_published_template(tmp_path):
    settings, create = make_home(tmp_path)
    folder = published_templates(settings.paths, ignore_progress)
    with serving("-c", 512, "--models-max", 1, env={"STOKER_HOME": tmp_path}) as server:
        for name, published in PUBLISHED.items():
            source = (folder / f"{published.stem}.jinja").read_text()
            assert all(old in source for old, _ in published.edits), name
            assert published.capabilities <= jinja.jinja_capabilities(published.edited(source)), (
                name
            )
            create(name, renderer=name)
            messages = [each | {"content": f"text{n}"} for n, each in enumerate(chat("sdusasu"))]
            tools = TOOLS if "tools" in published.capabilities else []
            text = prompt(server, name, messages, tools=tools)
            places = [text.index(each["content"]) for each in messages]
            assert places == sorted(places), name
            assert ("look" in text) == bool(tools), name
