import contextlib
import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.gguf.header import ModelFacts
from stoker.models.model import ModelfileInstructions
from stoker.templates.choice import capabilities, choose
from stoker.templates.go import limits
from stoker.templates.template import Template, TemplateError
from tests.templates.cases import CHATS, FAMILIES, TOOLS, say

TODAY = datetime.date(2024, 3, 1)
HELLO = [say("user", "Hello")]


def render(source, messages=HELLO, **fields):
    return Template(source).render(messages, today=TODAY, **fields)


@pytest.mark.parametrize(
    ("source", "line", "reason"),
    [
        ("a\n{{ if .System }}\nb\n", 2, "this if has no {{ end }}"),
        ("{{- /* a\nb */ -}}\n\n{{ upper .System }}", 4, 'function "upper" not defined'),
        ("a\r\n{{ print `\n`\n$x }}", 4, 'undefined variable "$x"'),
        ("\n{{ .System \n\n{{ .Prompt }}", 2, "unclosed action"),
        ("{{ range .Messages }}\n{{ .content }}{{ end }}", 2, "which has Role, Content"),
        ("{{ if 0 }}\n{{ else if eq 1 `1` }}{{ end }}", 2, "calling eq: incompatible types"),
        ('{{ define "a" }}\n\n{{ len 1 }}{{ end }}{{ template "a" . }}', 3, "int has no length"),
    ],
)
def test_an_error_names_its_line(source, line, reason):
    with pytest.raises(TemplateError) as caught:
        render(source)
    assert str(caught.value).startswith(f"template line {line}: ")
    assert reason in caught.value.reason


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("x" * 300_000, "longer than"),
        ("{{.}}" * 20_000, "longer than"),
        ("{{ if 1 }}" * 101 + "{{ end }}" * 101, "nests"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "nests"),
        ("{{ 1" + "|print" * 5000 + " }}", "nests"),
        ('{{ define "a" }}{{ template "a" . }}{{ end }}{{ template "a" . }}', "nests"),
        ("{{ range 1000000000000 }}{{ end }}", "steps"),
        (
            '{{ define "a" }}{{ with . }}{{ template "a" slice . 1 }}{{ template "a" slice . 1 }}'
            '{{ end }}{{ end }}{{ template "a" printf "%60d" 1 }}',
            "steps",
        ),
        ("{{ range 1000000 }}" + "x" * 10_000 + "{{ end }}", "characters"),
        ('{{ $s := "x" }}{{ range 99 }}{{ $s = print $s $s }}{{ end }}', "characters"),
        ('{{ $s := "<" }}{{ range 99 }}{{ $s = json $s }}{{ end }}', "characters"),
        ('{{ printf "' + "%999999[1]d" * 1000 + '" 1 }}', "characters"),
        ('{{ printf "' + "%%" * 20_000 + '" }}', "verbs"),
        ('{{ printf "' + "%.0[1]v" * 9000 + '" .Messages }}', "steps"),
        ("{{ " + "0x" * 100_000 + ". }}", "not a number"),
    ],
    ids=lambda text: text[:24],
)
def test_a_runaway_template_is_stopped(source, reason, monkeypatch):
    monkeypatch.setattr(limits, "STEPS", 500_000)
    monkeypatch.setattr(limits, "TEXT_CHARACTERS", 1_000_000)
    with pytest.raises(TemplateError, match=reason):
        render(source)


def test_a_longer_chat_may_take_more(monkeypatch):
    monkeypatch.setattr(limits, "STEPS", 1000)
    source = "{{ range 200 }}{{ end }}{{ range .Messages }}{{ .Content }}{{ end }}"
    with pytest.raises(TemplateError, match="more than 100 steps, the limit for a chat of this"):
        render(source)
    assert len(render(source, [say("user", "a" * 4_000_000)])) == 4_000_000
    with pytest.raises(TemplateError, match="more than 1,000 steps"):
        render(source * 5, [say("user", "a" * 4_000_000)])


def test_the_clock_stops_a_template_that_has_steps_left(monkeypatch):
    monkeypatch.setattr(limits, "CPU_SECONDS", -1)
    with pytest.raises(TemplateError, match="seconds"):
        render("{{ range 2 }}{{ end }}")


def test_the_deepest_nesting_that_is_allowed_runs():
    inner = "{{ " + "(print " * 50 + "1" + ")" * 50 + " }}"
    assert render("{{ if 1 }}" * 50 + inner + "{{ end }}" * 50 + "{{ .Response }}") == "1"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_chat_takes_a_fiftieth_of_the_steps(family, monkeypatch):
    monkeypatch.setattr(limits, "STEPS", limits.STEPS // 50)
    messages = CHATS["tools"]["messages"] * 400 + [say("user", "The last")]
    assert "The last" in render(FAMILIES[family], messages, tools=TOOLS)


WORDS = (  # noqa: SIM905
    "{{ }} {{- -}} /* */ if else end range with define template block break $ $x := = , . .A "
    '.Messages .Tools .Response ( ) | " ` \' \\ 1 -1 1e9 2i nil "a" "%v%[2]*d" \n \ud800 '
    "and eq lt len index slice printf json js call toTypeScriptType"
).split(" ")


@given(st.lists(st.lists(st.sampled_from(WORDS), max_size=5), max_size=4))
def test_any_source_renders_text_or_is_refused(actions):
    source = "".join("{{ " + " ".join(words) + " }}" for words in actions)
    with contextlib.suppress(TemplateError):
        assert render(source, tools=TOOLS).encode() is not None


def test_dates_are_the_callers():
    assert render('{{ currentDate }} {{ yesterdayDate "Jan 2" }}') == "2024-03-01 2024-02-29"


def test_a_tool_prints_as_json():
    assert render("{{ range .Tools }}{{ . }}{{ end }}{{ len .Messages }}", tools=TOOLS[1:]) == (
        '{"type":"function","function":{"name":"now","description":"",'
        '"parameters":{"type":"","properties":null}}}1'
    )


def test_the_last_turn_keeps_functions_definitions_and_else():
    source = (
        '{{ define "q" }}{{ json . }}{{ end }}{{ template "q" .Prompt }}'
        "{{ if .Prompt }}>{{ .Response }}<{{ else }}none{{ end }}!"
    )
    assert render(source) == '"Hello">'


def test_data_that_ollama_would_refuse_counts_as_absent():
    schema = {"type": ["object"], "required": "a", "properties": {"a": True, "b": {"type": 1}}}
    tools = [{"function": {"name": "f\ud800", "parameters": schema}}]
    messages = [{"role": "user", "content": None, "images": ["é"], "tool_calls": [None]}]
    assert render("{{ .Tools }}{{ len .Messages }}", messages, tools=tools) == (
        '[{"type":"","function":{"name":"f\ufffd","description":"",'
        '"parameters":{"type":"","properties":{"a":{},"b":{"type":""}}}}}]1'
    )


def test_images_are_bytes():
    source = "{{ range .Messages }}{{ .Images }} {{ json .Images }}{{ end }}"
    assert render(source, [say("user", images=["AQI="])]) == '[[1 2]] ["AQI="]'


@pytest.mark.parametrize(
    ("family", "able", "prefix"),
    [
        ("llama", {"tools"}, "{"),
        ("qwen", {"tools", "thinking", "insert"}, "<tool_call>"),
        ("mistral", {"tools"}, "[TOOL_CALLS]"),
        ("gemma", set(), "{"),
        ("phi", set(), "{"),
        ("deepseek", {"tools", "thinking"}, "<｜tool▁calls▁begin｜>"),  # noqa: RUF001
        ("granite", {"tools"}, "<|tool_call|>["),
        ("command-r", {"tools"}, "Action: ```json\n["),
    ],
)
def test_what_a_template_shows(family, able, prefix):
    template = Template(FAMILIES[family])
    assert (template.capabilities, template.tool_prefix) == (able, prefix)
    assert template.thinking_tags == (("<think>", "</think>") if "thinking" in able else None)
    assert template.keeps_system


@pytest.mark.parametrize(
    "source",
    [
        "{{ .Prompt }}",
        "{{ if .System }}yes{{ end }}{{ .Prompt }}",
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ end }}{{ end }}',
    ],
)
def test_a_dropped_system_prompt_is_noticed(source):
    assert not Template(source).keeps_system


CHATML = (
    "{{- range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n"
    "{{ end }}<|im_start|>assistant\n"
)
RICH_JINJA = "{% if tools %}{% endif %}<think></think>"


@pytest.mark.parametrize(
    ("instructions", "jinja", "forced", "is_used"),
    [
        (ModelfileInstructions(), None, True, False),
        (ModelfileInstructions("Q: {{ .Prompt }}"), RICH_JINJA, None, True),
        (ModelfileInstructions("{{ .Prompt }}"), RICH_JINJA, None, True),
        (ModelfileInstructions("{{ .Prompt }}"), RICH_JINJA, False, False),
        (ModelfileInstructions("{{ .Prompt }}"), None, False, True),
        (ModelfileInstructions("{{ .Prompt }}", renderer="qwen3.5"), RICH_JINJA, None, False),
        (ModelfileInstructions("{{ .Prompt }}", renderer="qwen3.5"), None, None, False),
        (ModelfileInstructions(CHATML), "{{ messages }}", None, True),
        (ModelfileInstructions(CHATML), RICH_JINJA, None, False),
        (ModelfileInstructions(CHATML), RICH_JINJA, True, True),
    ],
)
def test_which_template_is_used(instructions, jinja, forced, is_used):
    header = ModelFacts("llama", "generation", 0, 0, "", jinja, {})
    assert choose(instructions, header, forced).is_go == is_used


def test_capabilities_are_those_of_the_template_in_use():
    def of(source, kind="generation", projector=False, **hparams):
        header = ModelFacts("llama", kind, 0, 0, "", RICH_JINJA, hparams)
        return " ".join(
            capabilities(choose(ModelfileInstructions(source), header, None), header, projector)
        )

    assert of("") == "completion tools thinking"
    assert of("{{ .Prompt }}") == of("{{ broken") == "completion"
    assert of(FAMILIES["qwen"], projector=True) == "completion tools insert vision thinking"
    assert of("", projector=True, **{"vision.block_count": 1}) == "completion vision tools thinking"
    assert of("", kind="embedding") == "embedding"
