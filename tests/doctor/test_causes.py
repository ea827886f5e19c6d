import inspect
import json
import random
import re
import string
import uuid

import pytest

from stoker.doctor import reading
from stoker.doctor.diagnosis import diagnose_text
from stoker.doctor.findings import ADVICE
from stoker.doctor.reading import IdFinder, form_of
from tests.support.logs import SHARED_LOGS, codes_in, needs_shared_logs, shared_index, written_cases

FAULTS = list(written_cases("faults.txt"))
CASES = [*FAULTS, *written_cases("healthy.txt")]
WRAPPERS = {
    "compose": lambda line: f"ollama-1  | {line}",
    "docker": lambda line: json.dumps({"log": f"{line}\n", "stream": "stderr"}),
    "journal json": lambda line: json.dumps({"_PID": "7", "MESSAGE": line}),
    "colour": lambda line: f"\x1b[1;31m{line}\x1b[0m",
    "quotation": lambda line: f"> {line}",
    "web page": lambda line: line.replace('"', "&quot;").replace(" ", "\xa0").replace("_", "\\_"),
    "windows": lambda line: f"{line}\r",
    "double spaced": lambda line: f"{line}\n",
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_written_log_shows_its_causes_and_no_others(case):
    diagnosis = diagnose_text(case.text, "test.log")
    assert {finding.code for finding in diagnosis.findings} == case.codes
    assert diagnosis.verdict != "not-a-log"
    lines = case.text.split("\n")
    for finding in diagnosis.findings:
        assert finding.evidence
        for quote in finding.evidence:
            assert quote.text in lines[quote.line - 1] or "{" in lines[quote.line - 1]


def test_every_cause_has_a_written_log():
    assert set().union(*(case.codes for case in FAULTS)) == set(ADVICE)


def test_every_handler_takes_the_groups_of_its_patterns():
    for pattern, handler in reading.all_patterns():
        compiled = re.compile(pattern)
        unnamed = [""] * (compiled.groups - len(compiled.groupindex))
        assert not (unnamed and compiled.groupindex), pattern
        inspect.signature(handler).bind("log", *unnamed, **compiled.groupindex)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_what_is_around_the_lines_changes_nothing(wrapper):
    wrap = WRAPPERS[wrapper]
    found = {c.name: codes_in("\n".join(map(wrap, c.text.split("\n")))) for c in CASES}
    assert found == {case.name: case.codes for case in CASES}


@needs_shared_logs
@pytest.mark.parametrize("wrapper", [None, *WRAPPERS])
def test_the_sample_logs(wrapper):
    wrong = {}
    for sample in shared_index():
        lines = (SHARED_LOGS / sample["file"]).read_text("utf-8").split("\n")
        codes = codes_in("\n".join(map(WRAPPERS.get(wrapper, str), lines)))
        if not set(sample["causes"]) <= codes <= {*sample["causes"], *sample["also_true"]}:
            wrong[sample["file"]] = codes
    assert wrong == {}


@needs_shared_logs
@pytest.mark.parametrize("name", ["ollama-cpu-laptop.log", "ollama-upgrade-before.log"])
def test_a_healthy_log_is_healthy_wherever_it_is_cut(name):
    lines = (SHARED_LOGS / name).read_text("utf-8").split("\n")
    for at in range(0, len(lines), 5):
        assert codes_in("\n".join(lines[:at])) == codes_in("\n".join(lines[at:])) == set(), at
    for width in range(40, 260, 7):
        cut = (line if len(line) <= width else f"{line[:width]}>" for line in lines)
        assert codes_in("\n".join(cut)) == set(), width


def test_symptoms_are_folded_under_their_cause():
    text = """\
ggml_cuda_init: failed to initialize CUDA: system has unsupported display driver / cuda driver
warning: not compiled with GPU offload support
load_tensors: offloaded 29/29 layers to GPU
load_tensors:   CPU_Mapped model buffer size =  1918.35 MiB
main: model loaded
"""
    (cause,) = diagnose_text(text, "test.log").findings
    assert cause.code == "driver-library-mismatch"
    assert [symptom.code for symptom in cause.symptoms] == ["gpu-backend-missing", "cpu-fallback"]
    assert "says that the GPU has 29 layers" in cause.symptoms[1].summary


def test_a_failure_of_unknown_cause_is_not_called_healthy():
    diagnosis = diagnose_text("main: model loaded\nSegmentation fault (core dumped)\n", "test.log")
    assert diagnosis.verdict == "inconclusive"
    assert [quote.line for quote in diagnosis.unexplained] == [2]
    assert any("dmesg" in advice for advice in diagnosis.collect)


@pytest.mark.parametrize(
    "text", ["", "Dear Ann,\nError: the cake is in the oven.\n", '{"a": 1}', "GET / 200 arm64\n"]
)
def test_other_text_is_not_a_log(text):
    assert diagnose_text(text, "test.log").verdict == "not-a-log"


def test_a_size_whose_unit_is_damaged_gets_an_answer():
    text = 'sched.go:1 runner.size="9 iB" runner.vram="4 iB"'
    assert codes_in(text) == {"partial-offload"}


def test_a_virtual_gpu_is_asked_for_its_licence():
    text = "Device 0: NVIDIA A16-8Q, compute capability 8.6\nllama runner started in 290 seconds\n"
    assert "grep License" in diagnose_text(text, "test.log").collect[0]
    assert diagnose_text(f"{text}License Status : Licensed", "test.log").collect == ()


def test_an_early_fault_outlives_thousands_of_later_runs():
    load = "llama.cpp: loading model from m.gguf\nllm_load_tensors: offloaded {}/33 layers to GPU\n"
    text = load.format(33) * 1000 + load.format(9) + load.format(33) * 1000
    (found,) = diagnose_text(text, "test.log").findings
    assert (found.code, found.evidence[0].line) == ("partial-offload", 2002)


def test_lines_that_differ_in_an_id_share_a_form():
    assert len({form_of(f"request {uuid.UUID(int=7**n)} done") for n in range(45)}) == 1


def with_ids(lines):
    letters = random.Random(1)
    return [f"[{''.join(letters.choices(string.ascii_letters, k=12))}] {line}" for line in lines]


def test_ids_of_any_letters_are_learnt_and_words_are_not():
    ids, lines = IdFinder(), with_ids(["the model is ready", "the model is wrong"] * 50)
    for line in lines:
        ids.study(line)
    assert len(set(map(form_of, lines))) == 100
    assert len(set(map(ids.form_of, lines))) == 2


@needs_shared_logs
def test_finding_ids_changes_no_fact(monkeypatch):
    text = "".join(path.read_text("utf-8") for path in sorted(SHARED_LOGS.glob("ollama-*.log")))
    lines = with_ids(text.split("\n") * 18)
    monkeypatch.setattr(reading, "_REMEMBERED_FORMS", len(lines))
    exact = reading.read_runs(lines, "test.log")
    monkeypatch.setattr(reading, "_REMEMBERED_FORMS", 2000)
    assert reading.read_runs(lines, "test.log") == exact


@pytest.mark.parametrize("earlier", ["0xc0000005", "0xe06d7363"])
def test_an_exit_code_is_not_taken_for_an_id(earlier):
    line = "llama runner process has terminated: exit status {}\n"
    assert codes_in(line.format(earlier) + line.format("0xc000001d")) == {"illegal-instruction"}
