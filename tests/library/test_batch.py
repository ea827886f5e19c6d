"""`stoker batch` on a real engine. The tiny model reads a token for each byte."""

import json
import random
import signal
import subprocess
import sys

import pytest

from tests.support.commands import STOKER, stoker
from tests.support.server import serving, wait_until


def chat(name, system="Be brief.", **body):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": f"{name}?"}]
    body = {"model": "gpt-4o", "messages": messages, "max_tokens": 4, **body}
    return {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body}


@pytest.fixture
def batch(tmp_path):
    class Batch:
        source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

        def write(self, lines):
            self.source.write_text("".join(f"{json.dumps(line)}\n" for line in lines))

        def words(self, model="tiny"):
            return ["batch", model, self.source, "--output", self.target]

        def results(self):
            return [json.loads(line) for line in self.target.read_bytes().splitlines()]

        def bodies(self):
            return {each["custom_id"]: each["response"]["body"] for each in self.results()}

    return Batch()


def cached(batch):
    return [b["usage"]["prompt_tokens_details"]["cached_tokens"] for b in batch.bodies().values()]


@pytest.mark.parametrize("prefixes", [1, pytest.param(2, marks=pytest.mark.full)])
def test_a_prefix_is_prefilled_once_for_all_slots(batch, models, prefixes):
    systems = [f"Rule {n}: " + "be very brief. " * 75 for n in range(prefixes)]
    batch.write(chat(f"q{n}", systems[n % prefixes], max_tokens=1) for n in range(8))
    assert "8 answered, 0 failed" in stoker(*batch.words(models["chat"].weights[0])).stderr
    assert min(cached(batch)) >= 300


@pytest.mark.full
def test_requests_are_ordered_by_their_prefixes(batch, joined):
    systems = [random.Random(n).randbytes(300).hex() for n in range(1, 9)]
    batch.write(chat(f"q{n}", systems[n % 8], max_tokens=1) for n in range(48))
    stoker(*batch.words())
    # Once each, and again where a slot that has run out of work helps another.
    assert sum(tokens < 600 for tokens in cached(batch)) <= 16


def test_bad_lines_get_errors_and_are_tried_again_once_corrected(batch, joined):
    lines = [chat("good"), chat("hot", temperature="hot"), chat("good"), {"custom_id": "bare"}]
    batch.write([*lines, "text", chat("streamed", stream=True)])
    result = stoker(*batch.words(), status=1)
    assert "2 answered, 4 failed" in result.stderr
    assert "Line 3 is not a valid request: an earlier line has the custom_id" in result.stderr
    outcomes = [(r["custom_id"], (r["response"] or {}).get("status_code")) for r in batch.results()]
    assert outcomes[:3] == [(None, None), ("bare", None), (None, None)]
    assert sorted(outcomes[3:]) == [("good", 200), ("hot", 400), ("streamed", 200)]
    answered = [each for each in batch.results() if not each["error"]]

    batch.write([chat("good"), chat("hot"), chat("streamed")])
    assert "1 answered, 2 kept from before, 0 failed" in stoker(*batch.words()).stderr
    assert batch.results()[:2] == answered
    assert len(batch.results()) == 3


def test_after_a_kill_only_what_is_missing_is_done(batch, joined):
    batch.write(chat(f"q{n}", max_tokens=40) for n in range(40))
    with subprocess.Popen([*STOKER, *batch.words()], stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: batch.target.exists() and batch.target.read_bytes().count(b"\n") > 1)
        process.kill()
    torn = batch.target.read_bytes()[:-30]
    batch.target.write_bytes(torn)
    kept = torn.count(b"\n")
    assert f"{40 - kept} answered, {kept} kept" in stoker(*batch.words()).stderr
    assert batch.target.read_bytes().startswith(torn.rpartition(b"\n")[0])
    assert sorted(r["custom_id"] for r in batch.results()) == sorted(f"q{n}" for n in range(40))


def all_slots_work(server):
    return all(slot["is_processing"] for slot in server.call("/slots?model=tiny").json)


@pytest.mark.full
def test_every_slot_works_until_ctrl_c(batch, joined):
    batch.write(chat(f"q{n}", max_tokens=-1) for n in range(8))  # This model never ends a reply.
    with subprocess.Popen([*STOKER, *batch.words()], stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: all_slots_work(joined), 60)
        finally:
            process.send_signal(signal.SIGINT)
    assert (process.returncode, batch.results()) == (130, [])


@pytest.mark.full
def test_a_lost_server_ends_the_batch_and_fails_no_line(batch, tiny_home):
    batch.write(chat(f"q{n}", max_tokens=-1) for n in range(8))
    with serving(env={"STOKER_HOME": tiny_home}) as server:
        command = [*STOKER, *batch.words(), "--host", server.url]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                wait_until(lambda: all_slots_work(server), 60)
            finally:
                server.process.kill()
            assert process.stderr.read().endswith("The same command goes on from here.\n")
    assert (process.returncode, batch.results()) == (1, [])


def test_embeddings_on_a_private_server(batch, tiny_home):
    texts = {"one": "a", "two": ["a", "b"]}
    batch.write(
        {"custom_id": name, "url": "/v1/embeddings", "body": {"input": text}}
        for name, text in texts.items()
    )
    stoker(*batch.words("vectors"), env={"STOKER_HOME": tiny_home})
    (one,), (first, second) = (batch.bodies()[name]["data"] for name in texts)
    assert one["embedding"] == pytest.approx(first["embedding"], abs=0.01)
    assert one["embedding"] != pytest.approx(second["embedding"], abs=0.01)


@pytest.mark.full
def test_the_benchmark_runs(tiny):
    sizes = ("--requests", "8", "--system-tokens", "100", "--rounds", "2")
    command = [sys.executable, "-m", "benchmarks.batch", tiny, *sizes]
    report = subprocess.check_output(command, text=True)
    assert report.count("128 tokens written") == 4
    assert "times as fast" in report
