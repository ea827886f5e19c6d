import gzip
import json

import pytest

from stoker.doctor.reading import read_log
from tests.support.commands import stoker
from tests.support.logs import SHARED_LOGS, needs_shared_logs

LOAD = """\
build: 6000 (abc1234) with cc
load_tensors: offloaded {}/33 layers to GPU
llama_perf_context_print: eval time = 100.00 ms / 9 runs ( 11.11 ms per token, {} tokens per second)
"""
GOOD, BAD = LOAD.format(33, 90.0), LOAD.format(11, 9.0)


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "good.log").write_text(GOOD)
    (tmp_path / "bad.log").write_text(BAD)
    (tmp_path / "letter.txt").write_text("Dear Ann,\n")
    return tmp_path


def test_a_fault_in_json(logs):
    output = stoker("doctor", "--json", "good.log", "bad.log", status=1, cwd=logs).stdout
    (found,) = json.loads(output)["findings"]
    assert (found["code"], found["severity"]) == ("partial-offload", "fault")
    assert found["evidence"] == [{"file": "bad.log", "line": 2, "text": BAD.split("\n")[1]}]
    assert "11 of 33" in found["summary"]
    assert found["fix"]


def test_standard_input():
    assert "Found no fault." in stoker("doctor", input=GOOD).stdout


def test_what_cannot_be_read(logs):
    assert "not a log" in stoker("doctor", "letter.txt", status=2, cwd=logs).stdout
    assert "Cannot read absent.log" in stoker("doctor", "absent.log", status=2, cwd=logs).stderr
    assert "two logs" in stoker("doctor", "--compare", "good.log", status=2, cwd=logs).stderr
    result = stoker("doctor", "--compare", "good.log", "letter.txt", status=2, cwd=logs)
    assert "letter.txt is not a log" in result.stderr


def test_standard_input_twice():
    assert "only once" in stoker("doctor", "--compare", "-", "-", input=GOOD, status=2).stderr


def test_a_file_that_is_no_log_is_named_among_others(logs):
    assert "letter.txt is not a log" in stoker("doctor", "good.log", "letter.txt", cwd=logs).stderr


def test_a_log_cannot_command_the_terminal():
    text = "unknown model architecture: 'x' \x1b]0;title\x07 \x9b2J \u202e"
    output = stoker("doctor", "-", input=text, status=1).stdout
    assert "unknown-architecture" in output
    assert not set(output) & set("\x1b\x07\x9b\u202e")


@pytest.mark.parametrize(
    "data",
    [
        *(BAD.replace("\n", "\r\n").encode(name) for name in ("utf-16", "utf-16-be", "utf-8-sig")),
        gzip.compress(BAD.encode()),
        b"\xff\x81 " + BAD.encode(),
        b"-" * 600 + BAD[:30].encode() + BAD[30:].encode("utf-16-le"),
        b"x" * 5_000_000 + BAD.encode(),
        BAD[:30].encode() + bytes(100_000) + BAD[30:].encode(),
    ],
    ids=["utf-16", "no mark", "utf-8 mark", "gzip", "stray", "appended", "long line", "hole"],
)
def test_a_file_as_people_save_it(tmp_path, data):
    (tmp_path / "log").write_bytes(data)
    (run,) = read_log(str(tmp_path / "log"))
    assert (run.layers.value, run.layers.evidence.line) == ((11, 33), 2)


def test_carriage_returns_part_messages_but_are_not_counted_as_lines(tmp_path):
    (tmp_path / "log").write_bytes(BAD.replace("\n", "\r").encode())
    (run,) = read_log(str(tmp_path / "log"))
    assert (run.layers.evidence.text, run.layers.evidence.line) == (BAD.split("\n")[1], 1)


def compared(before, after, status):
    return json.loads(stoker("doctor", "--json", "--compare", before, after, status=status).stdout)


def explaining(comparison):
    return {c["fact"]: (c["before"], c["after"]) for c in comparison["changes"] if c["explains"]}


def test_a_comparison_in_both_directions(logs):
    worse = compared(logs / "good.log", logs / "bad.log", status=1)
    assert "10.0 times slower" in worse["summary"]
    assert explaining(worse) == {"Layers": ("33 of 33 on the GPU", "11 of 33 on the GPU")}
    better = compared(logs / "bad.log", logs / "good.log", status=0)
    assert "10.0 times faster. The first run had partial-offload" in better["summary"]


def test_a_comparison_with_no_fault_names_the_likeliest_change(logs):
    (logs / "newer.log").write_text(LOAD.format(33, 45.0).replace("6000", "6100"))
    output = stoker("doctor", "--compare", "good.log", "newer.log", cwd=logs).stdout
    assert "* Engine llama.cpp b6000 -> llama.cpp b6100" in " ".join(output.split())


@needs_shared_logs
@pytest.mark.parametrize(
    ("before", "after", "code", "change"),
    [
        ("ollama-upgrade-before", "ollama-upgrade-after-2", "graph-splits", ("2", "86")),
        ("llama-bench-gpu", "llama-bench-fallback", "driver-too-old", ("the GPU", "the CPU")),
    ],
)
def test_the_sample_comparisons(before, after, code, change):
    comparison = compared(SHARED_LOGS / f"{before}.log", SHARED_LOGS / f"{after}.log", status=1)
    assert comparison["findings"][0]["code"] == code
    assert list(explaining(comparison).values()) == [change]


def test_a_long_file_with_carriage_returns_keeps_its_middle(tmp_path):
    chatter = "print_info: n_embd = 4096\r" * 100_000
    text = f"\n{chatter}offloaded 9/33 layers to GPU\r{chatter}\r\nllama_context: n_ctx = 512"
    (tmp_path / "log").write_bytes(text.encode())
    (run,) = read_log(str(tmp_path / "log"))
    assert (run.layers.evidence.line, run.context.evidence.line) == (2, 3)
