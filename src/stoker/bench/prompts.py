"""The prompts of the workloads. Equally seeded generators give equal prompts."""

import string
from collections.abc import Awaitable, Callable, Mapping, Sequence
from random import Random
from typing import Any

Message = Mapping[str, Any]
Prompt = list[Message]

# Common words: one token each in the usual vocabularies.
_WORDS = (
    *("river", "market", "garden", "window", "engine", "letter", "winter", "bridge", "island"),
    *("paper", "forest", "station", "coffee", "village", "number", "music", "table", "road"),
    *("price", "weight", "order", "record", "level", "count", "score", "length", "light"),
)
_TOPICS = (
    "the history of lighthouses",
    "how bread is made",
    "the life of a honey bee",
    "the building of the first railways",
    "why the seasons change",
    "how rivers shape the land",
    "the invention of printing",
)
_FUNCTION = '''\
def total_{word}(items):
    """Add up the {word} of every item."""
    result = 0
    for item in items:
        result += item.{word}
    return result
'''
# A little under the real count, so that the file is longer than the reply that copies it.
_TOKENS_PER_FUNCTION = 36
_CLASS = '''\
class {name}Log:
    """Keeps the most recent readings of the {word}, and drops the oldest."""

    def __init__(self, limit=10):
        self.limit = limit
        self.readings = []

    def add(self, value):
        if value < 0:
            raise ValueError(f"A {word} cannot be negative: {{value}}")
        self.readings.append(value)
        del self.readings[: -self.limit]

    def average(self):
        return sum(self.readings) / max(len(self.readings), 1)
'''
_TOKENS_PER_CLASS = 110
TURN_TOKENS = 48
"""This is roughly a question, its reply, and what the template puts around them."""
FOLLOW_UP_TOKENS = 30
"""This includes what the template puts after the question."""

# Long chats are about a shop's deliveries.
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


def system(text: str) -> Message:
    return {"role": "system", "content": text}


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def _fresh(random: Random, text: str) -> Prompt:
    """Returns a prompt that opens with random letters, which no cache holds.

    They go in a system message because templates put their own long one before a user's text.
    """
    return [system("".join(random.choices(string.ascii_lowercase, k=8))), user(text)]


def greeting(random: Random) -> Prompt:
    return _fresh(random, "Say hello to me.")


def essay(random: Random) -> Prompt:
    return _fresh(random, f"Write a long, detailed essay about {random.choice(_TOPICS)}.")


def follow_up(random: Random, number: int) -> Message:
    """Returns a question that opens with its number, so that it shares nothing with the last."""
    topic = random.choice(_TOPICS)
    return user(f"{number}. Thank you, that is all. Now please write a long essay about {topic}.")


def edit(random: Random, reply_tokens: int) -> Prompt:
    """Asks for a file with one line in a dozen changed."""
    words = random.choices(_WORDS, k=reply_tokens // _TOKENS_PER_CLASS + 1)
    classes = [_CLASS.format(name=word.title(), word=word) for word in words]
    return _change(random, classes, "Change the default of `limit` from 10 to 25")


def rename(random: Random, reply_tokens: int) -> Prompt:
    """Asks for a file with every other line changed."""
    words = random.choices(_WORDS, k=reply_tokens // _TOKENS_PER_FUNCTION + 1)
    functions = [_FUNCTION.format(word=word) for word in words]
    return _change(random, functions, "Rename the variable `result` to `amount`")


def _change(random: Random, definitions: list[str], change: str) -> Prompt:
    source = "\n\n".join(definitions)
    asked = f"{change} in this file. Reply with the whole file and nothing else."
    return _fresh(random, f"```python\n{source}```\n\n{asked}")


def long_list(random: Random, words: int) -> Prompt:
    listed = " ".join(random.choices(_WORDS, k=words))
    return _fresh(random, f"{listed}\n\nWhich word is the most frequent?")


def shop_system(random: Random, notes: str | None = None) -> Message:
    """Returns a system message that opens with a number which no cache holds."""
    text = f"Shop {random.randrange(10**6)}. You help to plan its deliveries."
    return system(text if notes is None else f"{text} {notes}")


def shop_question(random: Random, notes: str = "") -> Message:
    return user(f"{notes}\n\n{_fill(random, _QUESTIONS)}".strip())


async def shop_notes(
    random: Random, tokens: int, count_tokens: Callable[[str], Awaitable[int]]
) -> str:
    """Returns text of about that many tokens."""
    if tokens < 1:
        return ""
    words: list[str] = []
    while len(words) < tokens:
        words += _fill(random, _NOTES).split()
    length = tokens
    for _ in range(2):
        length = max(round(length * tokens / await count_tokens(" ".join(words[:length]))), 1)
    return " ".join(words[:length])


def _fill(random: Random, sentences: Sequence[str]) -> str:
    return random.choice(sentences).format(
        person=random.choice(_PEOPLE),
        goods=random.choice(_GOODS),
        place=random.choice(_PLACES),
        day=random.choice(_DAYS),
        count=random.randrange(2, 100),
    )
