"""However a control token is spread over a chat, no template can put it together again."""

import asyncio
import json

from hypothesis import given
from hypothesis import strategies as st

from stoker.inference.escaping import JOINER, Escaper
from stoker.inference.events import TextDelta, ToolCallDelta
from stoker.inference.request import Message, Tool
from stoker.scheduler.control_tokens import ControlTokens

TOKENS = ("<|end|>", "<|end|>x", "</s>", "[INST]", "<</s>>")
ESCAPER = Escaper(None, ControlTokens({text: number for number, text in enumerate(TOKENS)}))
PIECES = (*TOKENS, "<", "<|", "end", "|>", "/s>", "[IN", "ST]", " ", "\n", "é", JOINER)


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), max_size=5))
def test_neighbouring_messages_joined_and_trimmed_hold_no_token(texts):
    messages = [Message("user", text) for text in texts]
    escaped = [message.content for message in (ESCAPER.chat(messages, []) or [messages])[0]]
    for joined in ("".join(escaped), "".join(map(str.strip, escaped))):
        assert not any(token in joined for token in TOKENS)
    assert [text.replace(JOINER, "") for text in escaped] == [t.replace(JOINER, "") for t in texts]


def test_an_ordinary_chat_is_not_copied():
    messages = [Message("user", "if a <|b| or x[IN]: print('<s>')")]
    assert ESCAPER.chat(messages, [Tool("end")]) is None


TAGS = ("<think>", "</think>", "<tool_response>")
TAGGED = Escaper(None, ControlTokens({"<|end|>": 0, "<think>": 1, "</think>": 2}, tags=TAGS), False)
TEXTS = st.lists(st.sampled_from((*TAGS, *PIECES, "a", "\\", '"'))).map("".join)


def contents(*messages):
    escaped, _ = TAGGED.chat([Message(role, text) for role, text in messages], [])
    return [message.content.replace(JOINER, "~") for message in escaped]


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


def unescaped(events):
    async def batches():
        for event in events:
            yield [event]

    async def read():
        return "".join([event.text async for (event,) in TAGGED.unescaped(batches())])

    return asyncio.run(read())


@given(TEXTS, st.integers(1, 7), st.booleans())
def test_a_model_that_copies_a_text_gives_back_what_was_sent(text, size, escapes):
    def pieces(whole):
        return [whole[start : start + size] for start in range(0, len(whole), size)]

    seen = TAGGED.input(text)
    assert not any(tag in seen for tag in TAGS)
    assert unescaped(map(TextDelta, pieces(seen))) == text
    written = pieces(json.dumps({"text": seen}, ensure_ascii=escapes))
    assert json.loads(unescaped(ToolCallDelta(0, piece) for piece in written)) == {"text": text}
