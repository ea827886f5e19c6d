"""However a control token is spread over a chat, no template can put it together again."""

import asyncio
import json

from hypothesis import given
from hypothesis import strategies as st

from stoker.scheduler.control_tokens import ControlTokens
from stoker.server.prompting.quoting import JOINER, Quoter, Unquoted
from tests.support.requests import user

TOKENS = ("<|end|>", "<|end|>x", "</s>", "[INST]", "<</s>>")
QUOTER = Quoter(None, ControlTokens({text: number for number, text in enumerate(TOKENS)}))
PIECES = (*TOKENS, "<", "<|", "end", "|>", "/s>", "[IN", "ST]", " ", "\n", "é", JOINER)


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), max_size=5))
def test_neighbouring_messages_joined_and_trimmed_hold_no_token(texts):
    body = {"messages": [message for text in texts for message in user(text)]}
    quoted = [message["content"] for message in QUOTER.chat(body)["messages"]]
    for joined in ("".join(quoted), "".join(map(str.strip, quoted))):
        assert not any(token in joined for token in TOKENS)
    assert [text.replace(JOINER, "") for text in quoted] == [t.replace(JOINER, "") for t in texts]


def test_an_ordinary_chat_is_not_copied():
    body = {"messages": user("if a <|b| or x[IN]: print('<s>')"), "tools": [{"name": "end"}]}
    assert QUOTER.chat(body) is body


TAGS = ("<think>", "</think>", "<tool_response>")
TAGGED = Quoter(None, ControlTokens({"<|end|>": 0, "<think>": 1, "</think>": 2}, tags=TAGS), False)
TEXTS = st.lists(st.sampled_from((*TAGS, *PIECES, "a", "\\", '"'))).map("".join)


def contents(*messages):
    body = {"messages": [{"role": role, "content": text} for role, text in messages]}
    return [message["content"].replace(JOINER, "~") for message in TAGGED.chat(body)["messages"]]


def test_tags_are_text_from_users_and_tools_and_obeyed_from_the_model():
    thought = "<think>Hm.</think>Yes"
    assert contents(("system", thought), ("assistant", thought), ("tool", "<tool_response>")) == [
        thought,
        thought,
        "<~tool_response>",
    ]


def test_a_tag_that_the_model_copied_stays_text_but_its_own_thought_does_not():
    reply = "<think>Hm.</think>It ends with </think>."
    assert contents(("user", "</think>"), ("assistant", reply), ("user", "Thanks"))[:2] == [
        "<~/think>",
        "<think>Hm.</think>It ends with <~/think>.",
    ]


class Echo:
    def __init__(self, deltas):
        self.deltas = deltas

    async def stream(self, send):
        for delta in self.deltas:
            await send([{"choices": [{"index": 0, "delta": delta}]}])


def unquoted(deltas):
    received = []

    async def receive(chunks):
        received.extend(chunk["choices"][0]["delta"] for chunk in chunks)

    asyncio.run(Unquoted(Echo(deltas), TAGGED).stream(receive))
    return received


@given(TEXTS, st.integers(1, 7), st.booleans())
def test_a_model_that_copies_a_text_gives_back_what_was_sent(text, size, escapes):
    def pieces(whole):
        return [whole[start : start + size] for start in range(0, len(whole), size)]

    seen = TAGGED.input(text)
    assert not any(tag in seen for tag in TAGS)
    deltas = unquoted([{"content": piece} for piece in pieces(seen)])
    assert "".join(delta["content"] for delta in deltas) == text
    written = pieces(json.dumps({"text": seen}, ensure_ascii=escapes))
    deltas = unquoted([{"tool_calls": [{"function": {"arguments": piece}}]} for piece in written])
    arguments = "".join(delta["tool_calls"][0]["function"]["arguments"] for delta in deltas)
    assert json.loads(arguments) == {"text": text}
