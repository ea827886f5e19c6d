"""Responses that the server keeps: going on from them, and what ends them."""

import asyncio
import contextlib
import time
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import openai
import pytest

from benchmarks.tiny_model import write_tiny_model
from stoker.inference.errors import ApiError
from stoker.kvcache.callers import Caller, of_model
from stoker.kvcache.snapshots import Folder
from stoker.server.keys import KeyOwner
from stoker.server.openai.responses_store import ResponseStore
from stoker.settings import load_settings
from stoker.units import MIB
from tests.support.access import key_file, new_key
from tests.support.commands import stoker
from tests.support.requests import user
from tests.support.server import serving

SHORT = {"model": "tiny", "max_output_tokens": 3}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    home = tmp_path_factory.mktemp("responses")
    keys = {name: new_key(home, name) for name in ("ann", "bob")}
    model = write_tiny_model(home / "tiny.gguf")
    with serving("-m", model, "-c", 512, env={"STOKER_HOME": home}) as running:

        def client_of(name):
            url = f"{running.url}/v1"
            return openai.OpenAI(base_url=url, api_key=keys[name], max_retries=0)

        yield client_of, home


@pytest.fixture
def ann(shared):
    return shared[0]("ann").responses


def is_gone(responses, response):
    """Checks each way of referring to it, and the error that OpenAI gives there."""
    with pytest.raises(openai.NotFoundError, match="Response with id 'resp_"):
        responses.retrieve(response.id)
    with pytest.raises(openai.NotFoundError):
        responses.delete(response.id)
    with pytest.raises(openai.NotFoundError, match="Item with id 'msg_"):
        responses.create(**SHORT, input=[{"type": "item_reference", "id": response.output[0].id}])
    with pytest.raises(openai.BadRequestError) as refusal:
        responses.create(**SHORT, input="On", previous_response_id=response.id)
    error = refusal.value
    return (error.code, error.param) == ("previous_response_not_found", "previous_response_id")


def test_a_conversation_goes_on_without_its_instructions(ann):
    first = ann.create(**SHORT, input="One", instructions="Be brief.")
    with ann.stream(**SHORT, input="Two", previous_response_id=first.id) as stream:
        second = list(stream)[-1].response
    assert (second.previous_response_id, second.instructions) == (first.id, None)

    def count(items, **fields):
        return ann.input_tokens.count(model="tiny", input=items, **fields).input_tokens

    whole = count([*user("One"), *first.output, *user("Two"), *second.output, *user("Three")])
    references = [{"type": "item_reference", "id": first.output[0].id}, {"id": second.output[0].id}]
    assert (
        count([*user("One"), references[0], *user("Two"), references[1], *user("Three")]) == whole
    )
    assert count("Three", previous_response_id=second.id) == whole
    ann.delete(first.id)
    assert is_gone(ann, first)
    third = ann.create(**SHORT, input="Three", previous_response_id=second.id)
    assert third.usage.input_tokens == whole


def test_a_response_is_retrieved_as_it_was_sent(ann):
    tools = [{"type": "function", "name": "look"}]
    sent = ann.create(**SHORT, input="Hi", instructions="Be.", tools=tools, top_logprobs=1)
    assert ann.retrieve(sent.id).to_dict() == sent.to_dict()
    assert sent.store


def test_what_may_not_be_stored_is_not(ann):
    assert is_gone(ann, ann.create(**SHORT, input="Hi", store=False))
    headers = {"Cache-Control": "no-store"}
    reply = ann.with_raw_response.create(**SHORT, input="Hi", store=True, extra_headers=headers)
    assert (reply.headers["X-Stoker-Ignored"], reply.parse().store) == ("store", False)
    assert is_gone(ann, reply.parse())


def test_a_key_has_its_own_responses_and_forgets_only_its_own(shared, ann):
    bob, named = shared[0]("bob"), {"X-Stoker-Conversation": "ours"}
    first = ann.create(**SHORT, input="One", extra_headers=named)
    later = ann.create(**SHORT, input="Two", previous_response_id=first.id)
    other = ann.create(**SHORT, input="One")
    assert is_gone(bob.responses, first)
    forget = str(bob.base_url.join("/stoker/conversations/ours"))
    bob.delete(forget, cast_to=object)
    assert ann.retrieve(first.id).id == first.id
    shared[0]("ann").delete(forget, cast_to=object)
    assert is_gone(ann, first)
    assert is_gone(ann, later)
    assert ann.retrieve(other.id).id == other.id
    stoker("cache", "clear", env={"STOKER_HOME": shared[1]})
    assert is_gone(ann, other)


def caller(owner):
    return Caller.of(owner, {"X-Stoker-Conversation": "mine"})


def answer(store, owner, number, **body):
    """Keeps a response of a kilobyte to the request, and returns its message."""
    said = {"id": f"msg_{number}", "type": "message", "content": [{"text": f"{number:1000}"}]}
    echoed = {"model": "m", "store": True, "instructions": "Be. " * 1000, "tools": []}
    turn = asyncio.run(store.expand(caller(owner), body))
    store.keep(turn, {"id": f"resp_{number}", "output": [said], **echoed})
    return said


def holds(store, owner, number):
    try:
        return bool(asyncio.run(store.retrieve(caller(owner), f"resp_{number}")))
    except ApiError:
        return False


@pytest.mark.parametrize("way", ["previous_response_id", "references", "whole"])
def test_a_long_conversation_takes_linear_space_and_all_of_it_is_counted(way):
    store, history, sizes = ResponseStore(load_settings()), [], []
    tracemalloc.start()
    for number in range(40):
        asked = user(f"{number:1000}")
        if way == "previous_response_id":
            answer(
                store, "ann", number, input=asked, **{way: f"resp_{number - 1}"} if number else {}
            )
        else:
            said = answer(store, "ann", number, input=history + asked)
            history += [*asked, {"id": said["id"]} if way == "references" else said | {"role": "x"}]
        sizes.append(store.size)
    del history
    held = tracemalloc.get_traced_memory()[0]
    for number in range(40):
        asyncio.run(store.delete(caller("ann"), f"resp_{number}"))
    freed = held - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert sizes[-1] < 2.05 * sizes[19]
    assert sizes[-1] / 2 < freed < sizes[-1]
    assert store.size == 0


def test_past_the_budget_the_largest_holder_loses_what_it_used_least_recently():
    store = ResponseStore(load_settings(), budget=MIB)
    answer(store, "bob", "first", input="Hi")
    for number in range(5):
        answer(store, "ann", number, input=f"{number:300000}")
        assert holds(store, "ann", 0)
        assert store.size <= MIB
    assert [holds(store, "ann", number) for number in range(5)] == [True, False, False, True, True]
    assert holds(store, "bob", "first")


def test_references_cannot_multiply_a_request_past_its_limits():
    store = ResponseStore(load_settings())
    answer(store, "ann", 1, input=user("") * 9_999)
    with pytest.raises(ApiError, match="10,000 items"):
        answer(store, "ann", 2, input="Hi", previous_response_id="resp_1")
    with pytest.raises(ApiError, match="stored conversation is over the limit"):
        answer(store, "ann", 2, input=[{"id": "msg_1"}] * 110_000)


def test_a_revoked_key_leaves_nothing_even_of_a_reply_that_was_being_written(home, monkeypatch):
    monkeypatch.setattr("stoker.server.openai.responses_store._TIDY_SECONDS", 0.01)
    new_key(home, "ann")
    owner = KeyOwner.of(key_file(home).valid_keys()[0]).owner
    store = ResponseStore(load_settings())
    answer(store, owner, 1, input="Hi")
    running = asyncio.run(store.expand(caller(owner), {"input": "Hi"}))
    stoker("key", "revoke", "ann")

    async def stay_idle():
        async with contextlib.asynccontextmanager(store.tidying)(None), asyncio.timeout(60):
            while store.size:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    asyncio.run(stay_idle())
    echoed = {"model": "m", "store": True, "instructions": None, "tools": []}
    store.keep(running, {"id": "resp_2", "output": [], **echoed})
    assert store.size == 0


def test_responses_are_kept_and_forgotten_where_the_cache_folder_is_unusable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path / "file/conversations"))
    store = ResponseStore(load_settings())
    answer(store, "ann", 1, input="Hi")
    assert holds(store, "ann", 1)
    store.forget("mine", "ann")
    assert not holds(store, "ann", 1)


def test_a_response_expires_after_its_last_use(monkeypatch):
    store, now = ResponseStore(replace(load_settings(), cache_expiry=100)), time.time()
    answer(store, "ann", 1, input="Hi")
    for seconds, is_held in ((90, True), (180, True), (290, False)):
        monkeypatch.setattr(time, "time", lambda seconds=seconds: now + seconds)
        assert holds(store, "ann", 1) == is_held


@pytest.mark.parametrize("topic", [of_model("listed"), "weights w"])
def test_a_response_goes_with_its_model_whatever_the_request_called_it(topic):
    store, model = (
        ResponseStore(load_settings()),
        SimpleNamespace(listed_name="listed", identity="w"),
    )
    turn = asyncio.run(store.expand(caller("ann"), {"input": "Hi"}))
    echoed = {"model": "alias", "store": True, "instructions": None, "tools": []}
    store.keep(turn, {"id": "resp_1", "output": [], **echoed}, model)
    assert holds(store, "ann", 1)
    Folder(load_settings().paths).forget(topic)
    assert not holds(store, "ann", 1)
