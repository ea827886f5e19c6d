from hypothesis import given
from hypothesis import strategies as st

from stoker.kvcache.prompts import PromptDigest
from tests.support.conversations import text


def chat(*contents, **fields):
    roles = ("user", "assistant") * len(contents)
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    return PromptDigest({"messages": messages, **fields})


@given(st.text(min_size=1, max_size=300), st.text(max_size=300), st.text(max_size=300))
def test_the_next_turn_holds_all_but_a_block_of_the_last(question, reply, next_question):
    trace, later = chat(question).answered(reply), chat(question, reply, next_question)
    assert later.continues(trace)
    assert (1 - later.share_of(trace)) * trace.size < 64


@given(st.integers(0, 999))
def test_a_change_ends_what_is_shared(place):
    before = "a" * 1000
    trace = PromptDigest({"prompt": before}).answered("")
    changed = PromptDigest({"prompt": f"{before[:place]}b{before[place:]}"})
    assert not changed.continues(trace)
    assert place - 64 < round(changed.share_of(trace) * 1000) <= place


def test_text_in_parts_is_the_same_text():
    assert chat([{"type": "text", "text": text(1)}]).share_of(chat(text(1)).answered("")) == 1


def test_other_tools_and_other_pictures_share_nothing():
    def picture(data):
        return [
            {"type": "image_url", "image_url": {"url": data}},
            {"type": "text", "text": text(1)},
        ]

    assert chat(picture("a")).share_of(chat(picture("b")).answered("")) == 0
    assert chat(text(1), tools=["a"]).share_of(chat(text(1), tools=["b"]).answered("")) == 0


_LEAVES = st.none() | st.integers() | st.text(max_size=3) | st.booleans()
_NAMES = st.sampled_from(["messages", "prompt", "content", "text", "prompt_string", "tools"])
_JSON = st.recursive(_LEAVES, lambda inner: st.lists(inner) | st.dictionaries(_NAMES, inner))


@given(st.dictionaries(_NAMES, _JSON))
def test_whatever_the_engine_would_refuse_is_left_for_it_to_refuse(body):
    trace = PromptDigest(body).answered("")
    assert PromptDigest(body).continues(trace) == (trace.size > 0)
