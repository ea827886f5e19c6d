import math

import openai
import pytest

from tests.support import converted
from tests.support.server import serving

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


def test_the_input_that_does_not_fit_is_named(embed):
    with pytest.raises(openai.BadRequestError, match=r"`input\[1\]` has 513 tokens.*512") as error:
        embed(["short", "word " * 511, "short"])
    assert error.value.param == "input[1]"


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
    with pytest.raises(openai.BadRequestError, match=r"`documents\[3\]` has 605 tokens"):
        openai_for(server).post("/rerank", body=body, cast_to=object)
