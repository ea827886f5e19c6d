"""llama-server's INI files and folders of models, read as sections."""

import pytest

from stoker.errors import InputError
from stoker.launch.sections import folder_sections, parse_sections


def words(section):
    return [word for option in section.values() if option for word in option.words]


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("c = 4096", ["-c", "4096"]),
        ("ctx-size=4096;tokens", ["--ctx-size", "4096"]),
        ("\tLLAMA_ARG_CTX_SIZE = 4096  # tokens", ["--ctx-size", "4096"]),
        ("jinja = true", ["--jinja"]),
        ("jinja = false", ["--no-jinja"]),
        ("no-jinja = 1", ["--no-jinja"]),
        ("no-jinja = off", ["--jinja"]),
        ("swa-full = false", []),
        ('chat-template-kwargs = {"a": "b=c"}', ["--chat-template-kwargs", '{"a": "b=c"}']),
        (r"model = C:\My models\a.gguf", ["--model", r"C:\My models\a.gguf"]),
        ("c = 1\rctx-size = 2", ["--ctx-size", "2"]),
        ("CTX-SIZE = 4096", ["--ctx-size", "4096"]),
        ("NGL = 3\nVERSION = 1", ["-ngl", "3"]),
        ("llama_arg_ctx_size = 4096", ["--ctx-size", "4096"]),
        ("No-Jinja = TRUE", ["--no-jinja"]),
        ("C = ff", ["-C", "ff"]),
        ('c = "4096" ; tokens', ["-c", "4096"]),
        ("jinja = 'false'", ["--no-jinja"]),
        ('model = "/my models/#1.gguf"', ["--model", "/my models/#1.gguf"]),
        ("""chat-template-kwargs = '{"a": 1}'""", ["--chat-template-kwargs", '{"a": 1}']),
        ('lora = "a,b.gguf"', ["--lora", '"a,b.gguf"']),
        ('alias = "a" or "b" # c', ["--alias", '"a" or "b"']),
    ],
)
def test_a_key_is_any_spelling_of_a_flag(plan, line, meant):
    sections, notes = parse_sections(
        f"version = 1\r\n[ a/b:Q4 ] ; x\r\n{line}", "m.ini", plan.engine
    )
    assert (list(sections), words(sections["a/b:Q4"]), notes) == (["a/b:Q4"], meant, [])


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("ctx_size = 1", "Did you mean ctx-size?"),
        ("--ctx-size 1", "Write [MODEL] or `key = value`"),
        ("[]", "Write [MODEL]"),
        ("c =", "needs a value"),
        ('c = ""', "needs a value"),
        ("C = 2048\nTEMP = 0.5", "Write ctx-size or cpu-mask"),
        ("CB = 1", "Did you mean Cb or cb?"),
        ("c = 8k", "whole number"),
        ("jinja = maybe", "true or false"),
        ("keep-alive = soon", "duration"),
        ("model-url = x", "does not offer"),
    ],
)
def test_a_fault_names_its_line(plan, line, said):
    with pytest.raises(InputError) as raised:
        parse_sections(f"[m]\n{line}", "m.ini", plan.engine)
    assert said in str(raised.value)
    assert "m.ini, line 2" in str(raised.value)


def test_what_has_no_effect_is_noted(plan):
    text = "[m]\nc = 1\n[m]\nport = 1\nstop-timeout = 5"
    sections, notes = parse_sections(text, "m.ini", plan.engine)
    assert sections == {"m": {}}
    assert [note.text.split(":")[0] for note in notes] == [f"m.ini, line {n}" for n in (3, 4, 5)]


def test_a_folder_has_a_model_for_each_file_and_subfolder(tmp_path):
    for name in (
        *("one.v2.gguf", "mmproj-one.gguf", "mtp-one.gguf", "._one.gguf", "notes.txt"),
        *("s-00001-of-00002.gguf", "s-00002-of-00002.gguf", "empty/readme.md"),
        *("seeing/m.gguf", "seeing/mmproj-F16.gguf", "seeing/mtp-m.gguf"),
        *("big/b-00001-of-00002.gguf", "big/b-00002-of-00002.gguf"),
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = {name: words(section)[1::2] for name, section in folder_sections(tmp_path).items()}
    assert found == {
        name: [str(tmp_path / file) for file in files]
        for name, files in {
            "one.v2": ["one.v2.gguf"],
            "s-00001-of-00002": ["s-00001-of-00002.gguf"],
            "seeing": ["seeing/m.gguf", "seeing/mmproj-F16.gguf", "seeing/mtp-m.gguf"],
            "big": ["big/b-00001-of-00002.gguf"],
        }.items()
    }
