import math
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import converted
from tests.support.server import serving, wait_until

DOCUMENTS = ["Bananas are yellow.", "Paris is the capital of France.", "Cats sleep a lot."]


def similarity(first, second):
    return sum(a * b for a, b in zip(first, second, strict=True))


@pytest.fixture
def embed(server, openai_for):
    def embed(texts, running=server, model="embed", **fields):
        reply = openai_for(running).embeddings.create(model=model, input=texts, **fields)
        return [item.embedding for item in reply.data]

    return embed


def test_like_texts_are_close(embed):
    cat, kitten, tax = embed(["A cat sleeps.", "The kitten is napping.", "Tax law changed."])
    assert len(cat) == 384
    assert similarity(cat, kitten) > similarity(cat, tax) + 0.3


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_dimensions_cut_and_normalise(embed, encoding):
    (whole,), (short,) = embed("A cat."), embed("A cat.", dimensions=32, encoding_format=encoding)
    assert short == pytest.approx([v / math.hypot(*whole[:32]) for v in whole[:32]], abs=1e-5)
    with pytest.raises(openai.BadRequestError, match="384"):
        embed("A cat.", dimensions=385)


def test_any_input_that_fits_the_model_is_embedded_whatever_the_batch(embed, engine_env):
    with serving("-m", "embed", "-ub", 64, "-b", 64, env=engine_env) as small_batch:
        assert len(embed(["short", "word " * 510], small_batch)) == 2
        assert "-ub was raised from 64 to 512" in small_batch.log


def test_the_input_that_may_not_be_split_is_named(embed):
    with pytest.raises(openai.BadRequestError, match=r"`input\[1\]` has 513 tokens.*512") as error:
        embed(["short", "word " * 511, "short"], extra_body={"truncate": False})
    assert error.value.param == "input[1]"


@pytest.mark.parametrize(
    ("path", "field", "vector_of"),
    [
        ("/v1/embeddings", "input", lambda reply: reply["data"][0]["embedding"]),
        ("/embedding", "content", lambda reply: reply[0]["embedding"][0]),
        ("/api/embed", "input", lambda reply: reply["embeddings"][0]),
        ("/api/embeddings", "prompt", lambda reply: reply["embedding"]),
    ],
    ids=["openai", "native", "ollama", "older"],
)
def test_a_long_input_is_the_mean_of_its_windows(server, path, field, vector_of):
    def vector(text, **fields):
        body = {"model": "embed", field: text, "options": {"num_ctx": 32}, **fields}
        reply = server.call(path, body)
        assert bool(reply.headers["X-Stoker-Truncated"]) == ("truncate" in fields)
        return vector_of(reply.json)

    cats, taxes = "cat " * 30, "tax " * 30
    mean = [(a + b) / 2 for a, b in zip(vector(cats), vector(taxes), strict=True)]
    expected = [value / math.hypot(*mean) for value in mean]
    assert vector(cats + taxes) == pytest.approx(expected, abs=2e-3)
    assert vector(cats + taxes, truncate=True) == pytest.approx(vector(cats), abs=2e-3)


@pytest.mark.parametrize(
    ("norm", "size", "expected"),
    [(0, lambda v: max(map(abs, v)), 32760), (1, lambda v: sum(map(abs, v)), 1)],
)
def test_windows_are_normalised_as_asked(embed, norm, size, expected):
    (vector,) = embed("cat tax law " * 20, extra_body={"embd_normalize": norm, "num_ctx": 32})
    assert size(vector) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("encoding", "kind"), [("", list), ("FLOAT", list), ("BASE64", str)])
def test_an_encoding_is_taken_in_any_spelling(server, encoding, kind):
    body = {"model": "embed", "input": "A cat.", "encoding_format": encoding}
    assert isinstance(server.call("/v1/embeddings", body).json["data"][0]["embedding"], kind)
    assert server.call("/v1/embeddings", body | {"encoding_format": "int8"}).status == 400


def test_empty_batches_have_empty_replies(server):
    assert server.call("/v1/embeddings", {"model": "embed", "input": []}).json["data"] == []
    body = {"model": "rerank", "query": "Where?", "documents": []}
    assert server.call("/rerank", body).json["results"] == []


def test_a_rerank_field_that_nothing_reads_is_named(server):
    body = {"model": "rerank", "query": "Where?", "documents": ["Here"], "rank_fields": ["a"]}
    assert server.call("/rerank", body).headers["X-Stoker-Ignored"] == "rank_fields"


@pytest.mark.parametrize(("path", "model"), [("/v1/embeddings", "embed"), ("/rerank", "rerank")])
def test_a_small_request_goes_between_the_pieces_of_a_batch(server, path, model):
    def send(texts):
        given = {"input": texts} if model == "embed" else {"query": "Cats?", "documents": texts}
        return server.call(path, {"model": model, **given})

    def tokens_read():
        series = rf'stoker_prompt_tokens_total{{[^}}]*"{model}:latest"[^}}]*}} (\d+)'
        return re.search(series, server.call("/metrics").text)[1]

    send(["A cat."])
    before = tokens_read()
    with ThreadPoolExecutor() as threads:
        batch = threads.submit(send, [f"Cat {number}." for number in range(400)])
        wait_until(lambda: tokens_read() != before)
        assert (send(["A cat."]).status, batch.done()) == (200, False)
    reply = batch.result().json
    assert sorted(item["index"] for item in reply.get("data") or reply["results"]) == [*range(400)]


@pytest.mark.parametrize("model", ["chat", "rerank"])
def test_other_kinds_of_model_do_not_embed(embed, model):
    with pytest.raises(openai.BadRequestError, match=f"{model} is (not )?a model for"):
        embed("A cat.", model=model)


def test_documents_as_objects(server):
    body = {"model": "rerank", "query": "Paris?", "documents": [{"text": t} for t in DOCUMENTS]}
    assert server.call("/rerank", body).json["results"][0]["index"] == 1


def test_as_many_slots_as_asked_each_take_a_whole_input(embed, engine_env):
    with serving("-m", "embed", "-np", 4, env=engine_env) as four_slots:
        assert len(embed(["word " * 510], four_slots)) == 1


def test_native_embeddings(server):
    (item,) = server.call("/embedding", {"model": "embed", "content": "A cat."}).json
    assert len(item["embedding"][0]) == 384


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/reranking", "/v1/reranking"])
def test_rerank(server, path):
    body = {"query": "What is France's capital?", "documents": DOCUMENTS, "top_n": 2}
    results = server.call(path, {"model": "rerank", "return_documents": True, **body}).json[
        "results"
    ]
    assert len(results) == 2
    assert (results[0]["index"], results[0]["document"]) == (1, {"text": DOCUMENTS[1]})


def test_rerank_scores_are_those_of_the_original_model(server):
    body = {"model": "rerank", "query": converted.QUERIES[0], "texts": converted.DOCUMENTS}
    scores = [result["score"] for result in server.call("/rerank", body).json]
    assert scores == pytest.approx([8.43, -3.69, -11.04], abs=0.05)


def test_rerank_through_the_openai_client_names_a_long_document(server, openai_for):
    body = {"model": "rerank", "query": "Where?", "documents": [*DOCUMENTS, "word " * 600]}
    with pytest.raises(openai.BadRequestError, match=r"`documents\[3\]` has 600 tokens.* 507"):
        openai_for(server).post("/rerank", body=body | {"truncate": False}, cast_to=object)


def rank(server, documents, query="What is France's capital?", **fields):
    body = {"model": "rerank", "query": query, "texts": documents, "num_ctx": 64, **fields}
    reply = server.call("/rerank", body)
    assert reply.status == 200, reply.text
    scores = [result["score"] for result in sorted(reply.json, key=lambda r: r["index"])]
    return scores, int(reply.headers["X-Stoker-Truncated"] or 0)


def test_a_long_document_gets_the_score_of_its_best_window(server):
    filler = "Cats sleep a lot. " * 30
    documents = [filler, filler + DOCUMENTS[1], filler + DOCUMENTS[1] + filler, "猫" * 150]
    (without, last, middle, _), lost = rank(server, documents)
    assert (min(last, middle) > without + 8, lost) == (True, 0)
    for cut in ({"truncate": True}, {"max_tokens_per_doc": 20}, {"max_chunks_per_doc": 2}):
        (without, last), lost = rank(server, documents[:2], **cut)
        assert (last, lost > 0) == (pytest.approx(without, abs=0.05), True)


def test_a_long_query_is_read_in_windows_too(server):
    body = {"model": "rerank", "query": "why " * 150, "documents": DOCUMENTS[:1], "num_ctx": 64}
    whole, cut = server.call("/rerank", body), server.call("/rerank", body | {"truncate": True})
    assert (whole.json["usage"]["prompt_tokens"] > 150, len(whole.json["results"])) == (True, 1)
    assert cut.json["usage"]["prompt_tokens"] <= 64
    assert server.call("/rerank", body | {"truncate": False}).json["error"]["param"] == "query"


@pytest.mark.parametrize("model", ["embed", "chat"])
def test_other_kinds_of_model_rank_the_whole_document(server, model):
    filler = "Cats sleep a lot. " * 14
    (without, last), _ = rank(server, [filler, filler + DOCUMENTS[1] * 3], model=model)
    assert last > without * 1.2


def test_scores_that_are_not_raw_are_probabilities(server):
    (logit,), (probability,) = (
        rank(server, DOCUMENTS[1:2], raw_scores=raw)[0] for raw in (True, False)
    )
    assert probability == pytest.approx(1 / (1 + math.exp(-logit)))
