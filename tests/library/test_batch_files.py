"""A batch's input and output, as people and crashes leave them."""

import json

import pytest

from stoker.batch import BatchResponse, open_batch
from stoker.errors import InputError, StokerError
from stoker.settings import load_settings

TEXTS = {"a": "café", "b": "one\u2028line"}


def requests(texts=TEXTS):
    lines = (
        {"custom_id": name, "url": "/v1/embeddings", "body": {"input": text}}
        for name, text in texts.items()
    )
    return "".join(f"{json.dumps(line, ensure_ascii=False)}\n" for line in lines)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in.jsonl").write_bytes(requests().encode())
    return tmp_path / "in.jsonl"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


def answer_all(source, target, model="m"):
    """Returns the inputs that had no answer."""
    with open_batch(source, target, model, load_settings().paths) as files:
        for job in files.jobs:
            files.finish(job, BatchResponse(200, "", files.body(job)))
        return {job.custom_id: files.body(job)["input"] for job in files.jobs}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\n \n\n"])
def test_both_files_are_read_however_they_were_saved(source, target, encoding, newline):
    source.write_bytes(requests().replace("\n", newline).encode(encoding))
    assert answer_all(source, target) == TEXTS
    written = target.read_bytes()
    target.write_bytes(written.decode().replace("\n", newline).encode(encoding))
    assert answer_all(source, target) == {}
    assert target.read_bytes() == written


def test_a_line_in_another_encoding_fails_alone(source, target):
    source.write_bytes(requests({"a": "café", "b": "tea"}).encode("cp1252"))
    assert answer_all(source, target) == {"b": "tea"}
    assert "Line 1 is not a valid request: it is not UTF-8" in target.read_text()


def test_an_output_may_be_torn_at_any_byte(source, target, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    answer_all(source, target)
    whole = target.read_bytes()
    for end in range(len(whole)):
        target.write_bytes(whole[:end] + b"\0" * 64 * (end > 4 and end % 2))
        answer_all(source, target)
        assert target.read_bytes() == whole


@pytest.mark.parametrize(("texts", "model"), [(TEXTS | {"b": "edited"}, "m"), (TEXTS, "other")])
def test_answers_to_other_requests_are_not_taken_for_these(source, target, texts, model):
    answer_all(source, target)
    written = target.read_bytes()
    source.write_bytes(requests(texts).encode())
    with pytest.raises(InputError, match="another model or request"):
        answer_all(source, target, model)
    assert target.read_bytes() == written


@pytest.mark.parametrize("content", ["My notes\n", requests(), '{\n  "a": 1\n}\n'])
def test_another_file_is_never_overwritten(source, target, content):
    target.write_bytes(content.encode())
    with pytest.raises(InputError, match="not a result"):
        answer_all(source, target)
    with pytest.raises(InputError, match="a file of their own"):
        answer_all(source, source)
    assert (target.read_bytes(), source.read_bytes()) == (content.encode(), requests().encode())
    assert not list(target.parent.glob("*.tmp"))


def test_two_batches_cannot_share_an_output(source, target):
    with (
        open_batch(source, target, "m", load_settings().paths),
        pytest.raises(StokerError, match="Another batch"),
    ):
        answer_all(source, target)


def test_an_empty_input_is_an_error(source, target):
    source.write_text("\n")
    with pytest.raises(InputError, match="holds no request"):
        answer_all(source, target)
