"""The prompts of the workloads. Equally seeded generators give equal prompts."""

import string
from dataclasses import dataclass
from random import Random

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
FOLLOW_UP_TOKENS = 30
"""This includes what the template puts after the question."""


@dataclass(frozen=True)
class BenchPrompt:
    system: str
    user: str


def _fresh(random: Random, text: str) -> BenchPrompt:
    """Returns a prompt that opens with random letters, which no cache holds.

    They go in a system message because templates put their own long one before a user's text.
    """
    return BenchPrompt("".join(random.choices(string.ascii_lowercase, k=8)), text)


def greeting(random: Random) -> BenchPrompt:
    return _fresh(random, "Say hello to me.")


def essay(random: Random) -> BenchPrompt:
    return _fresh(random, f"Write a long, detailed essay about {random.choice(_TOPICS)}.")


def follow_up(random: Random, number: int) -> str:
    """The question opens with its number, so that a cache holds none of it from the last one."""
    topic = random.choice(_TOPICS)
    return f"{number}. Thank you, that is all. Now please write a long essay about {topic}."


def edit(random: Random, reply_tokens: int) -> BenchPrompt:
    """Asks for a file with one line in a dozen changed."""
    words = random.choices(_WORDS, k=reply_tokens // _TOKENS_PER_CLASS + 1)
    classes = [_CLASS.format(name=word.title(), word=word) for word in words]
    return _change(random, classes, "Change the default of `limit` from 10 to 25")


def rename(random: Random, reply_tokens: int) -> BenchPrompt:
    """Asks for a file with every other line changed."""
    words = random.choices(_WORDS, k=reply_tokens // _TOKENS_PER_FUNCTION + 1)
    functions = [_FUNCTION.format(word=word) for word in words]
    return _change(random, functions, "Rename the variable `result` to `amount`")


def _change(random: Random, definitions: list[str], change: str) -> BenchPrompt:
    source = "\n\n".join(definitions)
    asked = f"{change} in this file. Reply with the whole file and nothing else."
    return _fresh(random, f"```python\n{source}```\n\n{asked}")


def long_list(random: Random, words: int) -> BenchPrompt:
    listed = " ".join(random.choices(_WORDS, k=words))
    return _fresh(random, f"{listed}\n\nWhich word is the most frequent?")
