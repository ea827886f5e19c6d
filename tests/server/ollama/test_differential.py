"""The same requests to Ollama and to stoker. The quick test uses a recording of Ollama's side."""

import hashlib
import json
import math
import re
from pathlib import Path

import pytest

from tests.server.ollama.differences import DIFFERENCES
from tests.support.exchanges import exchange
from tests.support.ollama import real_ollama
from tests.support.ollama_cases import CASES, LONG_TEXT, ORIGINS, create_derived
from tests.support.server import serving

RECORDING = Path(__file__).with_name("ollama-0.24.jsonl")
DOCUMENT = Path(__file__).parents[3] / "docs/from-ollama.md"


def forms_from(server):
    return {name: exchange(server.url, case) for name, case in CASES.items()}


def recorded():
    return dict(map(json.loads, RECORDING.read_text().splitlines()))


def faults(theirs, ours):
    """Each difference that is not listed, and each listed one that does not occur."""
    differing = {
        (case, aspect)
        for case in CASES
        for aspect in theirs[case].keys() | ours[case].keys()
        if theirs[case].get(aspect) != ours[case].get(aspect)
    }
    found, unlisted = [], set(differing)
    for name, (cases, patterns) in DIFFERENCES.items():
        for case, pattern in ((case, pattern) for case in cases for pattern in patterns):
            covered = {(c, a) for c, a in differing if c == case and re.fullmatch(pattern, a)}
            unlisted -= covered
            found += [] if covered else [f"{case}: {pattern} no longer differs ({name})"]
    return found + [
        f"{case}: {aspect}: Ollama {theirs[case].get(aspect)}, stoker {ours[case].get(aspect)}"
        for case, aspect in sorted(unlisted)
    ]


def test_stoker_answers_as_ollama_was_recorded_to(server):
    found = faults(recorded(), forms_from(server))
    assert not found, "\n".join(found)


def test_the_manual_lists_exactly_the_intended_differences():
    section = DOCUMENT.read_text().partition("### In replies")[2].partition("\n#")[0]
    assert set(re.findall(r"^\| \*\*(.+?)\*\* \|", section, re.MULTILINE)) == set(DIFFERENCES)


@pytest.fixture(scope="module")
def pair(models, tmp_path_factory):
    """Ollama, and stoker with no models but those in the store that Ollama wrote."""
    store = tmp_path_factory.mktemp("ollama-store")
    shared = {"OLLAMA_ORIGINS": ORIGINS, "OLLAMA_CONTEXT_LENGTH": 2048}
    with real_ollama(store, **shared) as theirs:
        for name in ("chat", "embed"):
            weights = models[name].weights[0].read_bytes()
            digest = f"sha256:{hashlib.sha256(weights).hexdigest()}"
            assert theirs.call(f"/api/blobs/{digest}", weights).status == 201
            body = {"model": name, "files": {"model.gguf": digest}, "stream": False}
            assert theirs.call("/api/create", body).status == 200
        create_derived(theirs)
        home = tmp_path_factory.mktemp("stoker")
        with serving(env={"STOKER_HOME": home, "OLLAMA_MODELS": store, **shared}) as ours:
            yield theirs, ours


@pytest.mark.full
def test_stoker_answers_as_ollama_does(pair, tmp_path):
    ours = forms_from(pair[1])  # First, since Ollama's turn adds to the store.
    theirs = forms_from(pair[0])
    fresh = tmp_path / RECORDING.name
    fresh.write_text("".join(json.dumps(item) + "\n" for item in theirs.items()))
    assert theirs == recorded(), f"The recording is stale. Copy {fresh} over it."
    # A model that is made from one of Ollama's gets its own copy of the files, with progress.
    assert faults(theirs, ours) == [
        f"create streamed: earlier lines: {field}: Ollama None, stoker number"
        for field in ("completed", "total")
    ]


@pytest.mark.full
@pytest.mark.parametrize("model", ["embed", "plain"])
def test_vectors_are_ollamas(pair, model):
    texts = ["A cat sleeps.", "Size, 大小 and 42!", f"The start. {LONG_TEXT} The end."]
    for path, fields, key in (
        (
            "/api/embed",
            {"input": texts if model == "embed" else texts[:2], "truncate": True},
            "embeddings",
        ),
        ("/api/embed", {"input": texts[:1], "dimensions": 16}, "embeddings"),
        ("/api/embeddings", {"prompt": texts[0]}, "embedding"),
    ):
        theirs, ours = (each.call(path, {"model": model, **fields}).json[key] for each in pair)
        vectors = zip(theirs, ours, strict=True) if key == "embeddings" else [(theirs, ours)]
        for their_vector, our_vector in vectors:
            assert math.dist(their_vector, our_vector) < 0.05 * math.hypot(*their_vector), fields


@pytest.mark.full
def test_a_context_and_a_greedy_reply_are_ollamas(pair):
    options = {"temperature": 0, "num_predict": 6, "repeat_penalty": 1}
    body = {"model": "pirate", "prompt": "Name a colour.", "options": options, "stream": False}
    theirs, ours = (each.call("/api/generate", body).json for each in pair)
    assert (ours["response"], ours["context"]) == (theirs["response"], theirs["context"])


@pytest.mark.full
def test_models_in_ollamas_store_tokenize_and_rerank(pair):
    stoker = pair[1]
    for model in ("embed", "plain"):
        tokens = stoker.call("/api/tokenize", {"model": model, "content": "cat"}).json["tokens"]
        text = stoker.call("/api/detokenize", {"model": model, "tokens": tokens}).json["content"]
        assert text.strip() == "cat"
        body = {"model": model, "query": "Which fruit is yellow?"}
        reply = stoker.call("/api/rerank", body | {"documents": ["Cats nap.", "A yellow banana."]})
        assert reply.json["results"][0]["index"] == 1
