"""Word wrapping, the rows of --verbose, and parameters as they are typed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from stoker.cli.run.display import WordWrapper, show_speeds
from stoker.cli.run.inputs import read_parameter
from stoker.cli.run.repl import next_words
from stoker.client.http import Summary
from stoker.errors import InputError


def wrapped(pieces, columns=10):
    wrapper = WordWrapper(lambda: columns)
    return "".join(map(wrapper.feed, pieces)) + wrapper.flush()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("one two three four", "one two\nthree four"),
        ("def f():\n    pass\n\nok", "def f():\n    pass\n\nok"),
        ("a\tbcd", "a\nbcd"),
        ("天地玄黄宇宙。洪荒", "天地玄黄宇\n宙。洪荒"),
        ("at https://example.com/a/long/path ok", "at\nhttps://example.com/a/long/path\nok"),
    ],
)
def test_lines_break_between_words_however_the_text_arrives(text, shown):
    assert wrapped([text]) == wrapped(text) == shown


@given(st.lists(st.sampled_from(["a", "word", "é", "字", " ", "\n"])))
def test_wrapping_loses_no_word_and_only_a_long_word_overflows(pieces):
    text = wrapped(pieces)
    assert "".join(text.split()) == "".join("".join(pieces).split())
    assert all(cell_len(line.rstrip()) <= 10 or len(line.split()) < 2 for line in text.split("\n"))


def test_the_prefill_speed_leaves_out_cached_tokens(capsys):
    counts = {"prompt_eval_count": 110, "prompt_eval_duration": 50_000_000}
    timed = {"total_duration": 61_250_000_000, "eval_count": 3, "eval_duration": 1_500_000_000}
    show_speeds(Summary(**counts, **timed, prompt_eval_cached_count=100), loading=0.0005)
    assert capsys.readouterr().err.splitlines() == [
        "total duration:       1m1.2505s",
        "load duration:        500µs",
        "prompt eval count:    110 token(s)",
        "prompt eval cached:   100 token(s)",
        "prompt eval duration: 50ms",
        "prompt eval rate:     200.00 tokens/s",
        "eval count:           3 token(s)",
        "eval duration:        1.5s",
        "eval rate:            2.00 tokens/s",
    ]
    show_speeds(Summary(**counts), loading=0)
    assert "rate" not in capsys.readouterr().err


def test_completion_offers_the_next_word():
    assert {"/bye", "/help", "/list", "/set"} < set(next_words([]))
    assert next_words(["/?"]) == ["set", "shortcuts", "show"]
    assert "num_ctx" in next_words(["/set", "parameter"])
    assert next_words(["/set", "system"]) == []


@pytest.mark.parametrize(
    ("name", "words", "options", "warning"),
    [
        ("Temperature", ["0.5"], {"temperature": 0.5}, None),
        ("max-tokens", ["-2"], {"num_predict": -2}, None),
        ("use_mmap", ["False"], {"use_mmap": False}, None),
        ("stop", ["a", "", "b c"], {"stop": ("a", "b c")}, None),
        ("top_p", ["40"], {"top_p": 40}, "outside its range"),
        ("mirostat", ["1"], {}, "Ollama has retired it"),
    ],
)
def test_a_typed_parameter(name, words, options, warning, capsys):
    assert read_parameter(name, words) == options
    said = capsys.readouterr().err
    assert (said.startswith("Warning:") and warning in said) if warning else not said


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("numctx", "1", "Did you mean num_ctx"),
        ("temperature", "nan", "a number"),
        ("seed", "1.5", "a whole number"),
        ("seed", "9" * 400, "a whole number"),
        ("num_ctx", "-4", "outside its range"),
    ],
)
def test_a_bad_parameter_is_refused(name, value, message):
    with pytest.raises(InputError, match=message):
        read_parameter(name, [value])
