"""The small chat and vision models under instructions of several kinds."""

import shlex
import struct
from pathlib import Path

import anthropic
import openai
import pytest

from stoker.fetch.create import Creation, create_model
from stoker.models.model import ModelfileInstructions
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from tests.support.server import serving

CHATML = (
    "{{ if .Tools }}<|im_start|>system\n{{ range .Tools }}{{ .Function.Name }};{{ end }}"
    "<|im_end|>\n{{ end }}"
    "{{ range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    "<|im_start|>{{ .Role }}\n{{ if .ToolName }}{{ .ToolName }}: {{ end }}"
    "{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}"
    "{{ if .ToolCalls }}<tool_call>{{ range .ToolCalls }}"
    '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}'
    "{{ end }}</tool_call>{{ end }}"
    '{{ if not $last }}<|im_end|>\n{{ else if ne .Role "assistant" }}<|im_end|>\n'
    '<|im_start|>assistant\n{{ if eq $.ThinkLevel "max" }}<think>{{ end }}{{ end }}{{ end }}'
)
PLAIN = "<|im_start|>user\n{{ .Prompt }}<|im_end|>\n<|im_start|>assistant\n"
INFILL = "{{ if .Suffix }}[{{ .Suffix }}] {{ end }}{{ .Prompt }}"
PICTURES = "<|im_start|>User:{{ .Prompt }}<end_of_utterance>\nAssistant:"
TOOLS_TEMPLATE = Path(__file__).parents[1] / "data/tools-and-thinking.jinja"
EXAMPLES = ({"role": "user", "content": "Ping"}, {"role": "assistant", "content": "Pong"})
INSTRUCTIONS = {
    "go": ModelfileInstructions(template=CHATML),
    "infill": ModelfileInstructions(template=INFILL),
    "taught": ModelfileInstructions(
        system="Be brief.",
        messages=EXAMPLES,
        parameters={"stop": (" France",), "num_predict": 12, "temperature": 0},
    ),
}
_TRAINED = b"llama.context_length" + struct.pack("<I", 4)
_ADDS_BOS = b"tokenizer.ggml.add_bos_token" + struct.pack("<I", 7)
# By name: changes to the chat model's header that keep its length, and a template.
PATCHED = {
    "long": ({_TRAINED + struct.pack("<I", 8192): _TRAINED + struct.pack("<I", 16384)}, ""),
    "odd": ({b"{% for message": b"{% fxr message", _ADDS_BOS + b"\0": _ADDS_BOS + b"\1"}, PLAIN),
    "base": ({b"tokenizer.chat_template": b"tokenizer.lost_template"}, ""),
}


@pytest.fixture(scope="session")
def instructed_home(models, tmp_path_factory):
    home = tmp_path_factory.mktemp("instructed")
    settings = load_settings({"STOKER_HOME": str(home), "OLLAMA_MODELS": str(home / "none")})

    def create(name, **fields):
        create_model(name, Creation(**fields), settings, ignore_progress)

    chat, vision = models["chat"].weights[0], models["vision"]
    create("chat", files={"chat.gguf": chat})
    create("cutting", base="chat", settings={"TRUNCATE": "on"})
    flags = ["--chat-template-file", str(TOOLS_TEMPLATE), "--reasoning", "off"]
    create("tooled", base="chat", settings={"EXTRA_ARGS": shlex.join(flags)})
    embedder = {"embed.gguf": models["embed"].weights[0]}
    create("cutting-embedder", files=embedder, settings={"TRUNCATE": "on"})
    for name, instructions in INSTRUCTIONS.items():
        create(name, base="chat", instructions=instructions)
    files = {"vision.gguf": vision.weights[0], "mmproj.gguf": vision.projector}
    create("vision", files=files)
    create("pictures", files=files, instructions=ModelfileInstructions(template=PICTURES))
    for name, (changes, template) in PATCHED.items():
        data, path = chat.read_bytes(), home / "patched.gguf"
        for old, new in changes.items():
            assert old in data
            data = data.replace(old, new, 1)
        path.write_bytes(data)
        create(name, files={path.name: path}, instructions=ModelfileInstructions(template=template))
        path.unlink()
    return home


@pytest.fixture(scope="session", params=["embedded", pytest.param("built", marks=pytest.mark.full)])
def instructed_env(request, instructed_home):
    engine = request.getfixturevalue("built_engine") if request.param == "built" else "embedded"
    return {"STOKER_HOME": instructed_home, "STOKER_ENGINE": engine}


@pytest.fixture(scope="session")
def instructed(instructed_env):
    with serving(env=instructed_env) as running:
        yield running


@pytest.fixture
def ask(instructed):
    client = openai.OpenAI(base_url=instructed.url + "/v1", api_key="none", max_retries=0)

    def ask(model, messages, extra=None, **fields):
        fields = {"temperature": 0, "max_tokens": 30} | fields
        return client.chat.completions.create(
            model=model, messages=messages, extra_body=extra, **fields
        )

    return ask


@pytest.fixture
def claude(instructed):
    return anthropic.Anthropic(base_url=instructed.url, api_key="none", max_retries=0)
