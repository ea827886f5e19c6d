"""Long conversations with a real server, and what they leave on disk."""

import json
import random

from tests.support.commands import stoker

_WORDS = "the old river runs past a green hill where sheep and goats eat all day in warm light"
GREEDY = {"temperature": 0, "max_tokens": 6}


def text(seed, words=320):
    """A token for each word."""
    return " ".join(random.Random(seed).choices(_WORDS.split(), k=words))


class Conversation:
    def __init__(self, seed, system=None, key=None, words=320, **fields):
        self.messages = [{"role": "system", "content": system}] if system else []
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.fields = {"model": "chat", **GREEDY, **fields}
        self._next = text(seed, words)

    def turn(self, server):
        """Returns the tokens that were not computed again."""
        self.messages.append({"role": "user", "content": self._next})
        body = {"messages": self.messages, **self.fields}
        self.reply = server.call("/v1/chat/completions", body, self.headers)
        assert self.reply.status == 200, self.reply.text
        self.messages.append(self.reply.json["choices"][0]["message"])
        self._next = "Go on."
        return self.reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]


def saved():
    return json.loads(stoker("cache", "list", "--json").stdout)["snapshots"]


def files(home, pattern="*"):
    return sorted((home / "cache/conversations").glob(pattern))
