"""Chats about a shop's delivery notes, new in each run and sized by the server's tokenizer."""

from collections.abc import Sequence
from random import Random

import msgspec

from stoker.bench.servers import LiveServer
from stoker.bench.timing import Message, TimedRequest, timed_chat

_REPLY_TOKENS = 16
_OPENING_TURNS = 3
# Roughly a question, its reply, and what the template puts around them.
_TURN_TOKENS = 48
_SHORT_SYSTEM_TOKENS = 16
_PEOPLE = ("Ada", "Bruno", "Chen", "Dara", "Elif", "Femi", "Greta", "Hugo", "Ines", "Jonas")
_GOODS = ("flour", "coffee", "paper", "timber", "apples", "paint", "wool", "glass", "rope", "tea")
_PLACES = ("harbour", "market", "station", "mill", "school", "bakery", "library", "workshop")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
_NOTES = (
    "On {day} {person} took {count} boxes of {goods} to the {place}.",
    "The {place} asked for {count} more boxes of {goods}, and {person} promised them by {day}.",
    "{person} found that {count} boxes of {goods} had been damaged on the way to the {place}.",
    "The price of {goods} rose by {count} cents on {day}, so {person} wrote to the {place}.",
    "According to {person}, the {place} still owes us for the {goods} that it got last {day}.",
    "We have {count} boxes of {goods} left, which {person} wants to keep for the {place}.",
)
_QUESTIONS = (
    "Does the {place} need {count} more boxes of {goods}?",
    "Can {person} deliver {count} boxes of {goods} on {day}?",
    "Who took {count} boxes of {goods} to the {place}?",
    "Should {person} order {count} boxes of {goods} before {day}?",
)


class _Tokens(msgspec.Struct):
    tokens: list[int]


def _fill(random: Random, sentences: Sequence[str]) -> str:
    return random.choice(sentences).format(
        person=random.choice(_PEOPLE),
        goods=random.choice(_GOODS),
        place=random.choice(_PLACES),
        day=random.choice(_DAYS),
        count=random.randrange(2, 100),
    )


def short_system(random: Random) -> Message:
    """Returns a system message that opens with a number which no cache holds."""
    text = f"Shop {random.randrange(10**6)}. You help to plan its deliveries."
    return {"role": "system", "content": text}


async def long_system(server: LiveServer, model: str, random: Random, tokens: int) -> Message:
    notes = await delivery_notes(server, model, random, tokens - _SHORT_SYSTEM_TOKENS)
    return {"role": "system", "content": f"{short_system(random)['content']} {notes}"}


async def long_chat(server: LiveServer, random: Random, tokens: int) -> list[Message]:
    """Returns a chat of about that many tokens, which is the same for every server."""
    notes = await delivery_notes(server, server.peer.model, random, tokens - _TURN_TOKENS)
    return [
        short_system(random),
        {"role": "user", "content": notes},
        {"role": "assistant", "content": "I have read the notes. What can I do for you next?"},
    ]


async def delivery_notes(server: LiveServer, model: str, random: Random, tokens: int) -> str:
    """Returns text of about that many tokens."""
    if tokens < 1:
        return ""
    words: list[str] = []
    while len(words) < tokens:
        words += _fill(random, _NOTES).split()
    length = tokens
    for _ in range(2):
        body = {"model": model, "content": " ".join(words[:length])}
        counted = len((await server.client.fetch(_Tokens, "/tokenize", body)).tokens)
        length = max(round(length * tokens / counted), 1)
    return " ".join(words[:length])


class Conversation:
    """A chat that grows by a question in each round. Each stoker's history has its own replies.

    A bare engine keeps nothing across the events that are timed, so it never prefills the
    conversation beforehand. It is sent the first stoker's history, and asked for one token.
    """

    def __init__(self, system: Message, random: Random) -> None:
        self._system, self._random = system, random
        self._questions: list[Message] = []
        self._histories: dict[str, list[Message]] = {}

    def add_question(self, notes: str = "") -> None:
        text = f"{notes}\n\n{_fill(self._random, _QUESTIONS)}".strip()
        self._questions.append({"role": "user", "content": text})

    async def open(self, server: LiveServer, model: str, tokens: int) -> None:
        """Talks until one more question makes a prompt of about `tokens`."""
        held = len(self._system["content"].split()) + _TURN_TOKENS // 2
        for turn in range(_OPENING_TURNS):
            if turn == len(self._questions):
                share = (tokens - _TURN_TOKENS // 2 - held) // (_OPENING_TURNS - turn)
                self.add_question(
                    await delivery_notes(server, model, self._random, share - _TURN_TOKENS)
                )
            timed = await self._take_turn(server, model, turn)
            held = timed.prompt_tokens + timed.reply_tokens

    async def ask(self, server: LiveServer, model: str) -> TimedRequest:
        """Asks the newest question."""
        return await self._take_turn(server, model, len(self._questions) - 1)

    async def repeat(self, server: LiveServer, model: str) -> None:
        """Asks the previous question again, which fills the KV cache and adds no turn."""
        await self._take_turn(server, model, len(self._questions) - 2)

    async def _take_turn(self, server: LiveServer, model: str, turn: int) -> TimedRequest:
        peer = server.peer
        if peer.is_stoker:
            earlier = self._histories.get(peer.label, [])
        else:
            earlier = next(iter(self._histories.values()), [])
        messages = [*earlier[: 2 * turn], self._questions[turn]]
        timed, reply = await timed_chat(
            server.client,
            peer.api,
            model,
            [self._system, *messages],
            _REPLY_TOKENS if peer.is_stoker else 1,
        )
        if peer.is_stoker:
            self._histories[peer.label] = [*messages, {"role": "assistant", "content": reply}]
        return timed
