from stoker.engine.protocol import CHAT, Chunk
from stoker.inference.continuation import Continuation
from tests.support.requests import user


def chunk(written, **delta):
    timings = {"cache_n": 2, "prompt_n": 8, "predicted_n": written, "predicted_ms": 10.0 * written}
    choice = {"delta": delta, "finish_reason": None}
    return Chunk.of({"id": "a", "choices": [choice], "timings": timings})


def test_a_call_is_held_back_and_begun_again_while_thinking_and_text_are_kept():
    reply = Continuation(CHAT, {"messages": user("Hi"), "max_tokens": 50})
    chunks = [chunk(1, reasoning_content="Hm."), chunk(2, content="So"), chunk(3, tool_calls=[{}])]
    assert len(reply.receive(chunks, may_be_preempted=True)) == 2
    reply.pause()
    request = reply.request()
    assert reply.can_continue
    assert request["max_tokens"] == 48
    assert request["messages"][1] == {
        "role": "assistant",
        "content": "So",
        "reasoning_content": "Hm.",
    }


def test_once_part_of_a_call_is_sent_the_reply_cannot_be_continued():
    reply = Continuation(CHAT, {"messages": user("Hi")})
    assert len(reply.receive([chunk(1, tool_calls=[{}])], may_be_preempted=False)) == 1
    assert not reply.can_continue


def test_a_constrained_reply_begins_again_from_its_own_request():
    body = {"messages": user("Hi"), "grammar": 'root ::= "a"+'}
    reply = Continuation(CHAT, body)
    assert reply.receive([chunk(1, content="a")], may_be_preempted=True) == []
    reply.pause()
    assert (reply.request(), reply.written) == (body | {"timings_per_token": True}, 0)
