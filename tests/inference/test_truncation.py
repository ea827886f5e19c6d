import asyncio
import itertools
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.inference import truncation

SIZES = st.integers(1, 300)
ROUND = st.integers(1, 3).map(lambda results: ["assistant", *["tool"] * results])
TURN = st.lists(ROUND, max_size=4).map(lambda loop: ["user", *itertools.chain(*loop), "assistant"])


@st.composite
def conversations(draw):
    roles = ["system", *itertools.chain(*draw(st.lists(TURN, min_size=1, max_size=8)))][:-1]
    return roles, draw(st.lists(SIZES, min_size=len(roles), max_size=len(roles)))


def size(roles, sizes, start):
    return sum(sizes[index] for index in truncation.kept(roles, start))


def choose(roles, sizes, budget, asked=None):
    async def count(start):
        if asked is not None:
            asked.add(start)
        return size(roles, sizes, start)

    return asyncio.run(truncation.choose_start(truncation.starts(roles), count, budget, sizes[0]))


@given(conversations(), st.integers(1, 4000))
def test_a_cut_fits_if_any_does_and_leaves_a_valid_conversation(conversation, budget):
    roles, sizes = conversation
    start = choose(roles, sizes, budget)
    fitting = [s for s in truncation.starts(roles) if size(roles, sizes, s) <= budget]
    assert start in (fitting or truncation.starts(roles)[-1:])
    assert (start == 0) or sum(sizes) > budget
    if fitting:
        spare = size(roles, sizes, fitting[0]) - size(roles, sizes, start)
        assert spare < truncation.step_for(budget - sizes[0])
    kept = truncation.kept(roles, start)
    assert [roles[index] for index in kept[:2]] == ["system", "user"]
    assert kept[-1] == len(roles) - 1
    assert all(index - 1 in kept for index in kept if roles[index] == "tool")
    assert all(index + 1 in kept for index in kept if roles[index + 1 : index + 2] == ["tool"])


@settings(max_examples=15)
@given(st.lists(st.integers(10, 60), min_size=120, max_size=120), st.integers(900, 2000))
def test_a_growing_conversation_moves_its_start_once_a_step(sizes, budget):
    roles = ["system", *["user", "assistant"] * 60]
    chosen = [choose(roles[:end], sizes[:end], budget) for end in range(2, 121, 2)]
    assert chosen == sorted(chosen)
    step = truncation.step_for(budget - sizes[0])
    assert len(set(chosen)) <= 2 + math.ceil(max(sum(sizes) - budget, 0) / step)


def test_a_thousand_turns_take_few_counts():
    roles, asked = ["system", *["user", "assistant"] * 1000, "user"], set()
    assert choose(roles, [20] * len(roles), 4000, asked) > 1800
    assert len(asked) <= 20


def test_a_tool_loop_keeps_its_task():
    roles = ["system", "user", *["assistant", "tool", "tool"] * 3]
    assert truncation.starts(roles) == [0, 1, 5, 8]
    assert truncation.kept(roles, 8) == [0, 1, 8, 9, 10]


def test_no_start_parts_a_call_from_its_result_or_a_begun_reply_from_its_cause():
    assert truncation.starts(["user", "assistant", "user", "tool", "assistant"]) == [0]


@given(st.lists(st.tuples(st.integers(0, 500), st.integers(0, 2)), min_size=1), SIZES, SIZES)
def test_texts_give_by_rank_and_no_more_than_needed(texts, excess, floor):
    lengths, ranks = zip(*texts, strict=True)
    result = truncation.shorten(lengths, ranks, excess, floor)
    assert all(min(old, floor) <= new <= old for old, new in zip(lengths, result, strict=True))
    freed = sum(lengths) - sum(result)
    assert min(excess, sum(max(n - floor, 0) for n in lengths)) <= freed < excess + len(texts)
    cut = [rank for old, new, rank in zip(lengths, result, ranks, strict=True) if new < old]
    assert all(n <= floor for n, r in zip(result, ranks, strict=True) if r < max(cut, default=0))


def test_room_for_the_reply():
    limits = (0, 100, 3000, 4096, None)
    assert [truncation.reply_room(4096, limit) for limit in limits] == [1, 100, 2048, 1024, 1024]
    assert truncation.reply_room(2**18, None) == 8192
