"""The pure core: which node takes a request, and what a request says of its conversation."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.cluster.routing import Affinity, NodeLoad, blocks_of, choose, read_routing_key
from tests.support.requests import user

NAMES = st.sampled_from("abcde")
COUNTS = st.integers(0, 9)
NODES = st.builds(
    NodeLoad, NAMES, st.booleans(), st.booleans(), st.integers(1, 4), COUNTS, COUNTS, COUNTS
)
FLEETS = st.lists(NODES, min_size=1, unique_by=lambda node: node.name)
JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(("role", "content", "text", "x")), inner)
    ),
    max_leaves=8,
)


def has_room(node):
    return node.running < node.slots


@given(FLEETS, st.none() | NAMES, st.sets(NAMES))
def test_the_choice_is_the_best_that_is_left(fleet, warm, tried):
    able = [node for node in fleet if node.has_model] or fleet
    left = {node.name: node for node in able if node.name not in tried}
    name = choose(fleet, warm, tried)
    assert name in (left or [None])
    free = {name for name, node in left.items() if has_room(node)}
    loaded = {name for name in free if left[name].is_loaded}
    assert name in ({warm} & loaded or loaded or free or left or [None])


@given(FLEETS, st.none() | NAMES, st.integers(1, 40))
def test_a_burst_fills_all_slots_before_any_request_waits_and_then_queues_evenly(fleet, warm, size):
    nodes = {n.name: n._replace(has_model=True, running=0) for n in fleet}
    for _ in range(size):
        node = nodes[choose(list(nodes.values()), warm)]
        nodes[node.name] = node._replace(is_loaded=True, running=node.running + 1)
        rounds_begun = max(-(-n.running // n.slots) for n in nodes.values())
        assert rounds_begun - min(n.running // n.slots for n in nodes.values()) <= 1


def test_new_conversations_take_turns_among_idle_nodes():
    fleet = [NodeLoad(name, True, True, 4, 0, 0, at) for name, at in (("a", 2), ("b", 1))]
    assert choose(fleet, None) == "b"


def marks(body, route="/v1/chat/completions", owner="me"):
    data = json.dumps({"model": "m", **body}).encode()
    return read_routing_key(route, data, None, owner, is_pinned=False).marks


def continues(first, second, route="/v1/chat/completions", owner="me"):
    affinity = Affinity()
    affinity.remember(marks(first, route), "there")
    return affinity.find(marks(second, route, owner)) == "there"


REPLY = [{"role": "assistant", "content": "Yes."}]
RULES = [{"role": "system", "content": "Be brief."}]
CACHED = [{"type": "text", "text": "A", "cache_control": {"type": "ephemeral"}}]


@pytest.mark.parametrize(
    ("route", "first", "second"),
    [
        ("/api/chat", {"messages": user("A")}, {"messages": user("A") + REPLY + user("B")}),
        ("/api/chat", {"messages": user("A")}, {"Model": "M:latest", "messages": user("A")}),
        ("/v1/messages", {"messages": user(CACHED)}, {"messages": user("A") + REPLY + user("B")}),
        ("/v1/responses", {"input": "A"}, {"input": user("A") + REPLY + user("B")}),
        ("/completion", {"prompt": "word " * 99}, {"prompt": "word " * 99 + "more " * 99}),
        ("/v1/completions", {"prompt": [*range(99)]}, {"prompt": [*range(150)]}),
        (
            "/chat/completions",
            {"messages": user("A") + REPLY + user("B")},
            {"messages": user("A") + REPLY + user("B, edited")},
        ),
    ],
)
def test_a_follow_up_is_known_in_each_dialect_but_not_across_keys(route, first, second):
    assert continues(first, second, route)
    assert not continues(first, second, route, owner="another")


def test_shared_instructions_and_other_models_are_no_conversation():
    assert not continues({"messages": RULES + user("A")}, {"messages": RULES + user("B")})
    assert not continues({"messages": user("A")}, {"messages": user("A"), "model": "other"})


@given(st.dictionaries(st.sampled_from(("model", "messages", "input", "prompt", "context")), JSON))
def test_any_body_is_routed_and_left_for_its_node_to_refuse(body):
    assert marks(body) == marks(body)


@given(st.binary(max_size=3000), st.binary(max_size=500))
def test_the_blocks_of_a_prompt_begin_those_of_its_continuation(text, more):
    blocks = list(blocks_of(text))
    assert list(blocks_of(text + more))[: len(blocks)] == blocks


def test_the_oldest_conversations_are_forgotten():
    affinity = Affinity(size=2)
    for mark in (1, 2, 1, 3):
        affinity.remember([mark], "there")
    assert [affinity.find([mark]) for mark in (1, 2, 3)] == ["there", None, "there"]
