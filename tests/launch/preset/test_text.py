import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.errors import InputError
from stoker.launch.preset.file import format_preset, parse_assignments, parse_preset, read_preset
from stoker.launch.preset.keys import KEYS, suggest_key, value_fault
from tests.support.golden import golden, needs_golden

TEXT = """\
# NAME=Modèle rapide

CTX=4096
export KV_TYPE = "Q8_0"
ctx = '8192'
EXTRA_ARGS=--chat-template-kwargs '{"a":"é=#"}'
NGL=
MEM_MODE=auto
EXTERNAL=0
"""
KEYS_OF_TEXT = {
    "CTX": "8192",
    "KV_TYPE": "q8_0",
    "EXTRA_ARGS": """--chat-template-kwargs '{"a":"é=#"}'""",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_file_as_people_save_it(tmp_path, encoding, ending):
    (tmp_path / "p.env").write_bytes(TEXT.replace("\n", ending).encode(encoding))
    preset = read_preset(str(tmp_path / "p.env"))
    assert (preset.keys, preset.notes) == (KEYS_OF_TEXT, ())


@pytest.mark.parametrize(
    ("line", "code", "told"),
    [
        ("KV_TYP=q8_0", "preset-unknown-key", "Did you mean KV_TYPE?"),
        ("THREADS=many", "preset-bad-value", "THREADS is 'many'"),
        ("SIDE_SLOT=maybe", "preset-bad-value", "Give on or off"),
        ("API_KEY secret", "preset-line-skipped", "Write KEY=value"),
    ],
)
def test_a_line_that_is_passed_over_is_named(line, code, told):
    preset, [note] = parse_preset(f"CTX=512\n{line}", "p.env")
    assert (preset, note.code) == ({"CTX": "512"}, code)
    assert note.text.startswith("p.env, line 2") and told in note.text
    assert "secret" not in note.text


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("\nCTX=8k", "p.env, line 2: CTX is '8k'"),
        ("API_KEY='k' # old", "API_KEY is followed by a comment"),
        ("KV_TYPE=q3", "q8_0"),
        ("PORT=70000", "from 0 to 65535"),
        ("TOP_P=95", "from 0 to 1"),
        ("CTX=8k\nEXTERNAL=1", "line 2: EXTERNAL marks a remote API"),
        ('{\n"CTX": 8192\n}', "p.env is not a preset"),
    ],
)
def test_what_would_stop_the_engine_is_refused(text, told):
    with pytest.raises(InputError, match=told):
        parse_preset(text, "p.env")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("CXT", "CTX"),
        ("CTX_SIZE", "CTX"),
        ("LLAMA_ARG_N_GPU_LAYERS", "NGL"),
        ("TOP-P", "TOP_P"),
        ("TEMPERATURE", "TEMP"),
        ("THREAD", "THREADS"),
        ("EXTRA_ARG", "EXTRA_ARGS"),
        ("WALLPAPER", None),
    ],
)
def test_suggestions(typed, meant):
    assert suggest_key(typed) == meant


def test_pasted_flags_and_a_hash_that_is_no_comment():
    text = "EXTRA_ARGS=-s\xa01 -r 'a\xa0 # b'\nMODEL=/Disk #2/m.gguf"
    expected = {"EXTRA_ARGS": "-s 1 -r 'a\xa0 # b'", "MODEL": "/Disk #2/m.gguf"}
    assert parse_preset(text, "p.env") == (expected, [])


def test_an_empty_file_is_remarked_on():
    assert [note.code for note in parse_preset("\n", "p.env")[1]] == ["preset-empty"]


@needs_golden
def test_every_recorded_preset_reads_as_a_file():
    for preset in golden()["presets"]:
        if preset and "EXTERNAL" not in preset:
            keys, notes = parse_preset(format_preset(preset), "p.env")
            assert {note.code for note in notes} <= {"preset-bad-value"}
            assert len(keys) + len(notes) == len(preset)
            assert all(preset[name].strip() == value for name, value in keys.items())


@given(st.text("\"'ab =#", min_size=1).filter(lambda text: text == text.strip()))
def test_what_is_shown_reads_back(value):
    preset = parse_assignments([f"extra_args={value}"])
    assert parse_preset(format_preset(preset), "p.env") == ({"EXTRA_ARGS": value}, [])


@given(st.lists(st.tuples(st.sampled_from(sorted(KEYS)) | st.text(), st.text())))
def test_any_text_is_read_or_refused(lines):
    try:
        preset, _ = parse_preset("\n".join(map("=".join, lines)), "p.env")
    except InputError as error:
        assert str(error).startswith("p.env")
    else:
        assert not any(value_fault(name, value) for name, value in preset.items())


def test_too_many_keys_are_refused_rather_than_explained():
    with pytest.raises(InputError, match="over the limit of 256 keys"):
        parse_preset("".join(f"KEY{number}=1\n" for number in range(257)), "preset")
