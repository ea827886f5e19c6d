from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from stoker.errors import InputError
from stoker.models.model import Model, ModelfileInstructions
from stoker.templates.modelfile import parse_modelfile, render_modelfile
from tests.support.modelfiles import QUOTING


def parse(text):
    return parse_modelfile(f"FROM base\n{text}")


@pytest.mark.parametrize(("written", "meant"), QUOTING.items())
def test_quotes_and_spaces(written, meant):
    assert parse(f"SYSTEM {written}\nPARAMETER seed 1").instructions == ModelfileInstructions(
        system=meant, parameters={"seed": 1}
    )


def test_every_instruction():
    modelfile = parse(
        "  # A comment\n\nadapter a.gguf\nDraft d.gguf\nSYSTEM old\nSYSTEM new\n"
        "PARAMETER stop A\nparameter\tSTOP  B\nPARAMETER top_k 1\nPARAMETER top_k +2\n"
        "PARAMETER num_ctx 1e+06\nPARAMETER use_mmap False\nPARAMETER min_p .5\n"
        "MESSAGE User a: b\nMESSAGE assistant c\nLICENSE 1\nLICENSE 2\nREQUIRES v0.14\n"
        "FLAGS --swa-full\n#stoker: PRESET CTX=512\n# stoker: is a program\n# FLAGS --mlock"
    )
    assert modelfile.instructions == ModelfileInstructions(
        system="new",
        parameters={"stop": ("A", "B"), "top_k": 2, "num_ctx": 10**6}
        | {"use_mmap": False, "min_p": 0.5},
        messages=({"role": "user", "content": "a: b"}, {"role": "assistant", "content": "c"}),
        licenses=("1", "2"),
        requires="0.14",
    )
    assert [(s.keyword, s.value) for s in (*modelfile.files, *modelfile.engine_settings)] == [
        *(("FROM", "base"), ("ADAPTER", "a.gguf"), ("DRAFT", "d.gguf")),
        *(("FLAGS", "--swa-full"), ("PRESET", "CTX=512")),
    ]
    assert modelfile.notes == ()


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("\nSYSTM hi", "line 3: 'SYSTM' is not an instruction. Did you mean SYSTEM?"),
        ("SYSTEM one\nand two", "line 3: 'and' is not an instruction"),
        ('SYSTEM """a\nb""" # done', 'line 2: the """ after SYSTEM is never closed'),
        ("PARAMETER top_k 0.5", "line 2: top_k is '0.5'. Give a whole number."),
        ("PARAMETER top_p 0,9", "line 2: top_p is '0,9'. Give a number, such as 0.7."),
        ("PARAMETER top_p 1e999", "line 2: top_p is '1e999'"),
        ("PARAMETER top_p 1 # all", "put the comment on a line of its own"),
        ("PARAMETER use_mmap 2", "Give true or false"),
        ("MESSAGE tool x", "line 2: 'tool' is not a role"),
        ("REQUIRES soon", "line 2: REQUIRES is 'soon'"),
        ("TEMPLATE {% if a %}{{ bos_token }}", "not Jinja"),
        ("ADAPTER", "line 2: ADAPTER names nothing"),
        ('\r\nTEMPLATE """\r\na\r\n{{ nothing }}"""', "line 5: in the TEMPLATE"),
    ],
)
def test_errors_name_the_line(text, error):
    with pytest.raises(InputError) as raised:
        parse(text)
    assert error in str(raised.value)


@pytest.mark.parametrize(
    ("line", "count", "limit"), [("", 50_000, "50,000 lines"), ("FLAGS -v", 257, "256 engine")]
)
def test_limits(line, count, limit):
    assert parse(f"{line}\n" * (count - 1)).files
    with pytest.raises(InputError, match=f"over the limit of {limit}"):
        parse(f"{line}\n" * count)


def test_from_is_required():
    with pytest.raises(InputError, match="no FROM line"):
        parse_modelfile("SYSTEM hi")


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("PARAMETER top_p 40", "parameter-out-of-range", "range of 0 to 1"),
        ("PARAMETER mirostat 2", "retired-parameter", "mirostat"),
        ("TEMPLATE {{ .Prompt }}", "template-drops-system", "{{ .System }}"),
        ("RENDERER qwen9", "built-in-missing", "qwen9"),
        ("PARAMETER stop a\u200db", "modelfile-invisible", "U+200D"),
        ('SYSTEM "Arr" he says\nPARAMETER stop "x"', "modelfile-open-quote", "PARAMETER"),
    ],
)
def test_warnings_name_the_line(text, code, words):
    (note,) = parse(text).notes
    assert (note.code, note.severity) == (code, "warning")
    assert note.text.startswith("Modelfile, line 2: ")
    assert words in note.text


@pytest.mark.parametrize("quote", ["", '"', '"""'])
def test_prose_keeps_its_joiners_and_no_break_spaces(quote):
    text = "\u0645\u06cc\u200c\u0631\u0648\u0645 \U0001f469\u200d\U0001f4bb Oui\xa0!"
    parsed = parse(f"SYSTEM {quote}{text}{quote}")
    assert (parsed.instructions.system, list(parsed.notes)) == (text, [])


_PIECES = ['"', '"""', "\n", "\r", " ", "\t", "#", "\\u{22}", "\\U{", "\xa0", "FROM ", "é", "a"]
_TEXT = st.lists(st.sampled_from(_PIECES)).map("".join) | st.text()
_NUMBER = st.floats(-1e18, 1e18)


@given(_TEXT, st.lists(_TEXT, min_size=1, max_size=3), _NUMBER, st.integers(-(2**62), 2**62))
@example('say """\nor "', ['"', "", '""'], 1e-7, 2**53 + 1)
def test_any_model_is_read_back_from_its_modelfile(system, texts, temperature, seed):
    instructions = ModelfileInstructions(
        system=system,
        parameters={"stop": tuple(texts), "temperature": temperature, "seed": seed},
        messages=tuple({"role": "user", "content": text} for text in texts),
        licenses=tuple(texts),
    )
    model = Model("m", (Path("/a b.gguf "),), None, "store", "", 0, 0, instructions=instructions)
    modelfile = parse_modelfile(render_modelfile(model))
    assert modelfile.instructions == instructions
    assert [statement.value for statement in modelfile.files] == ["/a b.gguf "]


_WORDS = ["FROM ", "PARAMETER ", "MESSAGE ", "TEMPLATE ", "seed ", "{{", "# stoker: escaped\n"]


@given(st.lists(st.sampled_from([*_WORDS, *_PIECES, "\\u{d800}", "9" * 40])).map("".join))
def test_any_text_is_read_or_refused_by_line(text):
    try:
        outcome = parse(text).files[0].value
    except InputError as error:
        outcome = str(error)
    assert outcome == "base" or outcome.startswith("Modelfile, line ")
