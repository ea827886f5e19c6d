"""What is kept out of stoker's log and the engine's."""

import json
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.cli.logs import JsonFormatter, TextFormatter
from stoker.engine.log import EngineLog
from tests.support.server import wait_until

BEFORE = b"0.01.000.001 I slot launch_slot_: id  0 | task 4 | processing task\n"
AFTER = [
    b"0.01.000.009 I slot release: id  0 | task 4 | stop processing\n",
    b"srv  update_slots: all slots are idle\n",
    b"/src/ggml.c:12: GGML_ASSERT(n > 0) failed\n",
]
QUOTING = [
    b'W srv operator(): got exception: {"error":{"code":500,"message":"Failed to parse: xyzzy"}}\n',
    b"E srv    send_error: task id = 4, error: Failed to parse input at pos 3: a\nxyzzy\n",
    b"W common_chat_peg_parse: unparsed peg-native output: Dear\n\nxyzzy\n",
    b'parse: error parsing grammar: expecting ) at xyzzy\n\nroot ::= "xyzzy\n',
    b"  what():  Unexpected empty grammar stack after accepting piece: xyzzy\n",
]
HARMLESS = [
    b"E srv send_error: task id = 4, error: Context size has been exceeded.\n",
    b"E slot x: got exception: vk::Device::waitForFences: ErrorDeviceLost\n",
    b"E CUDA error: out of memory\n  current device: 0\n",
]


def record(message, name="stoker", **more):
    return logging.makeLogRecord({"name": name, "levelname": "INFO", "msg": message, **more})


@given(st.text(st.sampled_from('\n\r\x0b\x0c\x1b\x1c\x85\u2028\u2029\ud800 a="')))
def test_no_text_starts_a_line_or_adds_a_field(text):
    _, *others = TextFormatter().format(record(text)).encode().decode().splitlines()
    assert all(line.startswith("  | ") for line in others)
    named = record("request", fields={"model": text})
    value = TextFormatter().format(named).partition(" model=")[2]
    assert value == text == "a" * len(text) or json.loads(value) == text
    (line,) = JsonFormatter().format(named).splitlines()
    assert json.loads(line)["model"] == text


@pytest.mark.parametrize("formatter", [TextFormatter(), JsonFormatter()])
def test_an_exception_is_logged_with_its_place_and_without_its_text(formatter):
    prompt = "xyzzy"
    with pytest.raises(ValueError) as caught:
        int(prompt)
    info = caught.type, caught.value, caught.tb
    line = formatter.format(record(f"Never retrieved\nfuture: {prompt}", "asyncio", exc_info=info))
    assert "int(prompt)" in line and "ValueError" in line and prompt not in line


def masked_as_written(folder, *pieces):
    log = EngineLog(folder)
    output = log.open(["llama-server"])
    log.mark_loaded()
    for piece in pieces:
        output.write(piece)
        log.flush()
        assert b"xy" not in log.path.read_bytes()  # As a kill would leave it.
    log.close()
    return log.path.read_bytes().removeprefix(b"llama-server\n")


@pytest.mark.parametrize("quoting", QUOTING)
@pytest.mark.parametrize("after", AFTER)
def test_a_quotation_is_masked_and_what_follows_is_kept(tmp_path, quoting, after):
    kept = masked_as_written(tmp_path, BEFORE + quoting + after)
    assert b"xyzzy" not in kept
    assert kept.startswith(BEFORE + quoting[:25]) and kept.endswith(b"*\n" + after)


@pytest.mark.parametrize("quoting", QUOTING)
def test_a_quotation_is_masked_wherever_the_writing_pauses(tmp_path, quoting):
    for cut in range(len(quoting)):
        kept = masked_as_written(tmp_path / str(cut), quoting[:cut], quoting[cut:] + AFTER[0])
        assert b"xy" not in kept and b"zy" not in kept and kept.endswith(AFTER[0])


@pytest.mark.parametrize("line", HARMLESS)
def test_the_engines_own_errors_are_kept(tmp_path, line):
    assert masked_as_written(tmp_path, line) == line


def test_the_last_words_of_a_crash_are_kept_without_an_end_of_line(tmp_path):
    assert masked_as_written(tmp_path, HARMLESS[0].strip()) == HARMLESS[0]
    assert b"xyzzy" not in masked_as_written(tmp_path, QUOTING[-1].strip())


def test_a_log_that_grows_too_large_keeps_its_start_and_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.engine.log._LARGEST_LOG", 1000)
    kept = masked_as_written(tmp_path, *[BEFORE] * 50, AFTER[0])
    assert len(kept) < 1200 and kept.startswith(BEFORE) and kept.endswith(AFTER[0])


def test_lines_are_gathered_until_asked_for_or_until_they_nearly_fill_the_pipe(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("stoker.engine.log.GATHER_SECONDS", 3600)
    log = EngineLog(tmp_path)
    output = log.open(["llama-server"])
    log.mark_loaded()
    output.write(BEFORE)
    log.flush()
    assert log.path.read_bytes().endswith(BEFORE)
    output.write(BEFORE * 230)
    log.flush()
    output.write(AFTER[0])
    wait_until(lambda: log.path.read_bytes().endswith(AFTER[0]))
    log.close()
