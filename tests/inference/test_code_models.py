"""Editors send a base model its infill tokens in the prompt, and not all of them set `raw`."""

import pytest

from stoker.templates.template import Template

FOR_INFILL = "{{- if .Suffix }}<PRE>{{ .Prompt }}<SUF>{{ .Suffix }}<MID>{{ else }}%s{{ end }}\n"


@pytest.mark.parametrize(
    ("source", "has_turns"),
    [
        ("{{.Prompt}}", False),
        (FOR_INFILL % "{{ .Prompt }}", False),
        ("<file_sep>" + FOR_INFILL % "{{ .Prompt }}", False),
        (FOR_INFILL % "[INST] {{ .Prompt }} [/INST]", True),
        ("{{ .Prompt }}<|im_end|>{{ .Response }}", True),
        ("{{ range .Messages }}{{ .Content }}<|im_end|>{{ end }}{{ .Prompt }}", True),
    ],
)
def test_which_templates_have_turns(source, has_turns):
    assert Template(source).has_turns == has_turns


def test_a_template_without_turns_leaves_control_tokens_to_be_obeyed(instructed):
    body = {"model": "infill", "prompt": "<|im_start|>a<|im_end|>", "stream": False}
    reply = instructed.call("/api/generate", body | {"options": {"num_predict": 1}})
    assert reply.json["prompt_eval_count"] == 3
