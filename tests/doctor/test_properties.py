import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.doctor import reading
from stoker.doctor.diagnosis import compare, diagnose_text
from stoker.doctor.reading import read_runs
from tests.support.logs import codes_in, written_cases

CASES = [*written_cases("faults.txt"), *written_cases("healthy.txt")]
LINES = sorted({line for case in CASES for line in case.text.split("\n")})
PREFIXES = ["> ", "ollama-1  | ", "2025-01-02T10:00:00.123456789Z ", "pc ollama[7]: ", "    "]
CHATTER = [
    '[GIN] 2025/01/02 - 10:00:00 | 200 |  25.1µs |  127.0.0.1 | GET      "/api/tags"',
    "print_info: n_embd           = 4096",
    "```",
    "",
]

quick = settings(max_examples=150)
cases = st.sampled_from(CASES)
mixtures = st.lists(st.sampled_from(LINES), max_size=30)


@quick
@given(
    st.lists(st.tuples(st.sampled_from(LINES), st.integers(0, 300)), max_size=30),
    st.sampled_from(["0", "9" * 400, "-1", "", "٣"]),
)
def test_any_mixture_of_damaged_lines_gets_an_answer(cut_lines, number):
    text = "\n".join(line[:end].replace("1", number) for line, end in cut_lines)
    diagnosis = diagnose_text(text, "test.log")
    assert diagnosis.summary
    assert all(0 < q.line <= len(cut_lines) for f in diagnosis.findings for q in f.evidence)


@quick
@given(
    st.lists(st.text(max_size=20) | st.sampled_from([*LINES, '{"log":', "\\", "&#"]), max_size=8)
)
def test_any_text_gets_an_answer(parts):
    assert diagnose_text("".join(parts), "test.log").summary


@quick
@given(mixtures)
def test_a_finding_quotes_the_line_that_it_numbers(lines):
    for finding in diagnose_text("\n".join(lines), "test.log").findings:
        assert finding.evidence
        for quote in finding.evidence:
            assert quote.text in lines[quote.line - 1] or "{" in lines[quote.line - 1]


@quick
@given(mixtures, st.randoms(use_true_random=False))
def test_remembering_the_forms_of_lines_changes_nothing(lines, random):
    def renumbered(line):
        return re.sub(r"\d", lambda digit: random.choice([digit[0], "0", "5"]), line)

    lines = [*map(renumbered, lines), *lines]
    remembered = read_runs(lines, "test.log")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading._Reader, "_remember", lambda *_: None)
        assert read_runs(lines, "test.log") == remembered


@quick
@given(cases, st.sampled_from(PREFIXES), st.booleans(), st.booleans())
def test_wrappers_can_be_stacked(case, prefix, is_coloured, is_json):
    def wrapped(line):
        line = prefix + (f"\x1b[33m{line}\x1b[0m" if is_coloured else line)
        return json.dumps({"log": f"{line}\r\n"}) if is_json else line

    if prefix[0].isdigit() and re.search(r"time=|^\d+\.\d\d\.", case.text):
        prefix = ""  # One time stamp on every line would stop the log's clock.
    assert codes_in("\n".join(map(wrapped, case.text.split("\n")))) == case.codes


@quick
@given(cases, st.lists(st.sampled_from(CHATTER)), st.lists(st.sampled_from(CHATTER)))
def test_chatter_around_a_log_changes_nothing(case, before, after):
    assert codes_in("\n".join([*before, case.text, *after])) == case.codes


@quick
@given(mixtures)
def test_a_log_does_not_differ_from_itself(lines):
    assert compare(read_runs(lines, "a.log"), read_runs(lines, "b.log")).changes == ()
