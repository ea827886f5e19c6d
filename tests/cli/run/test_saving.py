"""`/show`, `/save` and `/load` in a real terminal, on a real model."""

import contextlib
from dataclasses import replace

import pytest

from stoker.fetch.create import Creation, create_model
from stoker.models.model import ModelfileInstructions
from stoker.models.store import Store
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from tests.support.chatting import Terminal
from tests.support.server import serving

TEMPLATE = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n"
)
TUTOR = ModelfileInstructions(
    template=TEMPLATE,
    system="Teach geography.",
    parameters={"num_predict": 2, "temperature": 0},
    messages=({"role": "user", "content": "Ready?"}, {"role": "assistant", "content": "Ask me."}),
    licenses=("Share alike.",),
)


def stored(name):
    return Store(load_settings().paths).find(name)


def questions(model):
    return [m["content"] for m in model.instructions.messages if m["role"] == "user"]


@pytest.mark.parametrize(
    "has_server",
    [True, pytest.param(False, marks=pytest.mark.full)],
    ids=["running server", "private server"],
)
@pytest.mark.full
def test_a_saved_model_keeps_what_it_inherited(models, monkeypatch, has_server):
    files = {"chat.gguf": models["chat"].weights[0]}
    creation = Creation(files=files, instructions=TUTOR, settings={"THREADS": "1"})
    tutor = create_model("tutor", creation, load_settings(), ignore_progress)
    with contextlib.ExitStack() as stack:
        if has_server:
            monkeypatch.setenv("STOKER_HOST", stack.enter_context(serving()).url)
        terminal = stack.enter_context(Terminal("run", "tutor"))
        assert ">>> Ready?\r\nAsk me." in terminal.prompt()
        assert "Teach geography." in terminal.say("/show system")
        assert "Share alike." in terminal.say("/show license")
        assert "{{ range .Messages }}" in terminal.say("/show template")
        assert "llama" in terminal.say("/show info")
        terminal.say("/set parameter seed 7")
        shown = terminal.say("/show parameters")
        assert shown.index("num_predict") < shown.index("User defined") < shown.index("seed")
        assert "PARAMETER seed 7" in terminal.say("/show modelfile")
        assert "cut at the limit of 2 tokens" in terminal.say("One")
        assert "not a valid model name" in terminal.say("/save a b")
        assert "Created new model 'pupil'" in terminal.say("/save pupil")
        assert "Couldn't find model" in terminal.say("/load absent")
        shown = terminal.say("/list pu")
        assert ("pupil:latest" in shown, "tutor" in shown) == (True, False)
        pupil = stored("pupil")
        terminal.say("/set system Be brief.")
        terminal.say("/save tutor")
        terminal.say("Two")
        terminal.say("/save tutor")
        assert ">>> One" in terminal.say("/load pupil")
        assert "Teach geography." in terminal.say("/show system")
        terminal.leave()
    parameters = {**TUTOR.parameters, "seed": 7}
    expected = replace(TUTOR, parameters=parameters, messages=pupil.instructions.messages)
    assert (pupil.instructions, pupil.settings) == (expected, tutor.settings)
    assert questions(pupil) == ["Ready?", "One"]
    assert questions(stored("tutor")) == ["Ready?", "One", "Two"]
    assert stored("tutor").instructions.system == "Be brief."
